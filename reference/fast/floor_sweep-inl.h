// The cheapest sweep: all in f32, and with hardly a model of the scores' errors. Its own scores err
// by at most half of what a budget allows a kernel's, so the part of the budget that it leaves out
// pays for them. Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_FLOOR_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_FLOOR_SWEEP_INL_H
#undef ATTNCHECK_FAST_FLOOR_SWEEP_INL_H
#else
#define ATTNCHECK_FAST_FLOOR_SWEEP_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "reference/fast/floor_terms-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

class FloorSweep {
  static constexpr int64_t kWidth = kPanelWidth;
  // Of Σ p·|v|: the error of an answer that is summed in f32, twice over.
  static constexpr double kAnswerError = 2 * (kKeyTile + 2) * 0x1p-24;

 public:
  // Whether the errors that floors leave out are the lesser part of every budget.
  static bool suits(const SweepInput& in) {
    // On shorter rows they are most of the budget of lse. Such rows are little of the work.
    constexpr int64_t kLeastKeys = 256;
    if (in.singles == nullptr || in.end_key - in.first_key < kLeastKeys || !fits_f32(in)) {
      return false;
    }
    PerQuery squares = {};
    for (int64_t at = 0; at < in.k.columns * kWidth; at += kWidth) {
      for (int64_t i = 0; i < kWidth; ++i) {
        squares[i] += in.queries[at + i] * in.queries[at + i];
      }
    }
    const double largest_size = std::sqrt(std::ranges::max(squares)) * in.singles->longest_key;
    const double rounding = in.rounding(0);
    // In f32 or finer, rounding leaves no room for an answer that is summed in f32.
    return in.errors.per_size * largest_size <= rounding / 2 && kAnswerError <= rounding / 32;
  }

  explicit FloorSweep(const SweepInput& input)
      : in_(input), keys_(input.end_key - input.first_key), channels_(input.v.columns) {
    Scratch<float, FloorSweep>::divide({{factors_, kKeyTile * kWidth},
                                        {value_sizes_, kKeyTile * channels_},
                                        {value_squares_, kKeyTile * channels_},
                                        {tile_sums_, channels_ * kWidth}});
  }

  // Nothing if f32 turns out not to do.
  std::optional<SweepResult> run() {
    if (!has_small_tops()) {
      return std::nullopt;
    }
    for (Panel* panel : {&result_.out, &result_.sizes, &result_.spread, &result_.variance}) {
      *panel = zero_panel(channels_ * kWidth);
    }
    if (in_.wants_slopes) {
      result_.slopes = zero_panel(channels_ * kWidth);
    }
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      add_tile(first, std::min(kKeyTile, keys_ - first));
    }
    finish_sums();
    return raised_terms_are_harmless() ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  // An offset or a sink can be far larger than any product.
  bool has_small_tops() const {
    for (int64_t i = 0; i < in_.count; ++i) {
      const double top = result_.keys[i] > 0 ? std::abs(result_.top[i]) : 0;
      if (!(in_.errors.plain * (top + in_.base) <= in_.rounding(0) / 2)) {
        return false;
      }
    }
    return true;
  }

  void add_tile(int64_t first, int64_t count) {
    const StridedOf<float> values = in_.v.rows(in_.singles->v, in_.first_key + first, count);
    split_sizes(values.data, count * channels_, value_sizes_, value_squares_);
    add_product(values, terms_.terms(first), result_.out);
    add_product(values.like<float>(value_sizes_), terms_.terms(first), result_.sizes);
    write_variances(terms_.terms(first), count);
    add_product(values.like<float>(value_squares_), factors_, result_.variance);
    if (in_.wants_slopes) {
      write_slopes(terms_.terms(first), terms_.levers(first), count);
      add_product(values, factors_, result_.slopes);
    }
    if (in_.tiny > kNothing && terms_.sees_all(first, count)) {
      for (int64_t j = 0; j < count; ++j) {
        const float* row = value_sizes_ + j * channels_;
        std::transform(row, row + channels_, seen_sizes_.begin(), seen_sizes_.begin(), std::plus());
      }
    }
  }

