// Softmax's `indices` and `block_mask`, and its slopes for each sequence.
#include "core/key_selection.h"

#include <algorithm>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

// A kernel that gathers counts such a key twice, and one that builds a mask counts it once.
void require_distinct(const std::vector<double>& list, const Shape& row) {
  std::vector<double> sorted = list;
  std::ranges::sort(sorted);
  const auto twice = std::adjacent_find(std::ranges::lower_bound(sorted, 0.0), sorted.end());
  if (twice == sorted.end()) {
    return;
  }
  const auto first = std::ranges::find(list, *twice);
  const auto second = std::find(first + 1, list.end(), *twice);
  refuse(
      "tensor 'indices': entries [{0},{1},{2}] and [{0},{1},{3}] both list key {4:.0f}, and "
      "kernels disagree on whether it then counts once or twice. Pad lists with -1",
      row[0], row[1], first - list.begin(), second - list.begin(), *twice);
}

void require_valid_list(const std::vector<double>& list, const Shape& row, double keys,
                        int64_t sequence, bool packed) {
  const auto past = std::ranges::find_if(list, [&](double key) { return key >= keys; });
  if (past != list.end()) {
    refuse(
        "tensor 'indices': entry [{},{},{}] is {:.0f}, past the {:.0f} keys of {} {}. An index "
        "counts from the first key of its own sequence, and a negative one is ignored",
        row[0], row[1], past - list.begin(), *past, keys, packed ? "sequence" : "batch item",
        sequence);
  }
  require_distinct(list, row);
}

void declare_indices(Binder& binder, const Extents& extents) {
  if (binder.optional("indices") == nullptr) {
    return;
  }
  // As the case has them, before they are narrowed to 32 bits.
  const Tensor& indices = binder.peek("indices");
  const bool packed = binder.has("cu_seqlens");
  int64_t first_query = 0;
  for (int64_t n = 0; n < binder.dim(packed ? "N" : "B"); ++n) {
    const auto [queries, keys] = extents[extents.size() == 1 ? 0 : n];
    const int64_t item = packed ? 0 : n;
    const int64_t end = first_query + static_cast<int64_t>(queries);
    for (int64_t query = first_query; query < end; ++query) {
      require_valid_list(indices.select(0, item).select(0, query).values(), {item, query}, keys, n,
                         packed);
    }
    first_query = packed ? end : 0;
  }
}

void declare_block_mask(Binder& binder, const Extents& extents) {
  if (!binder.has("block_mask")) {
    binder.optional("block_mask");
    return;
  }
  const BlockShape block = block_shape_in(binder.params());
  const bool packed = binder.has("cu_seqlens");
  int64_t rows = block.rows_for(binder.dim("Lq"));
  int64_t columns = block.columns_for(binder.dim("Lk"));
  if (packed) {
    // Those of the longest sequences, or more, as a padded max_seqlen gives.
    const Tensor& given = binder.peek("block_mask");
    rows = given.rank() >= 2 ? given.dim(-2) : 0;
    columns = given.rank() >= 1 ? given.dim(-1) : 0;
    for (const auto& [queries, keys] : extents) {
      rows = std::max(rows, block.rows_for(static_cast<int64_t>(queries)));
      columns = std::max(columns, block.columns_for(static_cast<int64_t>(keys)));
    }
  }
  binder.define("Mq", rows);
  binder.define("Mk", columns);
  try {
    binder.optional_broadcast("block_mask", {packed ? "N" : "B", "Hq", "Mq", "Mk"});
  } catch (const InputError& error) {
    refuse("{}. Mq and Mk count blocks of {} queries and of {} keys, rounded up", error.what(),
           block.queries, block.keys);
  }
}

}  // namespace

void declare_key_selection(Binder& binder, const Extents& extents) {
  declare_indices(binder, extents);
  declare_block_mask(binder, extents);
}

bool declare_slopes(Binder& binder) {
  if (!binder.has("alibi_slopes") || binder.peek("alibi_slopes").rank() < 2) {
    return binder.optional("alibi_slopes") != nullptr;
  }
  // Packed sequences have a row each, or share the row of their one batch item.
  const bool by_sequence =
      binder.has("cu_seqlens") && (binder.peek("alibi_slopes").dim(0) != 1 || binder.dim("N") == 1);
  binder.optional("alibi_slopes", {by_sequence ? "N" : "B", "Hq"});
  return true;
}

std::vector<Specialty> softmax_specialties() {
  const auto has_indices = [](const Problem& one) { return one.find("indices") != nullptr; };
  const auto has_blocks = [](const Problem& one) { return one.find("block_mask") != nullptr; };
  const auto has_chunks = [](const Problem& one) { return one.params.is_set("attention_chunk"); };
  const auto has_rows_of_slopes = [](const Problem& one) {
    return one.find("alibi_slopes") != nullptr && one.input("alibi_slopes").rank() == 2;
  };
  const auto leaves_sink_out = [](const Problem& one) {
    return one.find("sinks") != nullptr && !one.params.flag("lse_sinks");
  };
  const auto has_score_mod = [](const Problem& one) { return one.mods.score != nullptr; };
  const auto has_mask_mod = [](const Problem& one) { return one.mods.mask != nullptr; };
  return {
      {"indices", {"indices"}, has_indices, {"K"}},
      {"block_mask", {"block_mask", "block_size"}, has_blocks},
      {"attention_chunk", {"attention_chunk"}, has_chunks},
      {.name = kScoreMod, .arguments = {kScoreMod}, .is_in = has_score_mod, .is_users_own = true},
      {.name = kMaskMod, .arguments = {kMaskMod}, .is_in = has_mask_mod, .is_users_own = true},
      {"batched_slopes", {"alibi_slopes"}, has_rows_of_slopes},
      {"lse_sinks", {"lse_sinks", "sinks"}, leaves_sink_out}};
}

}  // namespace attncheck::schemas
