// Cases for softmax kernels that quantize inside, whose budgets on other inputs are several
// percent.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck::suites {

Extras softmax_shapes_for_quantizers();

}  // namespace attncheck::suites
