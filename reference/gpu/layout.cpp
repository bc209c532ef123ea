#include "reference/gpu/layout.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "reference/budgets/softmax_model.h"
#include "reference/gpu/venue.h"

namespace attncheck::reference::gpu {
namespace {

// With sizes between these, no product of squares or of lifted weights leaves f32.
constexpr double kLargestModerate = 0x1p16;
constexpr double kLeastModerate = 0x1p-40;
// A shorter problem takes no time in f64, and the sum over so many channels is good to 2^-13.
constexpr int64_t kLeastNarrowLength = 512;
constexpr int64_t kMostNarrowChannels = 2048;

Extent extent_of_all(const std::vector<Extent>& heads) {
  Extent all{};
  for (const Extent& head : heads) {
    all = {larger_or_nan(all.largest, head.largest), std::max(all.faintest, head.faintest)};
  }
  return all;
}

// How many query heads make one Head. A part of a case may begin or end inside a group.
int64_t heads_together(const Problem& problem) {
  const Origin heads = problem.origin("Hq");
  return std::gcd(heads.whole / problem.dim("Hkv"), std::gcd(heads.first, problem.dim("Hq")));
}

}  // namespace

Layout::Layout(Device& device, const Mirrors& mirrors, Problem problem)
    : device_(device), mirrors_(mirrors), problem_(std::move(problem)), memory_(device) {
  std::vector<int64_t> keys(problem_.dim("B"), problem_.dim("Lk"));
  if (const Tensor* kv_len = problem_.find("kv_len")) {
    std::ranges::copy(kv_len->values(), keys.begin());
  }
  const Span<int64_t> key_counts = memory_.copy_of(keys);
  const std::vector<Extent> of_values = survey("v", key_counts);
  const Extent v = extent_of_all(of_values);
  const double k = extent_of_all(survey("k", key_counts)).largest;
  const double q = std::abs(problem_.params.real("scale")) * extent_of_all(survey("q", {})).largest;
  const double grad_out =
      problem_.has_gradients() ? extent_of_all(survey(kGradOut, {})).largest : 0;
  if (is_wild(q) || is_wild(k) || is_wild(v.largest) || is_wild(grad_out)) {
    throw NotCovered("it does not cover NaN, Inf or huge inputs");
  }
  largest_query_ = q;
  // Offsets make weights that are far too small for f32 a usual thing.
  suits_f32_ = std::max({q, k, v.largest}) < kLargestModerate && v.faintest < 1 / kLeastModerate &&
               std::min(problem_.dim("Lq"), problem_.dim("Lk")) >= kLeastNarrowLength &&
               problem_.dim("D") <= kMostNarrowChannels && problem_.find("bias") == nullptr &&
               problem_.find("alibi_slopes") == nullptr;

  const int64_t group = heads_together(problem_);
  const std::vector<Query> queries = list_queries(keys);
  whole_.heads = memory_.copy_of(list_heads(keys, group, of_values));
  whole_.queries = memory_.copy_of(queries);
  whole_.length = problem_.dim("Lq");
  whole_.keys = problem_.dim("Lk");
  whole_.rows = group * whole_.length;
  whole_.tiles_per_head = parts_of(whole_.rows, kTile);
  const std::vector<KeyRange> swept = list_swept(queries);
  whole_.swept = memory_.copy_of(swept);
  int64_t widest = 1;
  for (const KeyRange& range : swept) {
    widest = std::max(widest, range.size());
  }
  whole_.pitch = parts_of(widest, kKeysPerWord) * kKeysPerWord;
}

Elements Layout::input(const char* name) const {
  const Tensor* tensor = problem_.find(name);
  return tensor != nullptr ? mirrors_.elements_of(*tensor) : Elements();
}

Masking Layout::masking() const {
  return {input("mask"), input("bias"), input("alibi_slopes"), input("sinks")};
}

Pass Layout::largest_pass(const ScratchBytes& bytes) const {
  const int64_t room = device_.scratch_bytes();
  const int64_t for_keys = whole_.keys * bytes.per_key;
  const int64_t per_row = whole_.pitch * bytes.per_pair + bytes.per_row;
  const int64_t per_head = std::max<int64_t>(for_keys + whole_.rows * per_row, 1);
  Pass pass = whole_;
  pass.heads.size = std::clamp<int64_t>(room / per_head, 1, whole_.heads.size);
  if (per_head > room) {
    const int64_t tiles = std::max<int64_t>((room - for_keys) / per_row / kTile, 1);
    pass.rows = std::min(tiles * kTile, whole_.rows);
  }
  return pass;
}

std::vector<Pass> Layout::by_heads(const Pass& largest) const {
  std::vector<Pass> passes;
  for (int64_t first = 0; first < whole_.heads.size; first += largest.heads.size) {
    const int64_t count = std::min(largest.heads.size, whole_.heads.size - first);
    passes.emplace_back(whole_).heads = whole_.heads.part(first, count);
  }
  return passes;
}

std::vector<Pass> Layout::by_rows(const Pass& heads, const Pass& largest) {
  std::vector<Pass> passes;
  for (int64_t first = 0; first < heads.rows; first += largest.rows) {
    Pass& pass = passes.emplace_back(heads);
    pass.first_row = first;
    pass.rows = std::min(largest.rows, heads.rows - first);
  }
  return passes;
}

std::vector<Extent> Layout::survey(const char* name, Span<int64_t> rows) {
  const Elements tensor = input(name);
  const Span<Extent> extents = memory_.zeros<Extent>(tensor.axes.heads());
  device_.launch(Survey{tensor, rows, extents});
  return memory_.fetch(extents);
}

// The bands are the CPU oracle's own.
std::vector<Query> Layout::list_queries(const std::vector<int64_t>& keys) const {
  Problem banded = problem_;
  banded.inputs.erase("mask");
  banded.inputs.erase("bias");
  std::vector<Query> queries;
  for (int64_t b = 0; b < std::ssize(keys); ++b) {
    for (int64_t first = 0; first < banded.dim("Lq"); first += fast::kPanelWidth) {
      const QueryRows rows(banded, keys[b], b, 0, first);
      for (int64_t i = 0; i < rows.count; ++i) {
        queries.push_back(
            {{rows.first_visible(i), rows.end_visible(i)}, rows.place_of_query(i), rows.span});
      }
    }
  }
  return queries;
}

std::vector<Head> Layout::list_heads(const std::vector<int64_t>& keys, int64_t group,
                                     const std::vector<Extent>& of_values) const {
  const Origin origin = problem_.origin("Hq");
  const int64_t key_heads = problem_.dim("Hkv");
  std::vector<Head> heads;
  for (int64_t b = 0; b < std::ssize(keys); ++b) {
    for (int64_t h = 0; h < problem_.dim("Hq"); h += group) {
      const int64_t key_head = (origin.first + h) / (origin.whole / key_heads);
      heads.push_back({b, key_head, h, keys[b], of_values[b * key_heads + key_head].largest});
    }
  }
  return heads;
}

std::vector<KeyRange> Layout::list_swept(const std::vector<Query>& queries) const {
  std::vector<KeyRange> swept(problem_.dim("B") * whole_.tiles_per_head);
  for (int64_t b = 0; b < problem_.dim("B"); ++b) {
    for (int64_t row = 0; row < whole_.rows; ++row) {
      const KeyRange band = queries[b * whole_.length + row % whole_.length].band;
      KeyRange& tile = swept[b * whole_.tiles_per_head + row / kTile];
      if (band.size() > 0) {
        const int64_t begin = band.begin / kTile * kTile;
        tile = {tile.size() > 0 ? std::min(tile.begin, begin) : begin,
                std::max(tile.end, band.end)};
      }
    }
  }
  return swept;
}

}  // namespace attncheck::reference::gpu
