#include "optimized/simd/attention.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {

Attention attention_of(const Problem& problem, const TensorMap& outputs) {
  const int64_t batch = problem.dim("B");
  const int64_t heads = problem.dim("Hq");
  return {.options = SoftmaxOptions::from(problem.params),
          .sequences = softmax_sequences(problem),
          .heads = heads,
          .group = heads / problem.dim("Hkv"),
          .q = Heads::of(problem.input("q")),
          .k = Heads::of(problem.input("k")),
          .v = Heads::of(problem.input("v")),
          .out = Heads::of(outputs.at("out")),
          .lse = Heads::of(outputs.at("lse").reshape({batch, heads, 1, problem.dim("Lq")})),
          .mask = Planes<uint8_t>(problem.find("mask")),
          .bias = Planes<float>(problem.find("bias")),
          .slopes = values_or<float>(problem.find("alibi_slopes"), 0, 0),
          .sinks = values_or<float>(problem.find("sinks"), 0, 0)};
}

void run_softmax(const Problem& problem, const TensorMap& outputs) {
  attend(attention_of(problem, outputs));
}

}  // namespace attncheck::simd
