// Stateless pseudo-random numbers: the same on every platform, in any order, on any thread.
#pragma once

#include <cstdint>
#include <string_view>

namespace attncheck {

// The SplitMix64 finalizer, applied to `seed` advanced by `value` steps.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t z = seed + (value + 1) * 0x9e3779b97f4a7c15U;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9U;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebU;
  return z ^ (z >> 31);
}

constexpr uint64_t mix(uint64_t seed, std::string_view text) {
  for (const char letter : text) {
    seed = mix(seed, static_cast<unsigned char>(letter));
  }
  return seed;
}

// Uniform in [-1, 1), with all 53 bits in use.
constexpr double signed_unit(uint64_t bits) {
  return static_cast<double>(static_cast<int64_t>(bits) >> 10) * 0x1p-53;
}

}  // namespace attncheck
