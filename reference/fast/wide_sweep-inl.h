// The sweep that takes any panel, all in f64. Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_WIDE_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_WIDE_SWEEP_INL_H
#undef ATTNCHECK_FAST_WIDE_SWEEP_INL_H
#else
#define ATTNCHECK_FAST_WIDE_SWEEP_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>

#include "reference/fast/few_queries-inl.h"
#include "reference/fast/score_model-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

class WideSweep {
  using Model = ScoreModel<Doubles>;

 public:
  explicit WideSweep(const SweepInput& input)
      : in_(input), width_(input.width), keys_(input.end_key - input.first_key) {
    const int64_t tile = kKeyTile * width_;
    const int64_t query_size = in_.k.columns * width_;
    const int64_t rows_size = is_few() ? 0 : kKeyTile * std::max(in_.k.columns, in_.v.columns);
    const int64_t modified_size = in_.modify ? keys_ * width_ : 0;
    Scratch<double, WideSweep>::divide({{scores_, keys_ * width_},
                                        {terms_, keys_ * width_},
                                        {unshifted_, in_.is_plain() ? 0 : keys_ * width_},
                                        {raw_errors_, modified_size},
                                        {raw_variances_, modified_size},
                                        {weights_, tile},
                                        {sizes_, tile},
                                        {squares_, tile},
                                        {offsets_, tile},
                                        {q_rows_, query_size},
                                        {q_sizes_, query_size},
                                        {q_squares_, query_size},
                                        {row_sizes_, rows_size},
                                        {row_squares_, rows_size}});
    unshifted_ = in_.is_plain() ? scores_ : unshifted_;
    if (!is_few()) {
      split_sizes(in_.queries, query_size, q_sizes_, q_squares_);
      return;
    }
    // The products fill only their own columns.
    std::fill_n(unshifted_, keys_ * width_, 0.0);
    std::fill_n(sizes_, tile, 0.0);
    std::fill_n(squares_, tile, 0.0);
    for (int64_t i = 0; i < in_.count; ++i) {
      for (int64_t c = 0; c < in_.k.columns; ++c) {
        q_rows_[i * in_.k.columns + c] = in_.queries[c * width_ + i];
      }
    }
  }

