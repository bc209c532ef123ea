// Attention along the axes of a lattice, in place, one line at a time.
#pragma once

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/simd/axial_lines.h"

namespace attncheck::simd {

// Along each of the options' axes in turn, with the weights of one layer.
void attend_along_axes(const Cells& cells, const AxialOptions& options, const Scope& weights,
                       int64_t layer, const Buffer& h);

}  // namespace attncheck::simd
