// A cheaper sweep, for a panel that fits_f32. Scores, weights and answers are in f64, as in the
// wide sweep. All that only bounds an error is in f32, where a tile's sums are good to 2^-17.
// Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_NARROW_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_NARROW_SWEEP_INL_H
#undef ATTNCHECK_FAST_NARROW_SWEEP_INL_H
#else
#define ATTNCHECK_FAST_NARROW_SWEEP_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "reference/fast/panel_terms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

class NarrowSweep {
  using Model = ScoreModel<Floats>;

  static constexpr int64_t kWidth = kPanelWidth;
  static constexpr int64_t kTile = kKeyTile * kWidth;
  static constexpr int64_t kValuesInCacheLine = 8;
  // With a larger δ, a lifted variance could overflow.
  static constexpr double kLargestError = 16;

 public:
  explicit NarrowSweep(const SweepInput& input)
      : in_(input), keys_(input.end_key - input.first_key) {
    const int64_t query_size = in_.k.columns * kWidth;
    const int64_t rows_size = kKeyTile * std::max(in_.k.columns, in_.v.columns);
    Scratch<float, NarrowSweep>::divide({{weights_, kTile},
                                         {sizes_, kTile},
                                         {squares_, kTile},
                                         {q_sizes_, query_size},
                                         {q_squares_, query_size},
                                         {row_sizes_, rows_size},
                                         {row_squares_, rows_size},
                                         {tile_sums_, in_.v.columns * kWidth}});
    for (int64_t i = 0; i < query_size; i += kLanes) {
      // Raising a size keeps it a bound.
      const Vec size = hn::Max(hn::Abs(get(in_.queries + i)), all(kLeastSize));
      put(size, q_sizes_ + i);
      put(size * size, q_squares_ + i);
    }
  }

  // Nothing if f32 turns out not to do.
  std::optional<SweepResult> run() {
    if (!prepare_rows()) {
      return std::nullopt;
    }
    for (Panel* panel : {&result_.out, &result_.sizes, &result_.spread, &result_.variance}) {
      *panel = zero_panel(in_.v.columns * kWidth);
    }
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      if (!weigh_tile(first, std::min(kKeyTile, keys_ - first))) {
        return std::nullopt;
      }
    }
    finish_sums();
    return raised_weights_are_harmless() ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  static float counted(double size) { return static_cast<float>(size > kNothing ? size : 0); }

  // Raised to the least weight, as all that it multiplies would be.
  static HWY_INLINE Narrow exp_of(Narrow x) {
    // From e^32 on, any weight's error is capped.
    return raised_exp(hn::Min(x, narrow(32)));
  }

  bool prepare_rows() {
    for (int64_t i = 0; i < kWidth; ++i) {
      const double top = result_.keys[i] > 0 ? result_.top[i] : 0;
      if (!(std::abs(top) + terms_.widest_gap(i) < kLargestSize) || rows_.weight_variance[i] > 1) {
        return false;
      }
      top_[i] = static_cast<float>(top);
      inverse_total_[i] = static_cast<float>(rows_.inverse_total[i]);
      surviving_[i] = static_cast<float>(1 + rows_.concentration[i]);
      weight_variance_[i] = static_cast<float>(rows_.weight_variance[i]);
      rounding_[i] = in_.rounding(result_.keys[i]);
    }
    challenge_.fill(-INFINITY);
    return true;
  }

  void size_tile(int64_t first, int64_t count) {
    const Strided keys = in_.tile_of(in_.k, first, count);
    split_sizes(keys.data, count * keys.columns, row_sizes_, row_squares_);
    multiply_panel(keys.like<float>(row_sizes_), q_sizes_, kWidth, sizes_, Into::overwrite);
    multiply_panel(keys.like<float>(row_squares_), q_squares_, kWidth, squares_, Into::overwrite);
  }

