// Which variants the gate's options select.
#pragma once

#include <vector>

#include "properties/gate/gate.h"

namespace attncheck {

// Its optional tensors and parameters.
Names optional_arguments_of(const Variant& variant);

// Refuses an option that names something which none of them has.
std::vector<const Variant*> variants_to_check(const std::vector<Candidate>& candidates,
                                              const GateOptions& options);

}  // namespace attncheck
