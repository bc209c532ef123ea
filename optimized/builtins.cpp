#include "optimized/builtins.h"

namespace attncheck {

const std::vector<ImplementationPtr>& builtin_implementations() {
  static const std::vector<ImplementationPtr> implementations = {};
  return implementations;
}

}  // namespace attncheck
