#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

void rmsnorm(const Call& call) {
  call.steps.rms_norm(call.inputs["x"], call.inputs.array("weight"), call.params.real("epsilon"),
                      call.outputs.array("out"));
}

}  // namespace attncheck::cuda
