#include "optimized/simd/attention.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {
namespace {

// For codes, `width` counts channels and the strides count bytes.
Heads cache_heads(const Tensor& cache, int64_t channels) {
  Heads heads = Heads::of(cache);
  heads.first.width = channels;
  return heads;
}

std::optional<Coding> coding_of(const Problem& problem, const std::string& name) {
  if (is_float(problem.input(name).dtype())) {
    return std::nullopt;
  }
  Coding coding{.type = problem.stored_type(name), .row_bytes = problem.input(name).dim(3)};
  if (const Tensor* descale = problem.find(name + "_descale")) {
    coding.descales = descale->values<float>();
    coding.layout = DescaleLayout::of(problem.params, descale->shape());
  }
  return coding;
}

}  // namespace

Attention attention_of(const Problem& problem, const TensorMap& outputs) {
  const int64_t batch = problem.dim("B");
  const int64_t heads = problem.dim("Hq");
  // A latent cache's values are the first channels of its keys.
  const std::string values = problem.find("v") != nullptr ? "v" : "k";
  return {.options = SoftmaxOptions::from(problem.params),
          .sequences = softmax_sequences(problem),
          .heads = heads,
          .group = heads / problem.dim("Hkv"),
          .q = Heads::of(problem.input("q")),
          .k = cache_heads(problem.input("k"), problem.dim("D")),
          .v = cache_heads(problem.input(values), problem.dim("Dv")),
          .k_coding = coding_of(problem, "k"),
          .v_coding = coding_of(problem, values),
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
