#include <cstring>

#include "optimized/common/byte_codes.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

// Moves bytes, so that every type is the same to it. `pool` is contiguous.
void write_slots(const Tensor& given, const std::vector<double>& slots, const Tensor& pool) {
  const Tensor tokens = given.contiguous();
  const int64_t heads = pool.dim(1);
  const int64_t page_size = pool.dim(2);
  const int64_t row_bytes = pool.dim(3) * byte_size(pool.dtype());
  for (int64_t token = 0; token < std::ssize(slots); ++token) {
    if (slots[token] < 0) {
      continue;
    }
    const auto slot = static_cast<int64_t>(slots[token]);
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = (slot / page_size * heads + head) * page_size + slot % page_size;
      std::memcpy(pool.data() + row * row_bytes, tokens.data() + (token * heads + head) * row_bytes,
                  row_bytes);
    }
  }
}

Tensor in_type_of_pool(const Problem& problem, const std::string& name) {
  const DType type = problem.input(name + "_cache").dtype();
  if (!is_quantized(type)) {
    return problem.input(name);
  }
  const std::vector<float> values = problem.input(name).values<float>();
  const float descale = descale_for(problem, name);
  Tensor codes = Tensor::zeros(type, problem.input(name).shape());
  for (size_t i = 0; i < values.size(); ++i) {
    codes.data()[i] = saturated_code(type, values[i] / descale);
  }
  return codes;
}

void run_cache_append(const Problem& problem, const TensorMap& outputs) {
  const std::vector<double> slots = problem.input("slot_mapping").values();
  outputs.at("k_cache").copy_from(problem.input("k_cache"));
  outputs.at("v_cache").copy_from(problem.input("v_cache"));
  write_slots(in_type_of_pool(problem, "k"), slots, outputs.at("k_cache"));
  write_slots(in_type_of_pool(problem, "v"), slots, outputs.at("v_cache"));
}

}  // namespace

Kernel cache_append_kernel() {
  return run_cache_append;
}

}  // namespace attncheck::loop
