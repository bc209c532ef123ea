#include "golden/designs/design.h"

namespace attncheck::golden {

const std::vector<Family>& all_families() {
  static const std::vector<Family> kFamilies = {
      softmax_family(),           linear_family(), rope_family(),    axial_contract_family(),
      rmsnorm_family(),           swiglu_family(), fractal_family(), hybrid_family(),
      transformer_layer_family(), axial_family()};
  return kFamilies;
}

}  // namespace attncheck::golden
