// Rounding a whole row to codes at once.
#pragma once

#include <span>

#include "core/stored/codes.h"

namespace attncheck {

// Replaces each x by grid.nearest(x).
void move_to_nearest_codes(const CodeGrid& grid, std::span<double> values);

}  // namespace attncheck
