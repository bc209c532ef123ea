// Moving, converting and mapping elements. The compiler vectorizes the plain loops.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/elements.cpp"
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

// On the portable targets Highway truncates to f16, so these take core/'s conversions.
constexpr bool kHasHalfConversions = HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

// Each round moves one bit of the lane's number into the row's number.
HWY_INLINE void transpose_square(Source from, Target to) {
  Vector rows[kWidth];
  ATTNCHECK_UNROLL for (int64_t i = 0; i < kWidth; ++i) {
    rows[i] = load(from[i]);
  }
  ATTNCHECK_UNROLL for (int64_t bit = 1; bit < kWidth; bit *= 2) {
    Vector next[kWidth];
    ATTNCHECK_UNROLL for (int64_t i = 0; i < kWidth / 2; ++i) {
      next[i] = evens(rows[2 * i], rows[2 * i + 1]);
      next[i + kWidth / 2] = odds(rows[2 * i], rows[2 * i + 1]);
    }
    ATTNCHECK_UNROLL for (int64_t i = 0; i < kWidth; ++i) {
      rows[i] = next[i];
    }
  }
  ATTNCHECK_UNROLL for (int64_t i = 0; i < kWidth; ++i) {
    store(rows[i], to[i]);
  }
}

void widen_f16(const uint16_t* from, int64_t count, float* to) {
  int64_t i = 0;
  for (; kHasHalfConversions && i + kWidth <= count; i += kWidth) {
    const auto halves = hn::LoadU(Halves(), reinterpret_cast<const hwy::float16_t*>(from + i));
    store(hn::PromoteTo(Floats(), halves), to + i);
  }
  for (; i < count; ++i) {
    to[i] = from_f16_bits(from[i]);
  }
}

void narrow_f16(const float* from, int64_t count, uint16_t* to) {
  int64_t i = 0;
  for (; kHasHalfConversions && i + kWidth <= count; i += kWidth) {
    hn::StoreU(hn::DemoteTo(Halves(), load(from + i)), Halves(),
               reinterpret_cast<hwy::float16_t*>(to + i));
  }
  for (; i < count; ++i) {
    to[i] = to_f16_bits(from[i]);
  }
}

// Highway truncates to bf16 on every target.
void narrow_bf16(const float* from, int64_t count, uint16_t* to) {
  constexpr uint32_t kMagnitude = 0x7fffffff;
  constexpr uint32_t kInfinity = 0x7f800000;
  constexpr uint32_t kNaN = 0x7fc00000;
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<uint32_t>(from[i]);
    const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    to[i] = ((bits & kMagnitude) > kInfinity ? kNaN : rounded) >> 16;
  }
}

// The sum of x - mean, or of its square.
template <bool kSquared>
HWY_INLINE float sum_about(const float* x, int64_t count, float mean) {
  Vector sums = splat(0);
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) {
    const Vector term = load(x + i) - splat(mean);
    sums = kSquared ? hn::MulAdd(term, term, sums) : sums + term;
  }
  float sum = hn::GetLane(hn::SumOfLanes(Floats(), sums));
  for (; i < count; ++i) {
    const float term = x[i] - mean;
    sum += kSquared ? term * term : term;
  }
  return sum;
}

HWY_INLINE void normalize_row(const Norm& norm, const float* x, int64_t count, float mean,
                              float deviation, float* y) {
  const float* gains = norm.gains;
  const float* shifts = norm.shifts;
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) {
    const Vector unit = (load(x + i) - splat(mean)) / splat(deviation);
    const Vector scaled = gains != nullptr ? unit * load(gains + i) : unit;
    store(shifts != nullptr ? scaled + load(shifts + i) : scaled, y + i);
  }
  for (; i < count; ++i) {
    const float unit = (x[i] - mean) / deviation;
    const float scaled = gains != nullptr ? unit * gains[i] : unit;
    y[i] = shifts != nullptr ? scaled + shifts[i] : scaled;
  }
}

}  // namespace

void transfer_rows(Transfer transfer, const float* const* from, float* const* to, int64_t rows,
                   int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* source = from[row];
    float* target = to[row];
    for (int64_t column = 0; column < columns; column += kWidth) {
      const Vector value = load(source + column);
      store(transfer == Transfer::add ? value + load(target + column) : value, target + column);
    }
  }
}

void transpose(Source from, int64_t rows, int64_t columns, Target to) {
  const int64_t whole_rows = rows / kWidth * kWidth;
  const int64_t whole_columns = columns / kWidth * kWidth;
  for (int64_t row = 0; row < whole_rows; row += kWidth) {
    for (int64_t column = 0; column < whole_columns; column += kWidth) {
      transpose_square(from.from(row, column), to.from(column, row));
    }
  }
  for (int64_t row = whole_columns < columns ? 0 : whole_rows; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column][row] = from[row][column];
    }
  }
}

