#include "optimized/loop/dropout.h"

#include "core/hash.h"
#include "core/weighting.h"

namespace attncheck::loop {
namespace {

Tensor draw_pattern(const Problem& problem) {
  Tensor keep = Tensor::zeros(
      DType::boolean, {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")});
  // Mixed first, or else two seeds would walk along the same numbers.
  const uint64_t stream = mix(0, static_cast<uint64_t>(problem.params.integer(kDropoutSeed)));
  const double rate = dropout_rate(problem.params);
  const int64_t count = keep.size();
  for (int64_t i = 0; i < count; ++i) {
    const double uniform = (signed_unit(mix(stream, i)) + 1) / 2;
    keep.data()[i] = uniform >= rate ? std::byte{1} : std::byte{0};
  }
  return keep;
}

}  // namespace

Kernel drawing_dropout(Kernel kernel) {
  return [inner = std::move(kernel)](const Problem& problem, const TensorMap& outputs) {
    if (lacks_pattern(problem)) {
      inner(with_pattern(problem, draw_pattern(problem)), outputs);
    } else {
      inner(problem, outputs);
    }
  };
}

}  // namespace attncheck::loop
