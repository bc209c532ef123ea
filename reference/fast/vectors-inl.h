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
// Those limits make it three times as fast as Highway's own.
HWY_INLINE Vec exp_or_zero(Vec x) {
  // Adding this leaves the nearest integer in the lowest bits.
  constexpr double kRounder = 0x1.8p52;
  // ln 2 in two parts. The first has 32 bits, so its product with that integer is exact.
  constexpr double kLogHigh = 0x1.62e42fee00000p-1;
  constexpr double kLogLow = 0x1.a39ef35793c76p-33;
  const Vec bounded = hn::Max(x, all(-700));
  const Vec marked = hn::MulAdd(bounded, all(std::numbers::log2e), all(kRounder));
  const Vec twos = marked - all(kRounder);
  const Vec y = hn::NegMulAdd(twos, all(kLogLow), hn::NegMulAdd(twos, all(kLogHigh), bounded));
  // Taylor's series to y¹², which is off by 2⁻⁵² for |y| ≤ ln(2)/2. Two chains halve its latency.
  const Vec y2 = y * y;
  Vec even = hn::MulAdd(all(1.0 / 479001600), y2, all(1.0 / 3628800));
  Vec odd = hn::MulAdd(all(1.0 / 39916800), y2, all(1.0 / 362880));
  even = hn::MulAdd(hn::MulAdd(even, y2, all(1.0 / 40320)), y2, all(1.0 / 720));
  odd = hn::MulAdd(hn::MulAdd(odd, y2, all(1.0 / 5040)), y2, all(1.0 / 120));
  even = hn::MulAdd(hn::MulAdd(even, y2, all(1.0 / 24)), y2, all(1.0 / 2));
  odd = hn::MulAdd(odd, y2, all(1.0 / 6));
  const Vec near_one = hn::MulAdd(hn::MulAdd(odd, y, even), y2, y) + all(1);
  const hn::RebindToUnsigned<Doubles> bits;
  const auto scaled = hn::BitCast(bits, near_one) + hn::ShiftLeft<52>(hn::BitCast(bits, marked));
  return hn::IfThenElseZero(x > all(-700), hn::BitCast(Doubles(), scaled));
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
// cost more than the arithmetic. A thread has one at a time of each type.
template <class T>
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
