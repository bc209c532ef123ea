// Starting Python on a module of the attncheck package.
#pragma once

#include <string>
#include <string_view>

#include "tools/adapters/child.h"

namespace attncheck::adapters {

// The package's Python files as a zip archive, which the build puts into the program.
std::string_view python_archive();

// Runs main() of the module, in `python` or else python3. The launch must get one further
// descriptor in front. Where the package is not installed, the program's own copy serves.
Launch python_launch(const std::string& module, const std::string& python);

}  // namespace attncheck::adapters
