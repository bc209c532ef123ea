// Vector helpers of the tiled oracle, compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_VECTORS_INL_H
#undef ATTNCHECK_FAST_VECTORS_INL_H
#else
#define ATTNCHECK_FAST_VECTORS_INL_H
#endif

#include <hwy/aligned_allocator.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
using Floats = hn::ScalableTag<float>;
using HalfFloats = hn::Rebind<float, Doubles>;
using Vec = hn::Vec<Doubles>;
using Panel = hwy::AlignedFreeUniquePtr<double[]>;
constexpr int64_t kLanes = hn::MaxLanes(Doubles());
constexpr int64_t kFloatLanes = hn::MaxLanes(Floats());

HWY_INLINE Vec all(double value) {
  return hn::Set(Doubles(), value);
}

HWY_INLINE Vec get(const double* place) {
  return hn::LoadU(Doubles(), place);
}

HWY_INLINE Vec get(const float* place) {
  return hn::PromoteTo(Doubles(), hn::LoadU(HalfFloats(), place));
}

HWY_INLINE void put(Vec value, double* place) {
  hn::StoreU(value, Doubles(), place);
}

HWY_INLINE void put(Vec value, float* place) {
  hn::StoreU(hn::DemoteTo(HalfFloats(), value), HalfFloats(), place);
}

HWY_INLINE double sum_of(Vec lanes) {
  return hn::GetLane(hn::SumOfLanes(Doubles(), lanes));
}

// For x up to 700. Below -700 it gives 0, since subnormal arithmetic is a hundred times slower.
// Each step waits for the last, so several vectors side by side take little longer than one.
template <size_t kCount>
HWY_INLINE void exp_or_zero(const Vec (&x)[kCount], Vec (&result)[kCount]) {
  // Adding this leaves the nearest integer in the lowest bits.
  constexpr double kRounder = 0x1.8p52;
  // ln 2 in two parts. The first has 32 bits, so its product with that integer is exact.
  constexpr double kLogHigh = 0x1.62e42fee00000p-1;
  constexpr double kLogLow = 0x1.a39ef35793c76p-33;
  // Taylor's series to y¹², which is off by 2⁻⁵² for |y| ≤ ln(2)/2.
  constexpr double kFactorials[] = {479001600, 39916800, 3628800, 362880, 40320, 5040, 720,
                                    120,       24,       6,       2,      1,     1};
  Vec marked[kCount];
  Vec y[kCount];
#pragma GCC unroll 4
  for (size_t i = 0; i < kCount; ++i) {
    const Vec bounded = hn::Max(x[i], all(-700));
    marked[i] = hn::MulAdd(bounded, all(std::numbers::log2e), all(kRounder));
    const Vec twos = marked[i] - all(kRounder);
    y[i] = hn::NegMulAdd(twos, all(kLogLow), hn::NegMulAdd(twos, all(kLogHigh), bounded));
    result[i] = all(1 / kFactorials[0]);
  }
  constexpr size_t kSteps = std::size(kFactorials) * kCount;
#pragma GCC unroll 48
  for (size_t step = kCount; step < kSteps; ++step) {
    const size_t i = step % kCount;
    result[i] = hn::MulAdd(result[i], y[i], all(1 / kFactorials[step / kCount]));
  }
  const hn::RebindToUnsigned<Doubles> bits;
#pragma GCC unroll 4
  for (size_t i = 0; i < kCount; ++i) {
    const auto power = hn::ShiftLeft<52>(hn::BitCast(bits, marked[i]));
    const Vec scaled = hn::BitCast(Doubles(), hn::BitCast(bits, result[i]) + power);
    result[i] = hn::IfThenElseZero(x[i] > all(-700), scaled);
  }
}

HWY_INLINE Vec exp_or_zero(Vec x) {
  Vec result[1];
  exp_or_zero({x}, result);
  return result[0];
}

// Writes the sizes and the squares of `count` values.
template <class T>
void split_sizes(const double* values, int64_t count, T* sizes, T* squares) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vec value = get(values + i);
    put(hn::Abs(value), sizes + i);
    put(value * value, squares + i);
  }
  for (; i < count; ++i) {
    sizes[i] = static_cast<T>(std::abs(values[i]));
    squares[i] = static_cast<T>(values[i] * values[i]);
  }
}

inline Panel zero_panel(int64_t size) {
  Panel panel = hwy::AllocateAligned<double>(size + 1);
  std::fill_n(panel.get(), size, 0.0);
  return panel;
}

// Hands out parts of one block, which grows and is kept: fresh pages for each panel of queries
// cost more than the arithmetic. A thread has one for each type and owner.
template <class T, class Owner>
class Scratch {
 public:
  struct Part {
    T*& place;
    int64_t size;
  };

  static void divide(std::initializer_list<Part> parts) {
    thread_local hwy::AlignedFreeUniquePtr<T[]> memory;
    thread_local int64_t capacity = 0;
    int64_t size = 0;
    for (const Part& part : parts) {
      size += padded(part.size);
    }
    if (size > capacity) {
      capacity = 2 * size;
      memory = hwy::AllocateAligned<T>(capacity);
    }
    T* next = memory.get();
    for (const Part& part : parts) {
      part.place = next;
      next += padded(part.size);
    }
  }

 private:
  // To whole cache lines and one more, so that parts do not fall in the same sets of the cache.
  static int64_t padded(int64_t size) { return (size + 31) / 16 * 16; }
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
