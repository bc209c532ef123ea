#pragma once

#include "core/problem.h"

namespace attncheck::suites {

// Names a token that did not arrive and a slot that should have stayed, and says what they hold.
Names explain_cache_append(const Problem& problem, const TensorMap& got);

}  // namespace attncheck::suites
