// What a name in a user's file stands for. A file may hold the tensors of several operations, so
// every variant's schema has a say.
#pragma once

#include <string>

#include "core/variant.h"

namespace attncheck::cli {

// The name in lower case, or that of the tensor or parameter for which it is another name.
std::string schema_name(std::string name);

// The same for one variant, whose `k` may go by a name that another has for an input of its own.
std::string input_name(const Variant& variant, const std::string& name);

bool may_be_floating(const std::string& name);

// Whether a layer takes it beside its weights.
bool is_layer_input(const std::string& name);

// Whether it is a result, and no input of `variant`.
bool is_output(const Variant& variant, const std::string& name);

}  // namespace attncheck::cli
