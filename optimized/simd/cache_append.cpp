#include <cstring>

#include "optimized/common/byte_codes.h"
#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {
namespace {

Tensor quantized_tokens(const Problem& problem, const char* name, DType type) {
  const std::vector<float> values = problem.input(name).values<float>();
  const float reciprocal = 1 / descale_for(problem, name);
  Tensor codes = Tensor::zeros(type, problem.input(name).shape());
  const int64_t width = codes.dim(1) * codes.dim(2);
  parallel_runs(codes.dim(0), static_cast<double>(codes.size()), [&](int64_t token) {
    for (int64_t i = token * width; i < (token + 1) * width; ++i) {
      codes.data()[i] = saturated_code(type, values[i] * reciprocal);
    }
  });
  return codes;
}

// Slots are distinct, so tokens can be written in any order.
void scatter_tokens(const Problem& problem, const char* name, const Tensor& pool) {
  const Tensor tokens = is_quantized(pool.dtype()) ? quantized_tokens(problem, name, pool.dtype())
                                                   : problem.input(name).contiguous();
  const std::vector<double> slots = problem.input("slot_mapping").values();
  const int64_t page_size = pool.dim(2);
  const int64_t bytes = byte_size(pool.dtype());
  const Shape steps = row_major_strides(pool.shape());
  parallel_for(std::ssize(slots), static_cast<double>(tokens.size()), [&](int64_t token) {
    if (slots[token] < 0) {
      return;
    }
    const auto slot = static_cast<int64_t>(slots[token]);
    const int64_t first = slot / page_size * steps[0] + slot % page_size * steps[2];
    for (int64_t head = 0; head < pool.dim(1); ++head) {
      std::memcpy(pool.data() + (first + head * steps[1]) * bytes,
                  tokens.data() + (token * pool.dim(1) + head) * steps[2] * bytes,
                  steps[2] * bytes);
    }
  });
}

}  // namespace

void run_cache_append(const Problem& problem, const TensorMap& outputs) {
  for (const auto& [tokens, pool] : {std::pair("k", "k_cache"), std::pair("v", "v_cache")}) {
    outputs.at(pool).copy_from(problem.input(pool));
    scatter_tokens(problem, tokens, outputs.at(pool));
  }
}

}  // namespace attncheck::simd
