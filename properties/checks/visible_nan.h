#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

// A NaN that the formula reads shows in the output. A kernel that turns it into a number lets a
// diverged model run on unnoticed.
Check visible_nan(Subject& subject);

}  // namespace attncheck
