#include "optimized/cuda/lines.h"

namespace attncheck::cuda {

void axial_contract(const Call& call) {
  const Lines lines(call, call.params.integer("axis"));
  const DeviceTensor& stored = call.inputs["kernel"];
  const Strided kernel = stored.shape.size() == 3 ? lines.one_matrix_each(stored.array)
                                                  : as_rows(stored.array, lines.length);
  const DeviceTensor divisors = divisor_room(call.steps, lines);
  if (lines.sparse()) {
    Gate gate = lines.gate(kernel);
    gate.divisors = divisors.array;
    call.steps.launch(gate);
  }
  contract(call.steps, lines, kernel, 1, divisors.array, call.inputs.array("x"),
           call.outputs.array("out"));
}

}  // namespace attncheck::cuda
