// Words for places in an output: "head 4", "rows from 4,096 on".
#pragma once

#include <string>
#include <vector>

#include "core/slicing.h"

namespace attncheck {

// Some indices of one axis, as runs in ascending order.
using Runs = std::vector<Range>;

// The runs of each axis of an output.
using Place = std::vector<Runs>;

Place whole_of(const TensorSpec& output);

// "batch item 1, head 4, rows 64 to 127", in the whole case's indices. It leaves out the axes that
// the place covers, so the whole output gives no text.
std::string describe_place(const Problem& problem, const TensorSpec& output, const Place& place);

}  // namespace attncheck