void widen(DType dtype, const std::byte* from, int64_t count, float* to) {
  const auto* bits = reinterpret_cast<const uint16_t*>(from);
  if (dtype == DType::f32) {
    std::memcpy(to, from, count * sizeof(float));
  } else if (dtype == DType::f16) {
    widen_f16(bits, count, to);
  } else if (dtype == DType::bf16) {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = from_bf16_bits(bits[i]);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      to[i] = static_cast<float>(reinterpret_cast<const double*>(from)[i]);
    }
  }
}

void narrow(const float* from, int64_t count, DType dtype, std::byte* to) {
  if (dtype == DType::f32) {
    std::memcpy(to, from, count * sizeof(float));
  } else if (dtype == DType::f16) {
    narrow_f16(from, count, reinterpret_cast<uint16_t*>(to));
  } else if (dtype == DType::bf16) {
    narrow_bf16(from, count, reinterpret_cast<uint16_t*>(to));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      reinterpret_cast<double*>(to)[i] = from[i];
    }
  }
}

bool all_finite(Source tile, int64_t rows, int64_t columns) {
  constexpr uint32_t kExponent = 0x7f800000;
  auto finite = hn::FirstN(Floats(), kWidth);
  bool tails_finite = true;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t column = 0;
    for (; column + kWidth <= columns; column += kWidth) {
      finite = hn::And(finite, hn::IsFinite(load(tile[row] + column)));
    }
    for (; column < columns; ++column) {
      tails_finite &= (std::bit_cast<uint32_t>(tile[row][column]) & kExponent) != kExponent;
    }
  }
  return tails_finite && hn::AllTrue(Floats(), finite);
}

void normalize_rows(const Norm& norm, Source from, int64_t rows, int64_t columns, Target to) {
  const auto count = static_cast<float>(columns);
  // Each step waits long for its sum, so several rows take it in turn.
  constexpr int64_t kRowsAtOnce = 8;
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    const int64_t band = std::min(kRowsAtOnce, rows - first);
    float means[kRowsAtOnce] = {};
    float deviations[kRowsAtOnce];
    for (int64_t row = 0; norm.centre && row < band; ++row) {
      means[row] = sum_about<false>(from[first + row], columns, 0) / count;
    }
    for (int64_t row = 0; row < band; ++row) {
      const float squares = sum_about<true>(from[first + row], columns, means[row]);
      deviations[row] = std::sqrt(squares / count + norm.epsilon);
    }
    for (int64_t row = 0; row < band; ++row) {
      normalize_row(norm, from[first + row], columns, means[row], deviations[row], to[first + row]);
    }
  }
}

void map_features(const FeatureMap& map, const float* from, int64_t count, float* to) {
  const Vector offset = splat(map.offset);
  const Vector scale = splat(map.scale);
  const bool elu1 = map.elu1;
  for (int64_t i = 0; i < count; i += kWidth) {
    Vector x = load(from + i) + offset;
    if (elu1) {
      x = hn::IfThenElse(x > splat(0), x + splat(1), exp_of_negative(hn::Neg(hn::Abs(x))));
    }
    store(scale * x, to + i);
  }
}

void gate_by_silu(const float* gate, int64_t count, float* up) {
  for (int64_t i = 0; i < count; i += kWidth) {
    const Vector x = load(gate + i);
    const Vector small = exp_of_negative(hn::Neg(hn::Abs(x)));
    const Vector silu = hn::IfThenElse(x < splat(0), x * small, x) / (splat(1) + small);
    store(silu * load(up + i), up + i);
  }
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::simd {

HWY_EXPORT(transfer_rows);
HWY_EXPORT(transpose);
HWY_EXPORT(widen);
HWY_EXPORT(narrow);
HWY_EXPORT(all_finite);
HWY_EXPORT(normalize_rows);
HWY_EXPORT(map_features);
HWY_EXPORT(gate_by_silu);

void transfer_rows(Transfer transfer, const float* const* from, float* const* to, int64_t rows,
                   int64_t columns) {
  HWY_DYNAMIC_DISPATCH(transfer_rows)(transfer, from, to, rows, columns);
}

void transpose(Source from, int64_t rows, int64_t columns, Target to) {
  HWY_DYNAMIC_DISPATCH(transpose)(from, rows, columns, to);
}

void widen(DType dtype, const std::byte* from, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(widen)(dtype, from, count, to);
}

void narrow(const float* from, int64_t count, DType dtype, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(narrow)(from, count, dtype, to);
}

bool all_finite(Source tile, int64_t rows, int64_t columns) {
  return HWY_DYNAMIC_DISPATCH(all_finite)(tile, rows, columns);
}

void normalize_rows(const Norm& norm, Source from, int64_t rows, int64_t columns, Target to) {
  HWY_DYNAMIC_DISPATCH(normalize_rows)(norm, from, rows, columns, to);
}

void map_features(const FeatureMap& map, const float* from, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(map_features)(map, from, count, to);
}

void gate_by_silu(const float* gate, int64_t count, float* up) {
  HWY_DYNAMIC_DISPATCH(gate_by_silu)(gate, count, up);
}

}  // namespace attncheck::simd
#endif
