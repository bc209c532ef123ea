// Kernels with memory: caches, plans and workspaces that outlast a call.
#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

// Calls in a row, as a serving loop makes them: new contents at the same addresses, another shape
// and back, and the same shape elsewhere. Each is judged, and none may disturb an earlier result.
Check reuse(Subject& subject);

}  // namespace attncheck
