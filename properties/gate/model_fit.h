// Which of a model's layers the kernels of a run get, and in which form.
#pragma once

#include <vector>

#include "properties/gate/gate.h"

namespace attncheck {

// Narrows the model of the options, if they have one. Returns warnings of what goes unchecked.
Names fit_model(const std::vector<Candidate>& candidates, GateOptions& options);

}  // namespace attncheck
