// Lets plain loops use AVX2 where the CPU has it. Their results keep every bit, since no flag
// allows the compiler to fuse or reorder arithmetic.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <span>

namespace attncheck {

#ifdef __x86_64__

// Whether std::fma is one instruction inside vectorized().
inline bool has_fused_multiply_add() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

template <class Loop>
[[gnu::target("avx2,fma"), gnu::flatten]] auto run_with_avx2(Loop loop) {
  return loop();
}

// Runs loop(). What it calls is compiled into it, as far as its source is in sight.
template <class Loop>
auto vectorized(Loop loop) {
  return has_fused_multiply_add() ? run_with_avx2(loop) : loop();
}

#else

inline bool has_fused_multiply_add() {
  return true;
}

template <class Loop>
auto vectorized(Loop loop) {
  return loop();
}

#endif

// The largest |x| that is not past `limit`, or 0. Sizes are ordered as their bits are, and
// compilers vectorize a maximum of integers only.
inline double largest_size_up_to(double limit, std::span<const double> values) {
  const auto most = std::bit_cast<int64_t>(limit);
  int64_t largest = 0;
  for (const double value : values) {
    const auto size = std::bit_cast<int64_t>(std::abs(value));
    const int64_t counted = size & -static_cast<int64_t>(size <= most);
    largest = std::max(largest, counted);
  }
  return std::bit_cast<double>(largest);
}

inline double largest_finite(std::span<const double> values) {
  return largest_size_up_to(DBL_MAX, values);
}

inline bool all_finite(std::span<const double> values) {
  int64_t others = 0;
  for (const double value : values) {
    others += std::abs(value) < INFINITY ? 0 : 1;
  }
  return others == 0;
}

// 2^floor(log2 |x|). It is 0 for a subnormal number, and infinite for NaN.
inline double binade_of(double x) {
  return std::bit_cast<double>(std::bit_cast<uint64_t>(x) & 0x7ff0000000000000U);
}

// signed_unit() without a conversion from 64 bits, which AVX2 lacks. Each half of the number is
// written into the fraction of a power of two, and only their sum rounds.
inline double signed_unit_in_vectors(uint64_t bits) {
  const uint64_t raised = (bits >> 10) ^ (uint64_t{1} << 53);
  const auto high = std::bit_cast<double>(std::bit_cast<uint64_t>(0x1p84) | raised >> 32);
  const auto low = std::bit_cast<double>(std::bit_cast<uint64_t>(0x1p52) | (raised & 0xffffffffU));
  return (high - (0x1p84 + 0x1p53 + 0x1p52) + low) * 0x1p-53;
}

}  // namespace attncheck
