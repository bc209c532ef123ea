#pragma once

#include "core/implementation.h"

namespace attncheck::loop {

// Gives the kernel a `keep` that is drawn from dropout_seed, where a case has dropout and none.
Kernel drawing_dropout(Kernel kernel);

}  // namespace attncheck::loop