  SweepResult run() {
    result_.top.fill(in_.sink);
    result_.top_key.fill(-1);
    result_.challenge.fill(-INFINITY);
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      score_tile(first, std::min(kKeyTile, keys_ - first));
    }
    for (int64_t lane = 0; lane < in_.count; lane += kLanes) {
      exponentiate(lane);
    }
    for (Panel* panel : {&result_.out, &result_.sizes, &result_.spread, &result_.variance}) {
      *panel = zero_panel(in_.v.columns * width_);
    }
    std::fill_n(weights_, kKeyTile * width_, 0.0);
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      weigh_tile(first, std::min(kKeyTile, keys_ - first));
    }
    return std::move(result_);
  }

 private:
  bool is_few() const { return in_.count <= kFewQueries; }

  // The steepest that the softcap is within `error` of `raw`: 1 − tanh²(x) is below 4·exp(−2|x|).
  HWY_INLINE Vec steepest_cap(Vec raw, Vec error) const {
    if (in_.softcap == 0) {
      return all(1);
    }
    const Vec nearest = hn::Max(hn::Abs(raw) - error, all(0));
    return hn::Min(all(4) * exp_or_zero(nearest * all(-2 / in_.softcap)), all(1));
  }

  HWY_INLINE Vec error_of_key(int64_t key) const {
    return all(in_.errors.per_key_size * in_.key_sizes[key]);
  }

  void size_tile(int64_t first, int64_t count) {
    const Strided keys = in_.tile_of(in_.k, first, count);
    if (is_few()) {
      for (int64_t i = 0; i < in_.count; ++i) {
        size_keys(keys, q_rows_ + i * keys.columns, sizes_ + i, squares_ + i, width_);
      }
      return;
    }
    split_sizes(keys.data, count * keys.columns, row_sizes_, row_squares_);
    multiply_panel(keys.like(row_sizes_), q_sizes_, width_, sizes_, Into::overwrite);
    multiply_panel(keys.like(row_squares_), q_squares_, width_, squares_, Into::overwrite);
  }

  void modify_tile(int64_t first, int64_t count) {
    const Model model(in_.errors);
    const int64_t start = first * width_;
    const ScoreTile tile{unshifted_ + start, raw_errors_ + start, raw_variances_ + start, offsets_};
    size_tile(first, count);
    for (int64_t at = 0; at < count * width_; at += kLanes) {
      const Vec r = get(tile.scores + at);
      const Vec of_key = error_of_key(in_.first_key + first + at / width_);
      put(model.raw_error(r, get(sizes_ + at), of_key), tile.errors + at);
      put(model.raw_variance(r, get(squares_ + at)), tile.variances + at);
    }
    in_.modify(in_.first_key + first, count, tile);
  }

  void score_tile(int64_t first, int64_t count) {
    const Strided keys = in_.tile_of(in_.k, first, count);
    double* raw = unshifted_ + first * width_;
    for (int64_t i = 0; is_few() && i < in_.count; ++i) {
      dot_keys(keys, q_rows_ + i * keys.columns, raw + i, width_);
    }
    if (!is_few()) {
      multiply_panel(keys, in_.queries, width_, raw, Into::overwrite);
    }
    if (in_.offsets) {
      in_.offsets(in_.first_key + first, count, offsets_);
    }
    if (in_.modify) {
      modify_tile(first, count);
    }
    const bool has_offsets = static_cast<bool>(in_.offsets);
    for (int64_t lane = 0; lane < in_.count; lane += kLanes) {
      const Vec first_visible = get(&in_.first_visible[lane]);
      const Vec end_visible = get(&in_.end_visible[lane]);
      Vec top = get(&result_.top[lane]);
      Vec top_key = get(&result_.top_key[lane]);
      for (int64_t j = 0; j < count; ++j) {
        const int64_t at = j * width_ + lane;
        const Vec key = all(static_cast<double>(in_.first_key + first + j));
        Vec s = capped(get(raw + at), in_.softcap);
        s = has_offsets ? s + get(offsets_ + at) : s;
        s = hn::IfThenElse(hn::AndNot(key < first_visible, key < end_visible), s, all(-INFINITY));
        top_key = hn::IfThenElse(s > top, key, top_key);
        top = hn::Max(s, top);
        put(s, scores_ + first * width_ + at);
      }
      put(top, &result_.top[lane]);
      put(top_key, &result_.top_key[lane]);
    }
  }

  void exponentiate(int64_t lane) {
    const Vec top = get(&result_.top[lane]);
    Vec total = all(0);
    Vec squares = all(0);
    Vec keys = all(0);
    for (int64_t at = lane; at < keys_ * width_; at += width_) {
      const Vec s = get(scores_ + at);
      const auto visible = s > all(-INFINITY);
      const Vec term = exp_or_zero(hn::IfThenElse(visible, s - top, s));
      put(term, terms_ + at);
      total = total + term;
      squares = hn::MulAdd(term, term, squares);
      keys = keys + hn::IfThenElseZero(visible, all(1));
    }
    put(total, &result_.total[lane]);
    put(squares, &rows_.concentration[lane]);
    put(keys, &result_.keys[lane]);
    for (int64_t i = lane; i < lane + kLanes; ++i) {
      rows_.finish(in_, result_, i);
    }
  }

  void weigh_tile(int64_t first, int64_t count) {
    if (!in_.modify) {
      size_tile(first, count);
    }
    for (int64_t lane = 0; lane < in_.count; lane += kLanes) {
      weigh_lanes(first, count, lane);
    }
    if (in_.factors) {
      apply_factors(first, count);
    }
    const Strided values = in_.tile_of(in_.v, first, count);
    if (is_few()) {
      for (int64_t i = 0; i < in_.count; ++i) {
        const std::array sums = {&result_.out[i], &result_.sizes[i], &result_.spread[i],
                                 &result_.variance[i]};
        add_value_rows(values, {weights_ + i, sizes_ + i, squares_ + i, sums, width_});
      }
      return;
    }
    split_sizes(values.data, count * values.columns, row_sizes_, row_squares_);
    const auto add = [&](const double* which, const double* weights, const Panel& sums) {
      multiply_panel(values.like(which).transposed(), weights, width_, sums.get(), Into::add);
    };
    add(values.data, weights_, result_.out);
    add(row_sizes_, weights_, result_.sizes);
    add(row_sizes_, sizes_, result_.spread);
    add(row_squares_, squares_, result_.variance);
  }

  // The sums over a row's weights alone are complete by now, and know nothing of dropout.
  void apply_factors(int64_t first, int64_t count) {
    in_.factors(in_.first_key + first, count, offsets_);
    for (int64_t at = 0; at < count * width_; at += kLanes) {
      const Vec factor = get(offsets_ + at);
      put(get(weights_ + at) * factor, weights_ + at);
      put(get(sizes_ + at) * factor, sizes_ + at);
      put(get(squares_ + at) * factor * factor, squares_ + at);
    }
  }

  // Fills the tiles weights_, sizes_ and squares_ with each key's weight, its error and its
  // variance.
  void weigh_lanes(int64_t first, int64_t count, int64_t lane) {
    const Model model(in_.errors);
    const bool is_modified = static_cast<bool>(in_.modify);
    const Vec top = hn::IfThenElseZero(get(&result_.keys[lane]) > all(0), get(&result_.top[lane]));
    const Vec row_error = model.row_error(top, all(in_.base));
    const Vec row_variance = model.row_variance(top, all(in_.base));
    const Vec inverse_total = get(&rows_.inverse_total[lane]);
    const Vec least_kept = hn::Max(all(in_.least_term) * inverse_total, all(in_.least_weight));
    Vec flushed = get(&result_.flushed[lane]);
    Vec top_error = get(&result_.top_error[lane]);
    Vec top_delta = get(&result_.top_delta[lane]);
    Vec challenge = get(&result_.challenge[lane]);
    Vec errors = get(&result_.errors[lane]);
    Vec mean_delta = get(&result_.mean_delta[lane]);
    Vec mean_sigma = get(&result_.mean_sigma[lane]);
    Vec largest = get(&result_.largest_score[lane]);
    for (int64_t j = 0; j < count; ++j) {
      const int64_t key = in_.first_key + first + j;
      const int64_t at = j * width_ + lane;
      const int64_t place = first * width_ + at;
      const auto visible = get(scores_ + place) > all(-INFINITY);
      const Vec s = hn::IfThenElseZero(visible, get(scores_ + place));
      const Vec r = hn::IfThenElseZero(visible, get(unshifted_ + place));
      const Vec p = get(terms_ + place) * inverse_total;
      const Vec raw_error = is_modified ? get(raw_errors_ + place)
                                        : model.raw_error(r, get(sizes_ + at), error_of_key(key));
      const Model::Score score{r, capped(r, in_.softcap), s, top - s, steepest_cap(r, raw_error)};
      const Vec delta = model.error(score, raw_error, row_error);
      // expm1(δ) ≤ δ + δ² up to 1. Beyond it, p·exp(δ) is formed in log space, since p may be 0.
      Vec e = p * hn::MulAdd(delta, delta, delta);
      const auto large = hn::And(visible, delta > all(1));
      if (HWY_UNLIKELY(!hn::AllFalse(Doubles(), large))) {
        const Vec raised = exp_or_zero(hn::Min(delta - score.gap, all(700))) * inverse_total;
        e = hn::IfThenElse(large, raised, e);
      }
      e = hn::IfThenElseZero(visible, hn::Min(e, all(1)));

      const Vec raw_variance =
          is_modified ? get(raw_variances_ + place) : model.raw_variance(r, get(squares_ + at));
      // The limit keeps p² and all that follows clear of subnormals and overflow.
      const Vec variance =
          hn::IfThenElseZero(p > all(1e-100), model.variance(score, raw_variance, row_variance));
      // Normalizing cancels a score's error as far as its key dominates.
      const Vec surviving = all(1) - all(2) * p + get(&rows_.concentration[lane]);
      const Vec relative =
          hn::Max(surviving, all(0)) * variance + get(&rows_.weight_variance[lane]);
      const Vec lost = hn::IfThenElseZero(p < least_kept, p);
      const Vec underflow = hn::Min(p, all(in_.tiny / 4)) + lost;

      const auto is_top = get(&result_.top_key[lane]) == all(static_cast<double>(key));
      top_error = hn::IfThenElse(is_top, e, top_error);
      top_delta = hn::IfThenElse(is_top, delta, top_delta);
      challenge = hn::IfThenElse(hn::AndNot(is_top, visible), hn::Max(challenge, delta - score.gap),
                                 challenge);
      e = hn::IfThenZeroElse(is_top, e);
      errors = errors + e;
      flushed = flushed + lost;
      mean_delta = mean_delta + hn::IfThenElseZero(p > all(0), p * delta);
      mean_sigma = hn::MulAdd(p, hn::Sqrt(variance), mean_sigma);
      largest = hn::Max(largest, hn::Abs(r));
      put(p, weights_ + at);
      put(e + lost + hn::IfThenElseZero(visible, all(in_.tiny)), sizes_ + at);
      put(hn::MulAdd(p * p, relative, underflow * underflow), squares_ + at);
    }
    put(top_error, &result_.top_error[lane]);
    put(top_delta, &result_.top_delta[lane]);
    put(challenge, &result_.challenge[lane]);
    put(errors, &result_.errors[lane]);
    put(flushed, &result_.flushed[lane]);
    put(mean_delta, &result_.mean_delta[lane]);
    put(mean_sigma, &result_.mean_sigma[lane]);
    put(is_modified ? all(0) : largest, &result_.largest_score[lane]);
  }

  const SweepInput& in_;
  int64_t width_;
  int64_t keys_;
  // Panels over all keys.
  double* scores_ = nullptr;
  double* terms_ = nullptr;
  double* unshifted_ = nullptr;  // before the cap and the offsets
  double* raw_errors_ = nullptr;
  double* raw_variances_ = nullptr;
  // Panels over one tile of keys.
  double* weights_ = nullptr;
  double* sizes_ = nullptr;
  double* squares_ = nullptr;
  double* offsets_ = nullptr;
  // Of the queries, and of one tile of keys or values.
  double* q_rows_ = nullptr;
  double* q_sizes_ = nullptr;
  double* q_squares_ = nullptr;
  double* row_sizes_ = nullptr;
  double* row_squares_ = nullptr;
  RowTotals rows_;
  SweepResult result_ = {};
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
