// Which sizes a kernel takes.
#pragma once

#include "properties/conventions/samples.h"

namespace attncheck::conventions {

// Changes one dimension of `base` at a time.
void survey_sizes(Sampler& sampler, const Setup& base, Findings& findings);

}  // namespace attncheck::conventions
