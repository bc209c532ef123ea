#pragma once

#include <limits>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/common/sequences.h"
#include "optimized/loop/grid.h"
#include "optimized/loop/mods.h"
#include "optimized/loop/selection.h"

namespace attncheck::loop {

// Everything but q, k and v that decides one head's weights.
template <class T>
struct SoftmaxHead {
  SoftmaxOptions options;
  int64_t query_count;
  int64_t key_count;
  Plane<uint8_t> mask;
  Plane<T> bias;
  T slope = 0;
  T sink = -std::numeric_limits<T>::infinity();
  HeadSelection selection = {};
  HeadMods mods = {};
  bool lse_has_sink = true;
  Plane<uint8_t> keep = {};

  int64_t position(int64_t query) const;
  std::vector<int64_t> visible_keys(int64_t query) const;

  // Without those whose scores score_mod takes to −∞.
  std::vector<int64_t> scored_keys(int64_t query, const T* q, const Grid<T>& k) const {
    std::vector<int64_t> keys = visible_keys(query);
    if (mods.changes_scores()) {
      std::erase_if(keys, [&](int64_t key) {
        return modified(query, key, dot(q, k[key], k.columns)).value == -INFINITY;
      });
    }
    return keys;
  }

  // scale·product after score_mod.
  Sloped modified(int64_t query, int64_t key, T product) const;

  // From q·k to the score, for each of the keys, and the derivative of that for one.
  std::vector<T> scores_of(int64_t query, const std::vector<int64_t>& keys,
                           std::vector<T> products) const;
  T score_slope(int64_t query, int64_t key, T product) const;

  // What dropout multiplies a weight by.
  T dropout_factor(int64_t query, int64_t key) const;

  // Writes one query's result to `out`, which holds zeros, and returns its `lse`, if it has one.
  T attend(int64_t query, const T* q, const Grid<T>& k, const Grid<T>& v, T* out) const;
};

// The heads of a case of the variant `softmax`.
template <class T>
class SoftmaxHeads {
 public:
  explicit SoftmaxHeads(const Problem& problem)
      : options_(SoftmaxOptions::from(problem.params)),
        sequences_(softmax_sequences(problem)),
        mask_(problem.find("mask")),
        bias_(problem.find("bias")),
        keep_(problem.find("keep")),
        slopes_(values_or<T>(problem.find("alibi_slopes"), problem.dim("Hq"), 0)),
        sinks_(values_or<T>(problem.find("sinks"), problem.dim("Hq"), -INFINITY)),
        selection_(problem),
        mods_(problem.mods),
        lse_has_sink_(problem.params.flag("lse_sinks")) {}

  const std::vector<SoftmaxSequence>& sequences() const { return sequences_; }

  SoftmaxHead<T> at(int64_t n, int64_t h) const {
    const SoftmaxSequence& sequence = sequences_[n];
    return {.options = options_,
            .query_count = sequence.queries,
            .key_count = sequence.keys,
            .mask = mask_.at(sequence.item, h),
            .bias = bias_.at(sequence.item, h),
            .slope = slopes_[slopes_.size() > sinks_.size() ? n * std::ssize(sinks_) + h : h],
            .sink = sinks_[h],
            .selection = selection_.at(sequence, n, h),
            .mods = {&mods_, mods_.first_item + n, h},
            .lse_has_sink = lse_has_sink_,
            .keep = keep_of(n, h)};
  }

 private:
  // The pattern of packed sequences has all their queries, and all their keys, end to end.
  Plane<uint8_t> keep_of(int64_t n, int64_t h) const {
    const SoftmaxSequence& sequence = sequences_[n];
    Plane<uint8_t> keep = keep_.at(sequence.item, h);
    if (keep) {
      keep.data += sequence.first_query * keep.query_stride;
      for (int64_t before = n - 1; before >= 0 && sequences_[before].item == sequence.item;
           --before) {
        keep.data += sequences_[before].keys * keep.key_stride;
      }
    }
    return keep;
  }

  SoftmaxOptions options_;
  std::vector<SoftmaxSequence> sequences_;
  Planes<uint8_t> mask_;
  Planes<T> bias_;
  Planes<uint8_t> keep_;
  std::vector<T> slopes_;
  std::vector<T> sinks_;
  Selection selection_;
  Mods mods_;
  bool lse_has_sink_;
};

}  // namespace attncheck::loop
