#include "reference/fast/softmax_sweep.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "reference/fast/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/fast/softmax_sweep.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
using Vec = hn::Vec<Doubles>;
using Panel = hwy::AlignedFreeUniquePtr<double[]>;
constexpr int64_t kLanes = hn::MaxLanes(Doubles());

// A tile's panel is then 16 KiB, so that two stay in the first-level cache.
constexpr int64_t kKeyTile = 64;

HWY_INLINE Vec all(double value) {
  return hn::Set(Doubles(), value);
}

HWY_INLINE Vec get(const double* place) {
  return hn::LoadU(Doubles(), place);
}

HWY_INLINE void put(Vec value, double* place) {
  hn::StoreU(value, Doubles(), place);
}

using Narrow = hn::Rebind<float, Doubles>;

HWY_INLINE Vec get(const float* place) {
  return hn::PromoteTo(Doubles(), hn::LoadU(Narrow(), place));
}

HWY_INLINE void put(Vec value, float* place) {
  hn::StoreU(hn::DemoteTo(Narrow(), value), Narrow(), place);
}

// Below -700 it gives 0, since subnormal arithmetic is a hundred times slower.
HWY_INLINE Vec exp_or_zero(Vec x) {
  return hn::IfThenElseZero(x > all(-700), hn::Exp(Doubles(), hn::Max(x, all(-700))));
}

HWY_INLINE Vec capped(Vec raw, double softcap) {
  if (softcap == 0) {
    return raw;
  }
  // tanh(40) is 1 in f64.
  const Vec argument = hn::Min(hn::Max(raw / all(softcap), all(-40)), all(40));
  return all(softcap) * hn::CallTanh(Doubles(), argument);
}

// The steepest that the softcap is within `error` of `raw`: 1 − tanh²(x) is below 4·exp(−2|x|).
HWY_INLINE Vec steepest_cap(Vec raw, Vec error, double softcap) {
  if (softcap == 0) {
    return all(1);
  }
  const Vec nearest = hn::Max(hn::Abs(raw) - error, all(0));
  return hn::Min(all(4) * exp_or_zero(nearest * all(-2 / softcap)), all(1));
}

Panel zero_panel(int64_t size) {
  Panel panel = hwy::AllocateAligned<double>(size + 1);
  std::fill_n(panel.get(), size, 0.0);
  return panel;
}

// Grows and is kept, since fresh pages for each panel of queries cost more than the arithmetic.
template <class T, class Owner = void>
T* scratch(int64_t size) {
  thread_local hwy::AlignedFreeUniquePtr<T[]> memory;
  thread_local int64_t capacity = 0;
  if (size > capacity) {
    capacity = 2 * size;
    memory = hwy::AllocateAligned<T>(capacity);
  }
  return memory.get();
}

// Five of the seven products give only sizes and variances, and run in `Bound`. In f32 each tile's
// sums are good to 2^-17, which the oracle's share of a budget covers.
template <class Bound>
class Sweep {
  static constexpr bool kNarrow = std::is_same_v<Bound, float>;
  // In f32, the factors of |v| and v² are at least this and are lifted, so that no product
  // underflows.
  static constexpr double kLeastWeight = kNarrow ? 0x1p-96 : 0;
  static constexpr double kLift = kNarrow ? 0x1p32 : 1;

 public:
  explicit Sweep(const SweepInput& input)
      : in_(input), width_(input.width), keys_(input.end_key - input.first_key) {
    const int64_t tile = kKeyTile * width_;
    const int64_t query_size = in_.k.columns * width_;
    const int64_t sums_size = in_.v.columns * width_;
    scores_ = scratch<double>(2 * keys_ * width_ + 2 * tile + query_size);
    terms_ = scores_ + keys_ * width_;
    raw_ = terms_ + keys_ * width_;
    offsets_ = raw_ + tile;
    q_ = offsets_ + tile;
    weights_ = scratch<Bound, Sweep>(3 * tile + 2 * query_size + sums_size);
    sizes_ = weights_ + tile;
    squares_ = sizes_ + tile;
    q_sizes_ = squares_ + tile;
    q_squares_ = q_sizes_ + query_size;
    tile_sums_ = q_squares_ + query_size;
    if (in_.modify) {
      modified_ = scratch<double, ScoreTile>(3 * keys_ * width_);
      raw_errors_ = modified_ + keys_ * width_;
      raw_variances_ = raw_errors_ + keys_ * width_;
    }
    for (int64_t i = 0; i < query_size; ++i) {
      q_[i] = in_.queries[i];
      // Raising a size keeps it a bound.
      const double size = std::max(std::abs(q_[i]), kNarrow ? 0x1p-30 : 0);
      q_sizes_[i] = static_cast<Bound>(size);
      q_squares_[i] = static_cast<Bound>(size * size);
    }
  }

