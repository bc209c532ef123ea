// The keys that `indices`, `block_mask` and `attention_chunk` offer to a query.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/key_selection.h"
#include "optimized/common/operands.h"
#include "optimized/common/sequences.h"

namespace attncheck::loop {

struct HeadSelection {
  const int32_t* lists = nullptr;  // from the sequence's first query on
  int64_t list_length = 0;
  Plane<uint8_t> blocks = {};
  BlockShape block = {1, 1};
  std::optional<int64_t> chunk = {};

  // In the order of the query's list, if it has one.
  std::vector<int64_t> keys_for(int64_t query, int64_t position, int64_t key_count) const {
    const int64_t count = lists != nullptr ? list_length : key_count;
    std::vector<int64_t> keys;
    keys.reserve(count);
    for (int64_t entry = 0; entry < count; ++entry) {
      const int64_t key = lists != nullptr ? lists[query * list_length + entry] : entry;
      const bool is_offered = key >= 0 &&
                              (!chunk || (position >= 0 && key / *chunk == position / *chunk)) &&
                              (!blocks || blocks(query / block.queries, key / block.keys) != 0);
      if (is_offered) {
        keys.push_back(key);
      }
    }
    return keys;
  }
};

class Selection {
 public:
  explicit Selection(const Problem& problem)
      : blocks_(problem.find("block_mask")),
        chunk_(problem.params.optional_integer("attention_chunk")) {
    if (const Tensor* indices = problem.find("indices")) {
      lists_ = indices->contiguous();
    }
    if (blocks_.present()) {
      block_ = block_shape_in(problem.params);
    }
  }

  HeadSelection at(const SoftmaxSequence& sequence, int64_t n, int64_t h) const {
    HeadSelection head{.blocks = blocks_.at(n, h), .block = block_, .chunk = chunk_};
    if (lists_) {
      head.list_length = lists_->dim(2);
      head.lists = reinterpret_cast<const int32_t*>(lists_->data()) +
                   (sequence.item * lists_->dim(1) + sequence.first_query) * head.list_length;
    }
    return head;
  }

 private:
  std::optional<Tensor> lists_;
  Planes<uint8_t> blocks_;
  BlockShape block_ = {1, 1};
  std::optional<int64_t> chunk_;
};

}  // namespace attncheck::loop
