// Steps on a tile of scores. With a lane for each query, none of them sums across lanes.
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "optimized/simd/tiles/scores.cpp"
#include <hwy/foreach_target.h>

#include "optimized/simd/tiles/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::simd::HWY_NAMESPACE {
namespace {

// Several lanes' maxima at once, since each is a chain of dependent steps.
template <int kVectors>
HWY_INLINE void exponentiate_lanes(const OnlineSoftmax& state, Target scores, int64_t rows,
                                   int64_t lane) {
  const Vector scale = splat(state.scale);
  Vector shifts[kVectors];
  Vector totals[kVectors];
  ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
    shifts[v] = load(state.highest + lane + v * kWidth);
  }
  // Max may drop a NaN, which then comes out through its own term.
  for (int64_t row = 0; row < rows; ++row) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      shifts[v] = hn::Max(shifts[v], load(scores[row] + lane + v * kWidth));
    }
  }
  ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t at = lane + v * kWidth;
    const Vector before = load(state.highest + at);
    store(shifts[v], state.highest + at);
    shifts[v] = hn::IfThenZeroElse(shifts[v] == splat(-INFINITY), shifts[v]);
    store(exp_of_negative((before - shifts[v]) * scale), state.rescales + at);
    totals[v] = splat(0);
  }
  for (int64_t row = 0; row < rows; ++row) {
    ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* score = scores[row] + lane + v * kWidth;
      const Vector term = exp_of_negative((load(score) - shifts[v]) * scale);
      store(term, score);
      totals[v] = totals[v] + term;
    }
  }
  ATTNCHECK_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t at = lane + v * kWidth;
    store(hn::MulAdd(load(state.totals + at), load(state.rescales + at), totals[v]),
          state.totals + at);
  }
}

}  // namespace

void edit_scores(const ScoreEdit& given, Target scores, int64_t rows, int64_t lanes) {
  const ScoreEdit edit = given;  // a copy that the stores below cannot alias
  const Vector softcap = splat(edit.softcap);
  for (int64_t lane = 0; lane < lanes; lane += kWidth) {
    const Vector slopes = edit.slopes != nullptr ? load(edit.slopes + lane) : splat(0);
    Vector ahead = hn::Neg(load(edit.offsets + lane));
    auto seen = hn::FirstN(Floats(), 0);
    for (int64_t row = 0; row < rows; ++row) {
      Vector score = load(scores[row] + lane) * splat(edit.scale);
      auto visible = hn::And(ahead >= splat(edit.lowest), ahead <= splat(edit.highest));
      if (edit.softcap > 0) {
        score = softcap * tanh_of(score / softcap);
      }
      if (edit.bias.data != nullptr) {
        const Vector bias = load(edit.bias[row] + lane);
        visible = hn::AndNot(bias == splat(-INFINITY), visible);
        score = score + bias;
      }
      if (edit.slopes != nullptr) {
        score = hn::NegMulAdd(slopes, hn::Abs(ahead + splat(edit.origin)), score);
      }
      store(hn::IfThenElse(visible, score, splat(edit.hidden)), scores[row] + lane);
      seen = hn::Or(seen, visible);
      ahead = ahead + splat(1);
    }
    if (edit.seen != nullptr) {
      store(hn::IfThenElse(seen, splat(1), load(edit.seen + lane)), edit.seen + lane);
    }
  }
}

void exponentiate(const OnlineSoftmax& state, Target scores, int64_t rows, int64_t lanes) {
  int64_t lane = 0;
  for (; lane + 2 * kWidth <= lanes; lane += 2 * kWidth) {
    exponentiate_lanes<2>(state, scores, rows, lane);
  }
  if (lane < lanes) {
    exponentiate_lanes<1>(state, scores, rows, lane);
  }
}

