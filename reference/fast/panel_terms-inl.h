// The narrow sweep's first pass, in f64: a full panel's scores, their maxima, and each term
// exp(s − m). Compiled once for each instruction set.
#if defined(ATTNCHECK_FAST_PANEL_TERMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTNCHECK_FAST_PANEL_TERMS_INL_H
#undef ATTNCHECK_FAST_PANEL_TERMS_INL_H
#else
#define ATTNCHECK_FAST_PANEL_TERMS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>

#include "reference/fast/singles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

class PanelTerms {
  static constexpr int64_t kWidth = kPanelWidth;

 public:
  // Fills in `keys`, `top`, `top_key` and `total` of the result, and all of `rows`.
  PanelTerms(const SweepInput& input, SweepResult& result, RowTotals& rows)
      : in_(input), result_(result), rows_(rows), keys_(input.end_key - input.first_key) {
    const int64_t changed_size = in_.is_plain() ? 0 : keys_ * kWidth;
    Scratch<double, PanelTerms>::divide({{terms_, keys_ * kWidth}, {offsets_, kKeyTile * kWidth}});
    Scratch<float, PanelTerms>::divide(
        {{gaps_, keys_ * kWidth}, {raw_, changed_size}, {capped_, changed_size}});
    result_.top.fill(in_.sink);
    top_tile_.fill(-1);
    for (int64_t first = 0; first < keys_; first += kKeyTile) {
      score_tile(first, std::min(kKeyTile, keys_ - first));
    }
    find_top_keys();
    exponentiate();
    for (int64_t i = 0; i < kWidth; ++i) {
      rows_.finish(in_, result_, i);
    }
  }

  // Panels from that key on. The last two are there unless the scores are plain.
  const double* terms(int64_t first) const { return terms_ + first * kWidth; }
  const float* gaps(int64_t first) const { return gaps_ + first * kWidth; }
  const float* raw_scores(int64_t first) const { return raw_ + first * kWidth; }
  const float* capped_scores(int64_t first) const { return capped_ + first * kWidth; }

  // Among the keys that a query sees.
  double widest_gap(int64_t i) const { return widest_gap_[i]; }

 private:
  void score_tile(int64_t first, int64_t count) {
    double* scores = terms_ + first * kWidth;
    multiply_panel(in_.tile_of(in_.k, first, count), in_.queries, kWidth, scores, Into::overwrite);
    const auto first_key = static_cast<double>(in_.first_key + first);
    const bool sees_all =
        in_.is_plain() && std::ranges::max(in_.first_visible) <= first_key &&
        std::ranges::min(in_.end_visible) >= first_key + static_cast<double>(count);
    if (!sees_all) {
      change_scores(first, count);
    }
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      const Vec before = get(&result_.top[lane]);
      Vec top = before;
      for (int64_t j = 0; j < count; ++j) {
        top = hn::Max(top, get(scores + j * kWidth + lane));
      }
      const Vec tile = all(static_cast<double>(first));
      put(hn::IfThenElse(top > before, tile, get(&top_tile_[lane])), &top_tile_[lane]);
      put(top, &result_.top[lane]);
      const Vec seen = all(sees_all ? static_cast<double>(count) : 0);
      put(get(&result_.keys[lane]) + seen, &result_.keys[lane]);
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
        Vec s = get(terms_ + place);
        if (!in_.is_plain()) {
          put(s, raw_ + place);
          s = capped(s, in_.softcap);
          put(s, capped_ + place);
          s = has_offsets ? s + get(offsets_ + j * kWidth + lane) : s;
        }
        s = hn::IfThenElse(is_in_band(in_, first + j, lane), s, all(-INFINITY));
        keys = keys + hn::IfThenElseZero(s > all(-INFINITY), all(1));
        put(s, terms_ + place);
      }
      put(keys, &result_.keys[lane]);
    }
  }

  void find_top_keys() {
    for (int64_t i = 0; i < kWidth; ++i) {
      auto j = static_cast<int64_t>(top_tile_[i]);
      while (j >= 0 && terms_[j * kWidth + i] != result_.top[i]) {
        ++j;
      }
      result_.top_key[i] = j < 0 ? -1 : static_cast<double>(in_.first_key + j);
    }
  }

  // Turns the scores into terms, and notes their gaps. That of a hidden key is past all others.
  void exponentiate() {
    // As many as the registers hold, and a panel has.
    constexpr int64_t kVectors = 4;
    double* terms = terms_;
    float* gaps = gaps_;
    PerQuery top;
    PerQuery total = {};
    PerQuery squares = {};
    PerQuery widest = {};
    std::ranges::transform(result_.top, top.begin(),
                           [](double score) { return std::max(score, -kLargestSize); });
    for (int64_t j = keys_; j > 0; --j, terms += kWidth, gaps += kWidth) {
      for (int64_t first = 0; first < kWidth; first += kVectors * kLanes) {
        Vec exponents[kVectors];
        Vec powers[kVectors];
#pragma GCC unroll 4
        for (int64_t i = 0; i < kVectors; ++i) {
          const int64_t at = first + i * kLanes;
          const Vec gap = get(&top[at]) - get(terms + at);
          put(gap, gaps + at);
          put(hn::Max(get(&widest[at]), hn::IfThenElseZero(gap < all(INFINITY), gap)), &widest[at]);
          exponents[i] = hn::Neg(gap);
        }
        exp_or_zero(exponents, powers);
#pragma GCC unroll 4
        for (int64_t i = 0; i < kVectors; ++i) {
          const int64_t at = first + i * kLanes;
          put(powers[i], terms + at);
          put(get(&total[at]) + powers[i], &total[at]);
          put(hn::MulAdd(powers[i], powers[i], get(&squares[at])), &squares[at]);
        }
      }
    }
    result_.total = total;
    rows_.concentration = squares;
    widest_gap_ = widest;
  }

  const SweepInput& in_;
  SweepResult& result_;
  RowTotals& rows_;
  int64_t keys_;
  double* terms_ = nullptr;  // at first, the scores
  float* gaps_ = nullptr;
  float* raw_ = nullptr;
  float* capped_ = nullptr;
  double* offsets_ = nullptr;  // of one tile
  PerQuery top_tile_ = {};     // the first key of the tile that has the top score
  PerQuery widest_gap_ = {};
};

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
