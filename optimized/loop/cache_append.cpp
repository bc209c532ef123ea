#include <cstring>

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

void run_cache_append(const Problem& problem, const TensorMap& outputs) {
  const std::vector<double> slots = problem.input("slot_mapping").values();
  outputs.at("k_cache").copy_from(problem.input("k_cache"));
  outputs.at("v_cache").copy_from(problem.input("v_cache"));
  write_slots(problem.input("k"), slots, outputs.at("k_cache"));
  write_slots(problem.input("v"), slots, outputs.at("v_cache"));
}

}  // namespace

Kernel cache_append_kernel() {
  return run_cache_append;
}

}  // namespace attncheck::loop