void differentiate_softmax(const FinishedSoftmax& state, Target scores, Target gradients,
                           int64_t rows, int64_t lanes) {
  const Vector scale = splat(state.scale);
  for (int64_t lane = 0; lane < lanes; lane += kWidth) {
    const Vector lse = load(state.lse + lane);
    const Vector mean = load(state.means + lane);
    for (int64_t row = 0; row < rows; ++row) {
      // Rounding can put a score a little above `lse`.
      const Vector exponent = hn::MulSub(load(scores[row] + lane), scale, lse);
      const Vector weight = exp_of_negative(hn::IfThenZeroElse(exponent > splat(0), exponent));
      const Vector gradient = weight * (load(gradients[row] + lane) - mean);
      store(weight, scores[row] + lane);
      store(hn::IfThenZeroElse(weight == splat(0), gradient), gradients[row] + lane);
    }
  }
}

void through_softcap(float factor, Source products, Target gradients, int64_t rows, int64_t lanes) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
      const Vector squashed = tanh_of(load(products[row] + lane) * splat(factor));
      const Vector gradient = load(gradients[row] + lane);
      const Vector result = gradient * hn::NegMulAdd(squashed, squashed, splat(1));
      store(hn::IfThenZeroElse(gradient == splat(0), result), gradients[row] + lane);
    }
  }
}

void sum_lanes(Source tile, int64_t rows, int64_t lanes, float* sums, float* magnitudes) {
  for (int64_t lane = 0; lane < lanes; lane += kWidth) {
    Vector sum = splat(0);
    Vector magnitude = splat(0);
    for (int64_t row = 0; row < rows; ++row) {
      const Vector term = load(tile[row] + lane);
      sum = sum + term;
      magnitude = magnitude + hn::Abs(term);
    }
    store(sum, sums + lane);
    store(magnitude, magnitudes + lane);
  }
}

void divide_lanes(Target tile, int64_t rows, int64_t lanes, const float* divisors) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
      store(load(tile[row] + lane) / load(divisors + lane) + splat(0), tile[row] + lane);
    }
  }
}

}  // namespace attncheck::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::simd {

HWY_EXPORT(edit_scores);
HWY_EXPORT(exponentiate);
HWY_EXPORT(differentiate_softmax);
HWY_EXPORT(through_softcap);
HWY_EXPORT(sum_lanes);
HWY_EXPORT(divide_lanes);

bool ScoreEdit::shows(int64_t row, int64_t lane) const {
  const float ahead = static_cast<float>(row) - offsets[lane];
  return ahead >= lowest && ahead <= highest &&
         (bias.data == nullptr || bias[row][lane] != -INFINITY);
}

void edit_scores(const ScoreEdit& edit, Target scores, int64_t rows, int64_t lanes) {
  HWY_DYNAMIC_DISPATCH(edit_scores)(edit, scores, rows, lanes);
}

void exponentiate(const OnlineSoftmax& state, Target scores, int64_t rows, int64_t lanes) {
  HWY_DYNAMIC_DISPATCH(exponentiate)(state, scores, rows, lanes);
}

void differentiate_softmax(const FinishedSoftmax& state, Target scores, Target gradients,
                           int64_t rows, int64_t lanes) {
  HWY_DYNAMIC_DISPATCH(differentiate_softmax)(state, scores, gradients, rows, lanes);
}

void through_softcap(float factor, Source products, Target gradients, int64_t rows, int64_t lanes) {
  HWY_DYNAMIC_DISPATCH(through_softcap)(factor, products, gradients, rows, lanes);
}

void sum_lanes(Source tile, int64_t rows, int64_t lanes, float* sums, float* magnitudes) {
  HWY_DYNAMIC_DISPATCH(sum_lanes)(tile, rows, lanes, sums, magnitudes);
}

void divide_lanes(Target tile, int64_t rows, int64_t lanes, const float* divisors) {
  HWY_DYNAMIC_DISPATCH(divide_lanes)(tile, rows, lanes, divisors);
}

}  // namespace attncheck::simd
#endif
