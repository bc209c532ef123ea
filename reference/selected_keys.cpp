#include "reference/selected_keys.h"

#include "core/key_selection.h"
#include "reference/mods/hidden_keys.h"

namespace attncheck::reference {
namespace {

void keep_listed(const Problem& problem, int64_t b, Range queries, std::vector<uint8_t>& selected) {
  const int64_t width = problem.dim("K");
  const std::vector<double> entries =
      problem.input("indices").select(0, b).slice(0, queries.begin, queries.end).values();
  std::vector<uint8_t> listed(selected.size());
  for (int64_t i = 0; i < std::ssize(entries); ++i) {
    if (entries[i] >= 0) {
      const int64_t at = i / width * problem.dim("Lk") + static_cast<int64_t>(entries[i]);
      listed[at] = selected[at];
    }
  }
  selected = std::move(listed);
}

void keep_blocks(const Problem& problem, int64_t b, int64_t h, Range queries,
                 std::vector<uint8_t>& selected) {
  const BlockShape block = block_shape_in(problem.params);
  const int64_t keys = problem.dim("Lk");
  const Shape full = {problem.dim("B"), problem.dim("Hq"), problem.dim("Mq"), problem.dim("Mk")};
  const Tensor blocks = problem.input("block_mask").broadcast_to(full).select(0, b).select(0, h);
  for (int64_t i = 0; i < queries.size(); ++i) {
    const int64_t query = problem.origin("Lq").first + queries.begin + i;
    const std::vector<double> row = blocks.select(0, query / block.queries).values();
    for (int64_t j = 0; j < keys; ++j) {
      selected[i * keys + j] &= row[j / block.keys] != 0 ? 1 : 0;
    }
  }
}

void keep_unhidden(const Problem& problem, HiddenByMods& hidden, int64_t b, int64_t h,
                   Range queries, std::vector<uint8_t>& selected) {
  const int64_t width = problem.dim("Lk");
  const Tensor* kv_len = problem.find("kv_len");
  const int64_t keys = kv_len != nullptr ? static_cast<int64_t>(kv_len->at({b})) : width;
  for (int64_t i = 0; i < queries.size(); ++i) {
    hidden.evaluate(position_in_case(problem, b, h, queries.begin + i), keys);
    for (int64_t j = 0; j < keys; ++j) {
      selected[i * width + j] &= hidden.hider_of(j) == nullptr ? 1 : 0;
    }
  }
}

}  // namespace

std::vector<uint8_t> selected_keys(const Problem& problem, int64_t b, int64_t h, Range queries) {
  const bool has_lists = problem.find("indices") != nullptr;
  const bool has_blocks = problem.find("block_mask") != nullptr;
  HiddenByMods hidden(problem.mods);
  if (!has_lists && !has_blocks && !hidden.may_hide()) {
    return {};
  }
  std::vector<uint8_t> selected(queries.size() * problem.dim("Lk"), 1);
  if (has_lists) {
    keep_listed(problem, b, queries, selected);
  }
  if (has_blocks) {
    keep_blocks(problem, b, h, queries, selected);
  }
  if (hidden.may_hide()) {
    keep_unhidden(problem, hidden, b, h, queries, selected);
  }
  return selected;
}

}  // namespace attncheck::reference
