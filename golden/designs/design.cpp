#include "golden/designs/design.h"

#include <algorithm>

#include "golden/designs/sketch.h"

namespace attncheck::golden {

const std::vector<Family>& all_families() {
  static const std::vector<Family> kFamilies = [] {
    std::vector<Family> families = {
#define ATTNCHECK_VARIANT(name) name##_family(),
#include "golden/designs/variants.inc"
    };
    std::ranges::transform(families, families.begin(), with_gradient_designs);
    std::ranges::transform(families, families.begin(), with_magnitude_designs);
    return families;
  }();
  return kFamilies;
}

std::string draw_sequences(Sketch& sketch) {
  if (!sketch.has_size_for("N")) {
    return "B";
  }
  sketch.define("N+1", sketch.settle("N", 1) + 1);
  sketch.add_optional("cu_seqlens", {"N+1"}, TensorRole::index);
  sketch.add_optional("cu_seqlens_k", {"N+1"}, TensorRole::index);
  return "N";
}

}  // namespace attncheck::golden