  void narrow_weights(const double* terms, int64_t count) {
    const PerQuery inverse_total = rows_.inverse_total;
    float* weights = weights_;
    for (int64_t j = 0; j < count; ++j, terms += kWidth, weights += kWidth) {
      for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
        const Vec p = get(terms + lane) * get(&inverse_total[lane]);
        put(hn::Max(p, all(kLeastWeight)), weights + lane);
      }
    }
  }

  bool weigh_tile(int64_t first, int64_t count) {
    size_tile(first, count);
    for (int64_t j = 0; j < count; ++j) {
      key_errors_[j] = counted(in_.errors.per_key_size * in_.key_sizes[in_.first_key + first + j]);
    }
    for (int64_t i = 0; i < kWidth; ++i) {
      const double place = result_.top_key[i] - static_cast<double>(in_.first_key + first);
      top_place_[i] = static_cast<float>(std::max(place, -1.0));
    }
    narrow_weights(terms_.terms(first), count);
    for (int64_t lane = 0; lane < kWidth; lane += kFloatLanes) {
      in_.is_plain() ? weigh_lanes<true>(first, count, lane)
                     : weigh_lanes<false>(first, count, lane);
    }
    const bool merges = add_row_sums();
    if (!(largest_error_ <= kLargestError)) {
      return false;
    }

    const Strided values = in_.tile_of(in_.v, first, count);
    split_sizes(values.data, count * values.columns, row_sizes_, row_squares_);
    multiply_panel(values.transposed(), terms_.terms(first), kWidth, result_.out.get(), Into::add);
    if (merges) {
      merge_errors(count);
    } else {
      add_values(values.like<float>(row_sizes_), sizes_, result_.spread);
    }
    add_values(values.like<float>(row_sizes_), weights_, result_.sizes);
    add_values(values.like<float>(row_squares_), squares_, result_.variance);
    return true;
  }

  // Replaces the tiles sizes_ and squares_ by each weight's error and its lifted variance.
  template <bool kPlain>
  void weigh_lanes(int64_t first, int64_t count, int64_t lane) {
    const Model model(in_.errors);
    const Narrow top = load(&top_[lane]);
    const Narrow row_error = model.row_error(top, narrow(in_.base));
    const Narrow row_variance = model.row_variance(top, narrow(in_.base));
    const Narrow tiny = narrow(counted(in_.tiny));
    const Narrow lifted_underflow = narrow(counted(in_.tiny) / 4 * kLift);
    const Narrow cap_slope = narrow(kPlain || in_.softcap == 0 ? 0 : -2 / in_.softcap);
    Narrow to_top = load(&top_place_[lane]);
    Narrow challenge = load(&challenge_[lane]);
    Narrow largest_score = load(&largest_score_[lane]);
    Narrow largest_error = narrow(0);
    Narrow errors = narrow(0);
    Narrow mean_delta = narrow(0);
    Narrow mean_sigma = narrow(0);
    const float* gaps = terms_.gaps(first) + lane;
    // This loop leaves the memory idle, so it fetches its share of the tile's values.
    const Strided values = in_.tile_of(in_.v, first, count);
    const int64_t share = values.columns * kFloatLanes / kWidth;
    const double* ahead = values.data + lane / kFloatLanes * share * count;
    float* weights = weights_ + lane;
    float* sizes = sizes_ + lane;
    float* squares = squares_ + lane;
    for (int64_t j = 0; j < count; ++j, to_top = to_top - narrow(1)) {
      const int64_t at = j * kWidth;
      for (int64_t c = 0; c < share; c += kValuesInCacheLine) {
        __builtin_prefetch(ahead + j * share + c, /*rw=*/0, /*locality=*/2);
      }
      const auto visible = load(gaps + at) < narrow(2 * kLargestSize);
      const Narrow gap = hn::IfThenElseZero(visible, load(gaps + at));
      const Narrow p = hn::IfThenElseZero(visible, load(weights + at));
      const Narrow s = top - gap;
      const Narrow r = kPlain ? s : load(terms_.raw_scores(first) + lane + at);
      const Narrow of_key = hn::Set(Floats(), key_errors_[j]);
      Narrow delta = model.raw_error(r, load(sizes + at), of_key);
      Narrow variance = model.raw_variance(r, load(squares + at));
      if constexpr (kPlain) {
        delta = model.plain_error(s, gap, delta, row_error);
        variance = model.plain_variance(s, gap, variance, row_variance);
      } else {
        Narrow slope = narrow(1);
        if (in_.softcap > 0) {
          const Narrow nearest = hn::Max(hn::Abs(r) - delta, narrow(0));
          slope = hn::Min(narrow(4) * exp_of(nearest * cap_slope), slope);
        }
        const Model::Score score{r, load(terms_.capped_scores(first) + lane + at), s, gap, slope};
        delta = model.error(score, delta, row_error);
        variance = hn::IfThenElseZero(visible, model.variance(score, variance, row_variance));
      }
      delta = hn::IfThenElseZero(visible, delta);
      Narrow e = p * hn::MulAdd(delta, delta, delta);
      const auto large = delta > narrow(1);
      if (HWY_UNLIKELY(!hn::AllFalse(Floats(), large))) {
        e = hn::IfThenElse(large, exp_of(delta - gap) * load(&inverse_total_[lane]), e);
      }
      e = hn::Min(e, narrow(1));
      Narrow lead = hn::IfThenElse(visible, delta - gap, narrow(-INFINITY));
      const auto is_top = to_top == narrow(0);
      if (HWY_UNLIKELY(!hn::AllFalse(Floats(), is_top))) {
        store(hn::IfThenElse(is_top, e, load(&top_error_[lane])), &top_error_[lane]);
        store(hn::IfThenElse(is_top, delta, load(&top_delta_[lane])), &top_delta_[lane]);
        lead = hn::IfThenElse(is_top, narrow(-INFINITY), lead);
        e = hn::IfThenZeroElse(is_top, e);
      }
      challenge = hn::Max(challenge, lead);
      largest_score = hn::Max(largest_score, hn::IfThenElseZero(visible, hn::Abs(r)));
      largest_error = hn::Max(largest_error, delta);
      errors = errors + e;
      mean_delta = hn::MulAdd(p, delta, mean_delta);
      mean_sigma = hn::MulAdd(p, hn::Sqrt(variance), mean_sigma);

      const Narrow surviving = hn::NegMulAdd(narrow(2), p, load(&surviving_[lane]));
      const Narrow relative =
          hn::MulAdd(hn::Max(surviving, narrow(0)), variance, load(&weight_variance_[lane]));
      const Narrow lifted = p * narrow(kLift);
      const Narrow underflow = hn::Min(lifted, lifted_underflow);
      store(p, weights + at);
      store(e + hn::IfThenElseZero(visible, tiny), sizes + at);
      store(hn::MulAdd(lifted * lifted, relative, underflow * underflow), squares + at);
    }
    store(challenge, &challenge_[lane]);
    store(largest_score, &largest_score_[lane]);
    store(largest_error, &tile_.largest_error[lane]);
    store(errors, &tile_.errors[lane]);
    store(mean_delta, &tile_.mean_delta[lane]);
    store(mean_sigma, &tile_.mean_sigma[lane]);
  }

  // Returns whether the errors of the tile's weights are all small beside their roundings.
  bool add_row_sums() {
    // The magnitudes of `out` are then right to this share, and its budgets to the square of it.
    constexpr double kSmallShare = 1.0 / 32;
    bool is_small = in_.tiny < kNothing;
    for (int64_t i = 0; i < kWidth; ++i) {
      result_.errors[i] += tile_.errors[i];
      result_.mean_delta[i] += tile_.mean_delta[i];
      result_.mean_sigma[i] += tile_.mean_sigma[i];
      largest_error_ = std::max<double>(largest_error_, tile_.largest_error[i]);
      is_small = is_small && tile_.largest_error[i] <= kSmallShare * rounding_[i];
    }
    return is_small;
  }

  // A budget has rounding·Σ p·|v| + Σ e·|v|, so one product can form both.
  void merge_errors(int64_t count) {
    PerQuery32 per_rounding;
    for (int64_t i = 0; i < kWidth; ++i) {
      per_rounding[i] = static_cast<float>(1 / rounding_[i]);
      merged_[i] += tile_.errors[i] / rounding_[i];
    }
    float* weights = weights_;
    const float* errors = sizes_;
    for (int64_t j = 0; j < count; ++j, weights += kWidth, errors += kWidth) {
      for (int64_t lane = 0; lane < kWidth; lane += kFloatLanes) {
        const Narrow factor = load(&per_rounding[lane]);
        store(hn::MulAdd(load(errors + lane), factor, load(weights + lane)), weights + lane);
      }
    }
  }

  void add_values(const StridedOf<float>& values, const float* weights, const Panel& sums) const {
    add_in_f32(values, weights, tile_sums_, sums.get());
  }

  void finish_sums() {
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      put(get(&top_error_[lane]), &result_.top_error[lane]);
      put(get(&top_delta_[lane]), &result_.top_delta[lane]);
      put(get(&challenge_[lane]), &result_.challenge[lane]);
      put(get(&largest_score_[lane]), &result_.largest_score[lane]);
      const Vec rounding = get(&rounding_[lane]);
      const Vec normalizing = get(&rows_.inverse_total[lane]);
      const Vec unmerged = all(1) / (all(1) + get(&merged_[lane]));
      for (int64_t at = lane; at < in_.v.columns * kWidth; at += kWidth) {
        const Vec both = get(&result_.sizes[at]);
        const Vec sizes = both * unmerged;
        put(sizes, &result_.sizes[at]);
        put(hn::MulAdd(both - sizes, rounding, get(&result_.spread[at])), &result_.spread[at]);
        put(get(&result_.out[at]) * normalizing, &result_.out[at]);
        put(get(&result_.variance[at]) * all(1 / (kLift * kLift)), &result_.variance[at]);
      }
    }
  }

  bool raised_weights_are_harmless() const {
    // A quarter of the oracle's share of a budget.
    constexpr double kHarmless = 0x1p-12;
    for (int64_t i = 0; i < kWidth; ++i) {
      if (std::exp(-terms_.widest_gap(i)) * rows_.inverse_total[i] >= kLeastWeight) {
        continue;
      }
      const double errors = 2 * std::min(largest_error_, 1.0) / rounding_[i];
      const double added = kLeastWeight * result_.keys[i] * in_.v.largest * (1 + errors);
      for (int64_t at = i; at < in_.v.columns * kWidth; at += kWidth) {
        if (result_.sizes[at] > 0 && added > kHarmless * result_.sizes[at]) {
          return false;
        }
      }
    }
    return true;
  }

  struct TileSums {
    PerQuery32 largest_error;
    PerQuery32 errors;
    PerQuery32 mean_delta;
    PerQuery32 mean_sigma;
  };

  const SweepInput& in_;
  int64_t keys_;
  SweepResult result_ = {};
  RowTotals rows_;
  PanelTerms terms_{in_, result_, rows_};
  // Panels over one tile of keys.
  float* weights_ = nullptr;
  float* sizes_ = nullptr;
  float* squares_ = nullptr;
  // Of the queries, and of one tile of keys or values.
  float* q_sizes_ = nullptr;
  float* q_squares_ = nullptr;
  float* row_sizes_ = nullptr;
  float* row_squares_ = nullptr;
  float* tile_sums_ = nullptr;
  std::array<float, kKeyTile> key_errors_ = {};
  PerQuery32 top_place_ = {};
  TileSums tile_ = {};
  // Of each row.
  PerQuery rounding_ = {};
  PerQuery merged_ = {};  // Σ e / rounding, over the tiles whose errors went with their weights
  PerQuery32 top_ = {};
  PerQuery32 inverse_total_ = {};
  PerQuery32 surviving_ = {};  // 1 + Σ p²
  PerQuery32 weight_variance_ = {};
  PerQuery32 top_error_ = {};
  PerQuery32 top_delta_ = {};
  PerQuery32 challenge_ = {};
  PerQuery32 largest_score_ = {};
  double largest_error_ = 0;
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
