// The shapes of softmax's `indices` and `block_mask`, which follow from the lengths of a case. What
// their entries mean is left to the reference and to each kernel.
#pragma once

#include "core/case.h"
#include "core/slicing.h"

namespace attncheck {

// The queries and the keys that one entry of `block_mask` stands for.
struct BlockShape {
  int64_t queries;
  int64_t keys;

  int64_t rows_for(int64_t query_count) const { return (query_count + queries - 1) / queries; }
  int64_t columns_for(int64_t key_count) const { return (key_count + keys - 1) / keys; }
};

ParamSpec block_size_param();

// Refuses parameters without a valid `block_size`.
BlockShape block_shape_in(const Params& params);

// For each row of `indices`, how many keys its sequence has. The inputs are of a plain case.
Shape key_counts_by_query(const TensorMap& plain);

// The lists for a case that has only these keys. An entry outside them becomes -1.
Tensor lists_within(const Tensor& indices, Range keys);

// The blocks that so many queries and keys need, as a view. An axis that broadcasts stays.
Tensor blocks_within(const Tensor& block_mask, BlockShape block, int64_t queries, int64_t keys);

// Leaves out of both tensors what a plain case has lost at the ends of its queries or keys.
void fit_selection(Case& shortened);

}  // namespace attncheck
