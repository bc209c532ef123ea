// Packed sequences. A packed problem is cut into plain ones here, so that no formula and no budget
// has to know of packing.
#pragma once

#include <vector>

#include "core/slicing.h"
#include "reference/allowance.h"

namespace attncheck::reference {

struct Sequence {
  int64_t index;
  Range queries;  // of the packed problem, or of the part of it that is judged
  Range keys;
  Problem problem;  // this sequence alone, on views of the packed tensors

  // This sequence's share of a packed tensor. It is all of a tensor that the sequences share.
  Tensor share_of(const TensorSpec& spec, const Tensor& packed) const;
};

inline bool is_packed(const Problem& problem) {
  return problem.find("cu_seqlens") != nullptr;
}

std::vector<Sequence> sequences_of(const Problem& packed);

// These take one result per sequence. An output that all sequences share, such as the gradient of
// a sink, is their sum. The outputs are f64.
TensorMap join_outputs(const Problem& packed, const std::vector<Sequence>& sequences,
                       const std::vector<TensorMap>& outputs);
Allowances join_allowances(const Problem& packed, const std::vector<Sequence>& sequences,
                           const std::vector<const Allowances*>& allowances);
// The part of that which is not element by element. The vectors are not read, and stay empty.
Allowances join_traits(const Problem& packed, const std::vector<Sequence>& sequences,
                       const std::vector<const Allowances*>& allowances);

}  // namespace attncheck::reference
