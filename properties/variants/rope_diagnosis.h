// What a RoPE kernel may have computed in place of its case.
#pragma once

#include "properties/variants/suite.h"

namespace attncheck::suites {

// Without `inv_freq`, and with a base that `scaling` does not hold fast.
Case rope_with_free_base(const Problem& problem);

Conventions rope_conventions(const Problem& problem);

}  // namespace attncheck::suites
