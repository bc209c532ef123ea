// The floor sweep's first pass, in f32: a full panel's scores, their maxima, and each term
// exp(s − m). Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_FLOOR_TERMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_FLOOR_TERMS_INL_H
#undef ATTNCHECK_FAST_FLOOR_TERMS_INL_H
#else
#define ATTNCHECK_FAST_FLOOR_TERMS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/fast/singles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

class FloorTerms {
  static constexpr int64_t kWidth = kPanelWidth;
  // A visible key's score is raised to this. A hidden key's is far below.
  static constexpr double kLowest = -0x1p100;

 public:
  // Fills in `keys`, `top`, `top_key`, `total` and `largest_score` of the result, and `rows`.
  FloorTerms(const SweepInput& input, SweepResult& result, RowTotals& rows)
      : in_(input), result_(result), rows_(rows), keys_(input.end_key - input.first_key) {
    const int64_t query_size = in_.k.columns * kWidth;
    Scratch<double, FloorTerms>::divide({{offsets_, kKeyTile * kWidth}});
    Scratch<float, FloorTerms>::divide({{queries_, query_size},
                                        {terms_, keys_ * kWidth},
                                        {levers_, in_.wants_slopes ? keys_ * kWidth : 0}});
    std::copy_n(in_.queries, query_size, queries_);
    top_.fill(static_cast<float>(std::max(in_.sink, kLowest)));
    top_tile_.fill(-1);
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      score_tile(first, std::min(kKeyTile, keys_ - first));
    }
    find_tops();
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      exponentiate(terms_ + first * kWidth, std::min(kKeyTile, keys_ - first));
    }
    for (int64_t i = 0; i < kWidth; ++i) {
      rows_.finish(in_, result_, i);
    }
  }

  // Panels from that key on. A lever is a score's slope by the logarithm of the scale.
  const float* terms(int64_t first) const { return terms_ + first * kWidth; }
  const float* levers(int64_t first) const { return levers_ + first * kWidth; }

  bool sees_all(int64_t first, int64_t count) const {
    const auto first_key = static_cast<double>(in_.first_key + first);
    return !in_.offsets && latest_first_ <= first_key &&
           earliest_end_ >= first_key + static_cast<double>(count);
  }

  // Whether a visible key's term is kLeastWeight, and should be less.
  bool has_raised(int64_t i) const { return widest_gap_[i] >= -kLeastExponent; }

  double sink_term(int64_t i) const {
    return in_.sink > -INFINITY ? std::exp(in_.sink - result_.top[i]) : 0;
  }

  // Σ p·|r|, or 0 if the scores are not plain.
  double mean_size(int64_t i) const {
    return in_.is_plain() ? sizes_[i] * rows_.inverse_total[i] : 0;
  }

  // Σ p·lever
  PerQuery mean_levers() const {
    PerQuery sums = {};
    for (int64_t at = 0; at < keys_ * kWidth; at += kWidth) {
      for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
        const Vec term = get(terms_ + at + lane);
        put(hn::MulAdd(term, get(levers_ + at + lane), get(&sums[lane])), &sums[lane]);
      }
    }
    std::ranges::transform(sums, rows_.inverse_total, sums.begin(), std::multiplies());
    return sums;
  }

 private:
  void score_tile(int64_t first, int64_t count) {
    float* scores = terms_ + first * kWidth;
    multiply_panel(in_.k.rows(in_.singles->k, in_.first_key + first, count), queries_, kWidth,
                   scores, Into::overwrite);
    if (in_.wants_slopes) {
      std::copy_n(scores, count * kWidth, levers_ + first * kWidth);
    }
    if (in_.is_plain() && sees_all(first, count)) {
      for (double& keys : result_.keys) {
        keys += static_cast<double>(count);
      }
    } else {
      change_scores(first, count);
    }
    for (int64_t lane = 0; lane < kWidth; lane += kFloatLanes) {
      const Narrow before = load(&top_[lane]);
      Narrow top = before;
      for (int64_t at = lane; at < count * kWidth; at += kWidth) {
        top = hn::Max(top, load(scores + at));
      }
      const int64_t tile = first / kKeyTile;
      const Narrow number = narrow(static_cast<double>(tile));
      store(hn::IfThenElse(top > before, number, load(&top_tile_[lane])), &top_tile_[lane]);
      store(top, &top_[lane]);
    }
  }

  // Caps, shifts and hides a tile's scores, and counts those that stay.
  void change_scores(int64_t first, int64_t count) {
    const bool has_offsets = static_cast<bool>(in_.offsets);
    if (has_offsets) {
      in_.offsets(in_.first_key + first, count, offsets_);
    }
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      Vec keys = get(&result_.keys[lane]);
      for (int64_t j = 0; j < count; ++j) {
        const int64_t place = (first + j) * kWidth + lane;
        const Vec raw = get(terms_ + place);
        Vec s = capped(raw, in_.softcap);
        if (in_.softcap > 0 && in_.wants_slopes) {
          const Vec tanh = s / all(in_.softcap);
          put(hn::NegMulAdd(tanh * tanh, raw, raw), levers_ + place);
        }
        s = has_offsets ? s + get(offsets_ + j * kWidth + lane) : s;
        const auto visible = hn::And(is_in_band(in_, first + j, lane), s > all(-INFINITY));
        keys = keys + hn::IfThenElseZero(visible, all(1));
        put(hn::IfThenElse(visible, hn::Max(s, all(kLowest)), all(-INFINITY)), terms_ + place);
      }
      put(keys, &result_.keys[lane]);
    }
  }

  void find_tops() {
    for (int64_t i = 0; i < kWidth; ++i) {
      int64_t j = static_cast<int64_t>(top_tile_[i]) * kKeyTile;
      while (j >= 0 && terms_[j * kWidth + i] != top_[i]) {
        ++j;
      }
      result_.top_key[i] = j < 0 ? -1 : static_cast<double>(in_.first_key + j);
      result_.top[i] = j < 0 ? in_.sink : top_[i];
      result_.largest_score[i] = j < 0 ? 0 : std::abs(top_[i]);
    }
  }

  // Turns a tile's scores into terms, and sums them in f64.
  void exponentiate(float* scores, int64_t count) {
    // A panel has at least so many, whose steps then overlap.
    constexpr int64_t kVectors = std::min<int64_t>(kWidth / kFloatLanes, 4);
    for (int64_t first = 0; first < kWidth; first += kVectors * kFloatLanes) {
      PerQuery32 sizes = {};
      for (int64_t row = 0; row < count * kWidth; row += kWidth) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < kVectors; ++i) {
          const int64_t lane = first + i * kFloatLanes;
          const auto visible = load(scores + row + lane) > narrow(2 * kLowest);
          const Narrow top = load(&top_[lane]);
          const Narrow s = hn::IfThenElse(visible, load(scores + row + lane), top);
          const Narrow term = hn::IfThenElseZero(visible, raised_exp(s - top));
          store(term, scores + row + lane);
          store(hn::Max(load(&widest_gap_[lane]), top - s), &widest_gap_[lane]);
          store(hn::MulAdd(term, hn::Abs(s), load(&sizes[lane])), &sizes[lane]);
        }
      }
      std::ranges::transform(sizes_, sizes, sizes_.begin(), std::plus());
    }
    for (int64_t lane = 0; lane < kWidth; lane += 2 * kLanes) {
      Vec low = get(&result_.total[lane]);
      Vec high = get(&result_.total[lane + kLanes]);
      for (int64_t at = lane; at < count * kWidth; at += kWidth) {
        low = low + get(scores + at);
        high = high + get(scores + at + kLanes);
      }
      put(low, &result_.total[lane]);
      put(high, &result_.total[lane + kLanes]);
    }
  }

  const SweepInput& in_;
  SweepResult& result_;
  RowTotals& rows_;
  int64_t keys_;
  double latest_first_ = std::ranges::max(in_.first_visible);
  double earliest_end_ = std::ranges::min(in_.end_visible);
  float* queries_ = nullptr;
  float* terms_ = nullptr;  // at first, the scores
  float* levers_ = nullptr;
  double* offsets_ = nullptr;  // of one tile
  PerQuery32 top_ = {};
  PerQuery32 top_tile_ = {};  // the number of the tile that has the top score
  PerQuery32 widest_gap_ = {};
  PerQuery sizes_ = {};  // Σ term·|s|
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
