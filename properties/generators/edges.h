// Values that models and training produce, at the edges of what kernels expect. Real libraries
// refuse some of them, so each has a name by which --without rules it out.
#pragma once

#include <string>

#include "core/names.h"

namespace attncheck {

enum class Edge {
  negative_scale,
  lowest_bias,       // the type's most negative number, as transformers' additive masks hold
  huge_values,       // near the top of f16, and past it in the other types
  tiny_values,       // subnormal in f16, and below that in the other types
  huge_keys,         // with queries as much smaller, or the reverse
  outlier_channels,  // a few channels a hundred times as large as the rest
  zero_rows,         // as padding leaves them
  long_keys,         // of the delta rule: longer than 1
  channel_decay,     // of the delta rule: a decay for each channel, not one for each head
  far_positions,     // RoPE past 2^18
  tiny_grad_out,     // as a mean over many tokens gives
  huge_grad_out,     // as loss scaling gives
};

const Names& edge_names();

inline const std::string& name_of(Edge edge) {
  return edge_names()[static_cast<size_t>(edge)];
}

}  // namespace attncheck
