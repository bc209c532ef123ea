// Moving keys and values between their plain tensors and pools of pages.
#pragma once

#include "core/presentations/page_table.h"
#include "core/problem.h"

namespace attncheck {

// Of each batch item or packed sequence, from the inputs of a plain case.
Shape key_counts(const TensorMap& plain);

// Of k, v and their scales, those among `inputs` that have a row for each key.
Names tensors_by_key(const TensorMap& inputs);

// The keys or the values of each sequence of a plain softmax problem, as views [Hkv,keys,·].
std::vector<Tensor> keys_by_sequence(const Problem& plain, std::string_view name);

// The same of a plain tensor, whose sequences are its batch items or lie end to end.
std::vector<Tensor> keys_by_sequence(const Tensor& plain, const Shape& lengths, bool packed);

// Both touch only the slots in use.
void gather_pages(const Tensor& pool, const PageTable& table, const std::vector<Tensor>& sequences);
void scatter_pages(const std::vector<Tensor>& sequences, const PageTable& table,
                   const Tensor& pool);

}  // namespace attncheck
