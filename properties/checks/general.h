// Properties that need only the names of a variant's axes and values.
#pragma once

#include "properties/checks/trial.h"

namespace attncheck {

Check weights_sum(Subject& subject);
Check linearity(Subject& subject);
Check independence(Subject& subject);
Check strides(Subject& subject);
Check determinism(Subject& subject);
Check batch_invariance(Subject& subject);

// The outputs are linear in an input, which `with_input` puts into the subject's case.
Check linear_in(Subject& subject, const std::string& input, const Names& outputs,
                const std::function<Case(const Tensor&)>& with_input);

}  // namespace attncheck
