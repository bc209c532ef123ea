// Parameters that come in a file of tensors: as small arrays, as strings or as metadata.
#pragma once

#include <string>

#include "core/case.h"
#include "core/variant.h"

namespace attncheck::cli {

// A dotted name may reach into a parameter that is an object.
bool is_parameter(const Variant& variant, const std::string& name);

// Refuses a value other than the one that the case has. `source` is named in that message.
void add_params(const Params& more, const std::string& source, Case& gathered);

// Turns each input with a parameter's name into that parameter.
void move_arrays_to_params(Case& gathered);

}  // namespace attncheck::cli
