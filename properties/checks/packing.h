// Packed sequences must give what separate calls give.
#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

Check packing(Subject& subject);

}  // namespace attncheck
