// What attncheck._own takes from C++: contracts, the judge and the report.
#pragma once

#include <nanobind/nanobind.h>

namespace attncheck::cli {

void bind_own_variants(nanobind::module_& module);

}  // namespace attncheck::cli