  SweepResult run() {
    result_.top.fill(in_.sink);
    result_.top_key.fill(-1);
    result_.challenge.fill(-INFINITY);
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      score_tile(first, std::min(kKeyTile, keys_ - first));
    }
    exponentiate();
    for (Panel* panel : {&result_.out, &result_.sizes, &result_.spread, &result_.variance}) {
      *panel = zero_panel(in_.v.columns * width_);
    }
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      weigh_tile(first, std::min(kKeyTile, keys_ - first));
    }
    return std::move(result_);
  }

 private:
  // The raw score is the final one, and needs no second product.
  bool plain() const { return in_.softcap == 0 && !in_.offsets; }

  static const std::vector<Bound>& either(const std::vector<double>& wide,
                                          const std::vector<float>& narrow) {
    return std::get<const std::vector<Bound>&>(std::tie(wide, narrow));
  }

  template <class T>
  void against_keys(const std::vector<T>& which, int64_t first, int64_t count, const T* queries,
                    T* tile) const {
    multiply_panel(in_.k.rows(which, in_.first_key + first, count), queries, width_, tile,
                   Into::overwrite);
  }

  template <class T>
  void add_values(const std::vector<T>& which, int64_t first, int64_t count, const T* weights,
                  Panel& sums) const {
    const auto values = in_.v.rows(which, in_.first_key + first, count).transposed();
    if constexpr (std::is_same_v<T, double>) {
      multiply_panel(values, weights, width_, sums.get(), Into::add);
    } else {
      multiply_panel(values, weights, width_, tile_sums_, Into::overwrite);
      for (int64_t i = 0; i < in_.v.columns * width_; i += kLanes) {
        put(hn::MulAdd(get(tile_sums_ + i), all(1 / kLift), get(&sums[i])), &sums[i]);
      }
    }
  }

  // A key that is not visible stays at 0.
  template <class Mask>
  static void put_weight(Mask visible, Vec weight, Bound* place) {
    put(kNarrow ? hn::IfThenElseZero(visible, hn::Max(weight, all(kLeastWeight)) * all(kLift))
                : weight,
        place);
  }

  void size_tile(int64_t first, int64_t count) {
    against_keys(either(in_.k.sizes, in_.k.narrow_sizes), first, count, q_sizes_, sizes_);
    against_keys(either(in_.k.squares, in_.k.narrow_squares), first, count, q_squares_, squares_);
  }

  HWY_INLINE Vec error_of(const ScoreErrors& c, Vec r, int64_t at, int64_t key) const {
    return all(c.per_size) * get(sizes_ + at) + all(c.per_key_size * in_.key_sizes[key]) +
           all(3 * c.stored) * hn::Abs(r);
  }

  HWY_INLINE Vec variance_of(const ScoreErrors& c, Vec r, int64_t at) const {
    const Vec q2 = get(squares_ + at);
    return all(c.per_square) * q2 + all(c.per_peak) * hn::Max(q2, r * r) +
           all(2 * c.stored_variance) * r * r;
  }

  void modify_tile(int64_t first, int64_t count) {
    const int64_t start = first * width_;
    const ScoreTile tile{scores_ + start, raw_errors_ + start, raw_variances_ + start, offsets_};
    size_tile(first, count);
    for (int64_t at = 0; at < count * width_; at += kLanes) {
      const Vec r = get(tile.scores + at);
      put(error_of(in_.errors, r, at, in_.first_key + first + at / width_), tile.errors + at);
      put(variance_of(in_.errors, r, at), tile.variances + at);
    }
    in_.modify(in_.first_key + first, count, tile);
    std::copy_n(tile.scores, count * width_, modified_ + start);
  }

  void score_tile(int64_t first, int64_t count) {
    double* scores = scores_ + first * width_;
    against_keys(in_.k.values, first, count, q_, scores);
    if (in_.offsets) {
      in_.offsets(in_.first_key + first, count, offsets_);
    }
    if (in_.modify) {
      modify_tile(first, count);
    }
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      const Vec first_visible = get(&in_.first_visible[lane]);
      const Vec end_visible = get(&in_.end_visible[lane]);
      Vec top = get(&result_.top[lane]);
      Vec top_key = get(&result_.top_key[lane]);
      for (int64_t j = 0; j < count; ++j) {
        const int64_t at = j * width_ + lane;
        const Vec key = all(static_cast<double>(in_.first_key + first + j));
        Vec s = capped(get(scores + at), in_.softcap);
        s = in_.offsets ? s + get(offsets_ + at) : s;
        s = hn::IfThenElse(hn::AndNot(key < first_visible, key < end_visible), s, all(-INFINITY));
        top_key = hn::IfThenElse(s > top, key, top_key);
        top = hn::Max(s, top);
        put(s, scores + at);
      }
      put(top, &result_.top[lane]);
      put(top_key, &result_.top_key[lane]);
    }
  }

  void exponentiate() {
    PerQuery squares = {};
    for (int64_t j = 0; j < keys_; ++j) {
      for (int64_t lane = 0; lane < width_; lane += kLanes) {
        const Vec s = get(scores_ + j * width_ + lane);
        const auto visible = s > all(-INFINITY);
        const Vec term = exp_or_zero(hn::IfThenElse(visible, s - get(&result_.top[lane]), s));
        put(term, terms_ + j * width_ + lane);
        put(get(&result_.total[lane]) + term, &result_.total[lane]);
        put(hn::MulAdd(term, term, get(&squares[lane])), &squares[lane]);
        put(get(&result_.keys[lane]) + hn::IfThenElseZero(visible, all(1)), &result_.keys[lane]);
      }
    }
    for (int64_t lane = 0; lane < width_; ++lane) {
      const double sink = in_.sink > -INFINITY ? std::exp(in_.sink - result_.top[lane]) : 0;
      result_.total[lane] += sink;
      inverse_total_[lane] = result_.total[lane] > 0 ? 1 / result_.total[lane] : 0;
      concentration_[lane] = (squares[lane] + sink * sink) * std::pow(inverse_total_[lane], 2);
      weight_variance_[lane] = in_.weight_variance(result_.keys[lane]);
    }
  }

  void weigh_tile(int64_t first, int64_t count) {
    if (in_.modify) {
      std::copy_n(modified_ + first * width_, count * width_, raw_);
    } else {
      if (!plain()) {
        against_keys(in_.k.values, first, count, q_, raw_);
      }
      size_tile(first, count);
    }
    for (int64_t lane = 0; lane < width_; lane += kLanes) {
      weigh_lanes(first, count, lane);
    }
    if (in_.factors) {
      apply_factors(first, count);
    }
    const std::vector<Bound>& sizes = either(in_.v.sizes, in_.v.narrow_sizes);
    add_values(in_.v.values, first, count, raw_, result_.out);
    add_values(sizes, first, count, weights_, result_.sizes);
    add_values(sizes, first, count, sizes_, result_.spread);
    add_values(either(in_.v.squares, in_.v.narrow_squares), first, count, squares_,
               result_.variance);
  }

  // The sums over a row's weights alone are complete by now, and know nothing of dropout.
  void apply_factors(int64_t first, int64_t count) {
    in_.factors(in_.first_key + first, count, offsets_);
    for (int64_t at = 0; at < count * width_; at += kLanes) {
      const Vec factor = get(offsets_ + at);
      put(get(raw_ + at) * factor, raw_ + at);
      put(get(weights_ + at) * factor, weights_ + at);
      put(get(sizes_ + at) * factor, sizes_ + at);
      put(get(squares_ + at) * factor * factor, squares_ + at);
    }
  }

  // Replaces the tiles raw_, sizes_ and squares_ by each key's weight, its error and its variance.
  void weigh_lanes(int64_t first, int64_t count, int64_t lane) {
    const ScoreErrors c = in_.errors;
    const bool is_modified = modified_ != nullptr;
    const Vec top = hn::IfThenElseZero(get(&result_.keys[lane]) > all(0), get(&result_.top[lane]));
    const Vec row_size = hn::Abs(top) + all(in_.base);
    const Vec row_square = top * top + all(in_.base * in_.base);
    const Vec inverse_total = get(&inverse_total_[lane]);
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
      const auto visible = get(scores_ + first * width_ + at) > all(-INFINITY);
      const Vec s = hn::IfThenElseZero(visible, get(scores_ + first * width_ + at));
      const Vec r = plain() ? s : hn::IfThenElseZero(visible, get(raw_ + at));
      const Vec t = capped(r, in_.softcap);
      const Vec p = get(terms_ + first * width_ + at) * inverse_total;
      const Vec gap = top - s;
      const Vec raw_error =
          is_modified ? get(raw_errors_ + first * width_ + at) : error_of(c, r, at, key);
      const Vec slope = steepest_cap(r, raw_error, in_.softcap);
      const Vec delta = slope * raw_error + all(c.plain) * (hn::Abs(r) + hn::Abs(s) + row_size) +
                        all(c.tanh) * hn::Abs(t) + all(c.exp) +
                        all(c.stored) * (hn::Abs(s) + hn::Abs(s - t) + hn::Abs(gap));
      // expm1(δ) ≤ δ + δ² up to 1. Beyond it, p·exp(δ) is formed in log space, since p may be 0.
      Vec e = p * hn::MulAdd(delta, delta, delta);
      const auto large = hn::And(visible, delta > all(1));
      if (HWY_UNLIKELY(!hn::AllFalse(Doubles(), large))) {
        e = hn::IfThenElse(large, exp_or_zero(hn::Min(delta - gap, all(700))) * inverse_total, e);
      }
      e = hn::IfThenElseZero(visible, hn::Min(e, all(1)));

      const Vec raw_variance =
          is_modified ? get(raw_variances_ + first * width_ + at) : variance_of(c, r, at);
      const Vec variance = hn::IfThenElseZero(
          p > all(1e-100),  // keeps p² and all that follows clear of subnormals and overflow
          slope * slope * raw_variance + all(c.exp_variance) +
              all(c.plain_variance) * (r * r + s * s + row_square) + all(c.tanh_variance) * t * t +
              all(c.stored_variance) * (s * s + gap * gap));
      // Normalizing cancels a score's error as far as its key dominates.
      const Vec surviving = all(1) - all(2) * p + get(&concentration_[lane]);
      const Vec relative = hn::Max(surviving, all(0)) * variance + get(&weight_variance_[lane]);
      const Vec lost = hn::IfThenElseZero(p < least_kept, p);
      const Vec underflow = hn::Min(p, all(in_.tiny / 4)) + lost;

      const auto is_top = get(&result_.top_key[lane]) == all(static_cast<double>(key));
      top_error = hn::IfThenElse(is_top, e, top_error);
      top_delta = hn::IfThenElse(is_top, delta, top_delta);
      challenge =
          hn::IfThenElse(hn::AndNot(is_top, visible), hn::Max(challenge, delta - gap), challenge);
      e = hn::IfThenZeroElse(is_top, e);
      errors = errors + e;
      flushed = flushed + lost;
      mean_delta = mean_delta + hn::IfThenElseZero(p > all(0), p * delta);
      mean_sigma = hn::MulAdd(p, hn::Sqrt(variance), mean_sigma);
      largest = hn::Max(largest, hn::Abs(r));
      put(p, raw_ + at);
      put_weight(visible, p, weights_ + at);
      put_weight(visible, e + lost + hn::IfThenElseZero(visible, all(in_.tiny)), sizes_ + at);
      put_weight(visible, hn::MulAdd(p * p, relative, underflow * underflow), squares_ + at);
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
  double* scores_;  // panels over all keys
  double* terms_;
  double* modified_ = nullptr;  // the raw scores, if they are
  double* raw_errors_ = nullptr;
  double* raw_variances_ = nullptr;
  double* raw_;  // panels over one tile of keys
  Bound* weights_;
  Bound* sizes_;
  Bound* squares_;
  double* offsets_;
  double* q_;  // panels over the channels
  Bound* q_sizes_;
  Bound* q_squares_;
  Bound* tile_sums_;
  PerQuery inverse_total_ = {};
  PerQuery concentration_ = {};  // Σ p²
  PerQuery weight_variance_ = {};
  SweepResult result_ = {};
};

SweepResult run_sweep(const SweepInput& input) {
  const double* queries = input.queries;
  const bool narrow = input.width == kPanelWidth && !input.offsets &&
                      !input.k.narrow_sizes.empty() && !input.v.narrow_sizes.empty() &&
                      std::all_of(queries, queries + input.k.columns * kPanelWidth,
                                  [](double q) { return is_moderate(std::max(std::abs(q), 1.0)); });
  return narrow ? Sweep<float>(input).run() : Sweep<double>(input).run();
}

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::reference::fast {

HWY_EXPORT(run_sweep);

SweepResult sweep_softmax(const SweepInput& input) {
  return HWY_DYNAMIC_DISPATCH(run_sweep)(input);
}

}  // namespace attncheck::reference::fast
#endif