  // Of each term, lifted.
  void write_variances(const float* terms, int64_t count) {
    const double underflow = in_.tiny > kNothing ? in_.tiny / 4 * kLift : 0;
    float* variances = factors_;
    for (int64_t lane = 0; lane < kWidth; lane += kFloatLanes) {
      const Narrow relative = narrowed(&rows_.weight_variance[lane]);
      const Narrow most_underflow = narrowed(&result_.total[lane]) * narrow(underflow);
      for (int64_t at = lane; at < count * kWidth; at += kWidth) {
        const Narrow lifted = load(terms + at) * narrow(kLift);
        const Narrow lost = hn::Min(lifted, most_underflow);
        store(hn::MulAdd(lifted * lifted, relative, lost * lost), variances + at);
      }
    }
  }

  // Of each term, by the logarithm of the scale, less the slope of their sum.
  void write_slopes(const float* terms, const float* levers, int64_t count) {
    for (int64_t lane = 0; lane < kWidth; lane += kFloatLanes) {
      const Narrow mean = narrowed(&mean_levers_[lane]);
      for (int64_t at = lane; at < count * kWidth; at += kWidth) {
        store(load(terms + at) * (load(levers + at) - mean), factors_ + at);
      }
    }
  }

  void add_product(const StridedOf<float>& values, const float* factors, const Panel& sums) const {
    add_in_f32(values, factors, tile_sums_, sums.get());
  }

  void finish_sums() {
    const double tiny = in_.tiny;
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      const Vec inverse = get(&rows_.inverse_total[lane]);
      const Vec unlifting = inverse * inverse * all(1 / (kLift * kLift));
      for (int64_t c = 0; c < channels_; ++c) {
        const int64_t at = c * kWidth + lane;
        const Vec sizes = get(&result_.sizes[at]) * inverse;
        put(sizes, &result_.sizes[at]);
        put(all(tiny * seen_sizes_[c]) - all(kAnswerError) * sizes, &result_.spread[at]);
        put(get(&result_.out[at]) * inverse, &result_.out[at]);
        put(get(&result_.variance[at]) * unlifting, &result_.variance[at]);
        if (in_.wants_slopes) {
          put(get(&result_.slopes[at]) * inverse, &result_.slopes[at]);
        }
      }
    }
    for (int64_t i = 0; i < kWidth; ++i) {
      // The other terms are at most `keys` times the largest of them. Halving leaves room for the
      // error of their sum.
      const double others = result_.total[i] - 1 - terms_.sink_term(i);
      result_.challenge[i] = others > 0 ? std::log(others / 2 / result_.keys[i]) : -INFINITY;
      result_.mean_delta[i] = in_.errors.per_size / 2 * terms_.mean_size(i);
      result_.mean_sigma[i] = std::sqrt(in_.errors.per_peak) * terms_.mean_size(i);
    }
    result_.is_floor = true;
  }

  bool raised_terms_are_harmless() const {
    for (int64_t i = 0; i < in_.count; ++i) {
      const double added = kLeastWeight * result_.keys[i] * in_.v.largest;
      for (int64_t at = i; terms_.has_raised(i) && at < channels_ * kWidth; at += kWidth) {
        if (result_.sizes[at] > 0 && added > kAnswerError / 4 * result_.sizes[at]) {
          return false;
        }
      }
    }
    return true;
  }

  const SweepInput& in_;
  int64_t keys_;
  int64_t channels_;
  SweepResult result_ = {};
  RowTotals rows_;
  FloorTerms terms_{in_, result_, rows_};
  PerQuery mean_levers_ = in_.wants_slopes ? terms_.mean_levers() : PerQuery();
  // Σ|v| of each channel, over the tiles that every query sees whole.
  std::vector<double> seen_sizes_ = std::vector<double>(channels_);
  // Of one tile of keys.
  float* factors_ = nullptr;
  float* value_sizes_ = nullptr;
  float* value_squares_ = nullptr;
  float* tile_sums_ = nullptr;
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
