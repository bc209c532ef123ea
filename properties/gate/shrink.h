// Making a failing case small, by lowering the decisions of its recipe.
#pragma once

#include <functional>

#include "properties/gate/schedule.h"

namespace attncheck {

// The simplest case found that still fails, before `keep_going` says no. No dimension of it, and no
// case that is tried, is larger than in `failing`.
Generated shrink(Generated failing, const Limits& limits,
                 const std::function<bool(const Generated&)>& fails,
                 const std::function<bool()>& keep_going);

}  // namespace attncheck
