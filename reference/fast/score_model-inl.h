// The formulas of ScoreErrors on vectors of either width, compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_SCORE_MODEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_SCORE_MODEL_INL_H
#undef ATTNCHECK_FAST_SCORE_MODEL_INL_H
#else
#define ATTNCHECK_FAST_SCORE_MODEL_INL_H
#endif

#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

#include <cmath>

#include "reference/fast/softmax_sweep.h"
#include "reference/fast/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

// A tile's panel in f64 is then 16 KiB, so that two stay in the first-level cache.
constexpr int64_t kKeyTile = 64;

HWY_INLINE Vec capped(Vec raw, double softcap) {
  if (softcap == 0) {
    return raw;
  }
  // tanh(40) is 1 in f64.
  const Vec argument = hn::Min(hn::Max(raw / all(softcap), all(-40)), all(40));
  return all(softcap) * hn::CallTanh(Doubles(), argument);
}

// Whether the queries from `lane` on may see a key by its position. It counts from `first_key`.
HWY_INLINE hn::Mask<Doubles> is_in_band(const SweepInput& in, int64_t key, int64_t lane) {
  const Vec place = all(static_cast<double>(in.first_key + key));
  return hn::AndNot(place < get(&in.first_visible[lane]), place < get(&in.end_visible[lane]));
}

// What the weights of a row need from the sums of its terms.
struct RowTotals {
  PerQuery inverse_total = {};
  PerQuery concentration = {};  // Σ p². Until `finish`, the sum of the terms' squares.
  PerQuery weight_variance = {};

  void finish(const SweepInput& input, SweepResult& sums, int64_t i) {
    const double sink = input.sink > -INFINITY ? std::exp(input.sink - sums.top[i]) : 0;
    sums.total[i] += sink;
    inverse_total[i] = sums.total[i] > 0 ? 1 / sums.total[i] : 0;
    concentration[i] = (concentration[i] + sink * sink) * inverse_total[i] * inverse_total[i];
    weight_variance[i] = input.weight_variance(sums.keys[i]);
  }
};

template <class D>
class ScoreModel {
  using V = hn::Vec<D>;

 public:
  struct Score {
    V raw;
    V capped;
    V last;
    V gap;    // to the row's maximum
    V slope;  // of the softcap
  };

  explicit ScoreModel(const ScoreErrors& c)
      : per_size_(lanes(c.per_size)),
        plain_(lanes(c.plain)),
        stored_(lanes(c.stored)),
        thrice_stored_(lanes(3 * c.stored)),
        tanh_(lanes(c.tanh)),
        exp_(lanes(c.exp)),
        per_square_(lanes(c.per_square)),
        per_peak_(lanes(c.per_peak)),
        plain_variance_(lanes(c.plain_variance)),
        stored_variance_(lanes(c.stored_variance)),
        twice_stored_variance_(lanes(2 * c.stored_variance)),
        tanh_variance_(lanes(c.tanh_variance)),
        exp_variance_(lanes(c.exp_variance)) {}

  static HWY_INLINE V lanes(double value) {
    return hn::Set(D(), static_cast<hn::TFromD<D>>(value));
  }

  // E. `of_key` is per_key_size·Σ|k|.
  HWY_INLINE V raw_error(V raw, V sizes, V of_key) const {
    return hn::MulAdd(per_size_, sizes, hn::MulAdd(thrice_stored_, hn::Abs(raw), of_key));
  }

  HWY_INLINE V raw_variance(V raw, V squares) const {
    const V sums = hn::MulAdd(per_square_, squares, per_peak_ * hn::Max(squares, raw * raw));
    return hn::MulAdd(twice_stored_variance_, raw * raw, sums);
  }

  // The parts of δ and of the variance that are the same for all keys of a row.
  HWY_INLINE V row_error(V top, V base) const {
    return hn::MulAdd(plain_, hn::Abs(top) + base, exp_);
  }
  HWY_INLINE V row_variance(V top, V base) const {
    return hn::MulAdd(plain_variance_, hn::MulAdd(top, top, base * base), exp_variance_);
  }

  // δ
  HWY_INLINE V error(const Score& x, V of_raw, V of_row) const {
    const V last = hn::Abs(x.last);
    V sum = hn::MulAdd(plain_, hn::Abs(x.raw) + last, of_row);
    sum = hn::MulAdd(tanh_, hn::Abs(x.capped), sum);
    sum = hn::MulAdd(stored_, last + hn::Abs(x.last - x.capped) + hn::Abs(x.gap), sum);
    return hn::MulAdd(x.slope, of_raw, sum);
  }

  HWY_INLINE V variance(const Score& x, V of_raw, V of_row) const {
    const V last = x.last * x.last;
    V sum = hn::MulAdd(plain_variance_, hn::MulAdd(x.raw, x.raw, last), of_row);
    sum = hn::MulAdd(tanh_variance_ * x.capped, x.capped, sum);
    sum = hn::MulAdd(stored_variance_, hn::MulAdd(x.gap, x.gap, last), sum);
    return hn::MulAdd(x.slope * x.slope, of_raw, sum);
  }

  // The same two where no cap or offset changes the raw score, in half the steps.
  HWY_INLINE V plain_error(V score, V gap, V of_raw, V of_row) const {
    const V sum = hn::MulAdd(stored_, gap, of_raw + of_row);
    return hn::MulAdd(per_plain_score_, hn::Abs(score), sum);
  }
  HWY_INLINE V plain_variance(V score, V gap, V of_raw, V of_row) const {
    const V sum = hn::MulAdd(stored_variance_ * gap, gap, of_raw + of_row);
    return hn::MulAdd(per_plain_square_, score * score, sum);
  }

 private:
  V per_size_;
  V plain_;
  V stored_;
  V thrice_stored_;
  V tanh_;
  V exp_;
  V per_square_;
  V per_peak_;
  V plain_variance_;
  V stored_variance_;
  V twice_stored_variance_;
  V tanh_variance_;
  V exp_variance_;
  V per_plain_score_ = plain_ + plain_ + stored_;
  V per_plain_square_ = plain_variance_ + plain_variance_ + stored_variance_;
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
