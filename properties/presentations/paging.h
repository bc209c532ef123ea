// Paged caches in the gate.
#pragma once

#include "properties/presentations/presentation_suite.h"

namespace attncheck {

PresentationSuite paging_suite();

}  // namespace attncheck
