// The keys that `indices`, `block_mask` and `attention_chunk` offer to a query.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <numeric>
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

  // Those from `first` to before `end`, in the order of the query's list if it has one.
  std::vector<int64_t> keys_for(int64_t query, int64_t position, int64_t first, int64_t end) const {
    if (chunk) {
      const int64_t start = position - position % *chunk;
      first = std::max(first, start);
      end = position < 0 ? first : start + std::min(end - start, *chunk);
    }
    std::vector<int64_t> keys;
    if (lists != nullptr) {
      std::copy_if(lists + query * list_length, lists + (query + 1) * list_length,
                   std::back_inserter(keys),
                   [&](int64_t key) { return key >= first && key < end; });
    } else if (first < end) {
      keys.resize(end - first);
      std::iota(keys.begin(), keys.end(), first);
    }
    if (blocks) {
      const int64_t row = query / block.queries;
      std::erase_if(keys, [&](int64_t key) { return blocks(row, key / block.keys) == 0; });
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
