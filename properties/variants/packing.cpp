#include "properties/variants/packing.h"

#include <fmt/core.h>

#include <algorithm>

namespace attncheck::suites {
namespace {

// The next of `count` sequences that share `rest` tokens.
int64_t wanted_length(Draft& draft, const std::string& name, int64_t rest, int64_t count) {
  constexpr int64_t kTile = 64;
  const int64_t share = rest / count;
  const auto anywhere = static_cast<int64_t>(draft.seed_for(name + " length") % (2 * share + 1));
  const int64_t lengths[] = {share, 1, 0, anywhere, anywhere, rest > kTile ? kTile : anywhere};
  return std::min(lengths[draft.below(name, std::ssize(lengths))], rest);
}

// The length nearest to `wanted` at which --dim allows both this sequence and the rest. It is
// entered in `piece` and `rest`, where the other axis's lengths may already stand.
bool settle_length(const DimRules& rules, const PackedAxis& axis, int64_t wanted, int64_t left,
                   Dims& piece, Dims& rest) {
  for (int64_t distance = 0; distance <= left; ++distance) {
    for (const int64_t length : {wanted - distance, wanted + distance}) {
      for (const std::string& dim : axis.dims) {
        piece[dim] = length;
        rest[dim] = left - length;
      }
      if (length >= 0 && length <= left && rules.allows_all(piece) && rules.allows_all(rest)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

bool draw_packing(Draft& draft) {
  const std::string& property = draft.recipe().property;
  // These two cut a case along an axis that packing has taken.
  const bool cuts = property == "batch-invariance" || property == "state-carry";
  if (cuts || !draft.accepts("cu_seqlens") || !draft.allows("B", 1)) {
    return false;
  }
  // Other probes are about long rows or about masks, unless they or a rule for N ask for packing.
  const double usual = draft.is(kRandom) ? 0.1 : 0;
  const double share = draft.dim_rules().limits("N") && !draft.prefers("B") ? 0.5 : usual;
  return property == "packing" || draft.uses("cu_seqlens", share);
}

int64_t draw_batch(Draft& draft, bool packed) {
  return packed ? draft.same_length("B", 1) : draft.batch();
}

int64_t add_offsets(Draft& draft, const std::vector<PackedAxis>& axes) {
  std::vector<Shape> offsets(axes.size(), Shape{0});
  const int64_t count = draft.dim("N", {1, 2, 2, 3, 3, 4, 5, 9});
  const bool has_empty = draft.chance("an empty sequence", 0.1) && count > 1;
  const int64_t empty = has_empty ? draft.below("the empty sequence", count - 1) : -1;
  for (int64_t index = 0; index + 1 < count; ++index) {
    Dims piece;
    Dims rest;
    bool fits = true;
    for (size_t a = 0; fits && a < axes.size(); ++a) {
      const int64_t left = axes[a].length - offsets[a].back();
      const std::string name = fmt::format("sequence {} of {}", index, axes[a].tensor);
      // A mixed batch is sure to have one sequence that decodes on its full share of the keys.
      const bool leads = axes[0].decodes && index == 0;
      const bool decodes = axes[a].decodes && (leads || draft.seed_for(name + " decodes") % 4 != 0);
      int64_t wanted = decodes ? std::min<int64_t>(1, left) : left / count;
      if (!leads && (index == empty || !decodes)) {
        wanted = index == empty ? 0 : wanted_length(draft, name, left, count - index);
      }
      fits = settle_length(draft.dim_rules(), axes[a], wanted, left, piece, rest);
    }
    for (size_t a = 0; fits && a < axes.size(); ++a) {
      offsets[a].push_back(offsets[a].back() + piece.at(axes[a].dims[0]));
    }
  }
  for (size_t a = 0; a < axes.size(); ++a) {
    offsets[a].push_back(axes[a].length);
    draft.add(axes[a].tensor, {std::ssize(offsets[a])}, DType::i64,
              [&](const Element& e) { return static_cast<double>(offsets[a][e[0]]); });
  }
  return std::ssize(offsets[0]) - 1;
}

std::optional<OwnSequence> own_sequence(const Problem& problem, int64_t query) {
  if (problem.find("cu_seqlens") == nullptr) {
    return std::nullopt;
  }
  const std::vector<double> queries = problem.input("cu_seqlens").values();
  const Tensor* own_keys = problem.find("cu_seqlens_k");
  const auto next = std::ranges::upper_bound(queries, static_cast<double>(query)) - queries.begin();
  const auto range_in = [&](const std::vector<double>& offsets) {
    return Range{static_cast<int64_t>(offsets.at(next - 1)),
                 static_cast<int64_t>(offsets.at(next))};
  };
  return OwnSequence{range_in(queries), range_in(own_keys ? own_keys->values() : queries)};
}

}  // namespace attncheck::suites
