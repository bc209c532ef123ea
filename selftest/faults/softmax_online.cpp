#include <algorithm>
#include <numbers>

#include "core/vector_loops.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr float kLog2e = std::numbers::log2e_v<float>;
constexpr float kLn2 = std::numbers::ln2_v<float>;
// Weights may grow to 256 before they are rescaled, which f16 still holds.
constexpr float kLazyThreshold = 8 * kLn2;
// Three binades of headroom for the sums.
constexpr float kMaximumOffset = 3 * kLn2;

// The softmax of the keys seen so far, relative to `maximum`.
struct Partial {
  float maximum = -INFINITY;
  float total = 0;
  std::vector<float> sum;

  float lse() const { return total == 0 ? -INFINITY : maximum + std::log(total); }
};

[[gnu::always_inline]] inline float weight_of(float score, float maximum, const Quirks& quirks) {
  if (score == -INFINITY) {
    return 0;
  }
  // A score near the end of f32's range would overflow on its way to base 2.
  if (quirks.has(lowest_score_times_log2e) || (quirks.exp2 && std::abs(maximum) < FLT_MAX / 4)) {
    return std::exp2(score * kLog2e - maximum * kLog2e);
  }
  return quirks.flushed(std::exp(score - maximum));
}

void raise_maximum(Partial& partial, float candidate, const Quirks& quirks) {
  if (!(candidate > partial.maximum)) {
    return;
  }
  const float factor = weight_of(partial.maximum, candidate, quirks);
  partial.maximum = candidate;
  partial.total *= factor;
  if (quirks.has(small_rescale_skipped) && factor > 0.9F) {
    return;
  }
  for (float& element : partial.sum) {
    element *= factor;
  }
  if (quirks.values_in_f16) {
    std::ranges::transform(partial.sum, partial.sum.begin(), nearest_f16);
  }
}

float initial_maximum(const Quirks& quirks) {
  switch (quirks.fault) {
    case no_maximum:
    case maximum_starts_at_zero:
      return 0;
    case constant_maximum:
      return 10;
    case maximum_starts_finite:
      return -5e4F;
    default:
      return -INFINITY;
  }
}

void follow_maximum(Partial& partial, float tile_maximum, const Quirks& quirks) {
  if (quirks.has(no_maximum) || quirks.has(constant_maximum) ||
      (quirks.lazy_rescaling && tile_maximum - partial.maximum <= kLazyThreshold)) {
    return;
  }
  raise_maximum(partial, tile_maximum + (quirks.offset_maximum ? kMaximumOffset : 0), quirks);
}

void add_in_f16(std::span<float> sum, std::span<const Term> terms) {
  vectorized([=] {
    for (const Term term : terms) {
      for (size_t c = 0; c < sum.size(); ++c) {
        sum[c] = nearest_f16(sum[c] + term.weight * term.row[c]);
      }
    }
  });
}

// From 2^16 on, the steps of an f32 are too coarse for exp(s − lse) to give weights that sum to 1.
bool resolves_weights(float lse) {
  return std::abs(lse) < 0x1p16F;
}

float log_add_exp(float a, float b) {
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

// The result is normalized: its maximum is its lse, and its total 1.
Partial merged_through_lse(std::vector<Partial> splits, int64_t channels, Merge merge) {
  std::erase_if(splits, [](const Partial& split) { return split.total == 0; });
  Partial merged{.total = splits.empty() ? 0.0F : 1.0F, .sum = std::vector<float>(channels)};
  for (size_t i = 0; merge == Merge::through_total && i < splits.size(); ++i) {
    merged.maximum = log_add_exp(merged.maximum, splits[i].lse());
  }
  for (const Partial& split : splits) {
    const float before = merged.maximum;
    merged.maximum = merge == Merge::through_total ? before : log_add_exp(before, split.lse());
    const float kept = std::exp(before - merged.maximum);
    const float weight = std::exp(split.lse() - merged.maximum);
    const float sigmoid = 1 / (1 + std::exp(before - split.lse()));
    for (size_t c = 0; c < merged.sum.size(); ++c) {
      const float out = merged.sum[c];
      const float part = split.sum[c] / split.total;
      merged.sum[c] =
          merge == Merge::by_sigmoid ? out - sigmoid * (out - part) : kept * out + weight * part;
    }
  }
  return merged;
}

class RowSoftmax {
 public:
  RowSoftmax(const SoftmaxHead& head, int64_t row, const Quirks& quirks)
      : head_(head), quirks_(quirks), row_(row), scores_(head, row, quirks) {
    terms_.reserve(quirks.tile_keys);
  }

  // Writes the row's output and returns its lse.
  float run(std::span<float> out) {
    Partial row = split_keys() > 0 ? merge_splits() : walk(scores_.visited());
    add_padding(row);
    const float lse_of_keys = row.lse();
    add_sink(row);
    if (row.total == 0 && !quirks_.has(empty_row_nan)) {
      finish_empty(row, out);
    } else if (quirks_.weights_from_lse && resolves_weights(row.lse())) {
      apply_stored_weights({row.lse(), 1}, out);
    } else if (quirks_.rounds_intermediates) {
      apply_stored_weights(row, out);
    } else {
      divide(row, out);
    }
    return quirks_.has(sink_missing_from_lse) ? lse_of_keys : row.lse();
  }

 private:
  std::vector<KeyRange> tiles(KeyRange keys) const {
    std::vector<KeyRange> result;
    for (int64_t begin = keys.begin; begin < keys.end; begin = result.back().end) {
      result.push_back({begin, std::min(round_up(begin + 1, quirks_.tile_keys), keys.end)});
    }
    if (quirks_.reversed_tiles) {
      std::reverse(result.begin(), result.end());
    }
    return result;
  }

  void add_tile(Partial& partial, KeyRange tile) {
    const std::span<const ScoredKey> keys = scores_.score(tile);
    follow_maximum(partial, scores_.tile_maximum(), quirks_);
    terms_.resize(keys.size());
    Term* term = terms_.data();
    float total = 0;
    for (const ScoredKey& key : keys) {
      float weight = weight_of(key.score, partial.maximum, quirks_);
      if (quirks_.polynomial_exp2 && weight > 0) {
        weight = cubic_exp2((key.score - partial.maximum) * kLog2e);
      }
      if (quirks_.has(faint_weights_flushed) && weight < 1e-4F) {
        weight = 0;
      }
      total += quirks_.summand(weight);
      *term++ = {quirks_.operand(weight), key.value};
    }
    partial.total += total;
    if (quirks_.has(output_summed_in_f16) || quirks_.values_in_f16) {
      add_in_f16(partial.sum, terms_);
    } else {
      add_terms(partial.sum, terms_, quirks_);
    }
  }

  Partial walk(KeyRange keys) {
    Partial partial{initial_maximum(quirks_), 0, std::vector<float>(head_.v->cols)};
    for (const KeyRange tile : tiles(keys)) {
      const bool after_empty_tile = tile.begin > keys.begin && partial.maximum == -INFINITY;
      add_tile(partial, tile);
      if (quirks_.has(empty_first_tile_nan) && after_empty_tile && partial.total > 0) {
        partial.total = NAN;
      }
    }
    return partial;
  }

  int64_t split_keys() const {
    const int64_t count = quirks_.split_count;
    return count > 0 ? round_up(head_.key_count, count) / count : quirks_.split_keys;
  }

  Partial walk_split(int64_t begin) {
    const KeyRange keys = scores_.visited();
    return walk({std::max(begin, keys.begin), std::min(begin + split_keys(), keys.end)});
  }

  Partial merge_splits() {
    if (quirks_.merge == Merge::by_softmax) {
      return merge_by_softmax();
    }
    std::vector<Partial> splits;
    for (int64_t begin = 0; begin < head_.key_count; begin += split_keys()) {
      splits.push_back(walk_split(begin));
    }
    Partial merged = merged_through_lse(splits, head_.v->cols, quirks_.merge);
    return resolves_weights(merged.lse()) ? merged : merge_by_softmax();
  }

  float lse_to_merge(const Partial& split, int64_t begin) const {
    if (head_.first_head != nullptr && head_.key_count > split_keys()) {
      return RowSoftmax(*head_.first_head, row_, quirks_).walk_split(begin).lse();
    }
    return split.lse() * (quirks_.has(base_2_merged_as_base_e) ? kLog2e : 1);
  }

  // Each split is normalized by itself, then enters a second softmax with its lse as the score.
  Partial merge_by_softmax() {
    Partial merged{.sum = std::vector<float>(head_.v->cols)};
    for (int64_t begin = 0; begin < head_.key_count; begin += split_keys()) {
      Partial split = walk_split(begin);
      if (quirks_.has(sink_in_every_split) && begin > 0) {
        add_sink(split);
      }
      if (split.total == 0) {
        if (quirks_.has(empty_splits_nan) && begin > 0 && merged.total == 0) {
          merged.total = NAN;
        }
        continue;
      }
      const float lse = lse_to_merge(split, begin);
      raise_maximum(merged, lse, quirks_);
      const float weight = weight_of(lse, merged.maximum, quirks_);
      merged.total += weight;
      for (size_t c = 0; c < merged.sum.size(); ++c) {
        merged.sum[c] += weight * (split.sum[c] / split.total);
      }
    }
    if (quirks_.has(base_2_merged_as_base_e)) {
      merged.maximum *= kLn2;
    }
    return merged;
  }

  // Only the faulty kernel lets the zeros that fill its last tile count as keys.
  void add_padding(Partial& row) const {
    const int64_t keys = head_.v->rows;
    const int64_t padding = round_up(keys, quirks_.tile_keys) - keys;
    if (quirks_.has(padding_takes_weight) && keys > quirks_.tile_keys && padding > 0 &&
        !head_.causal && scores_.visited().end == keys) {
      raise_maximum(row, 0, quirks_);
      row.total += padding * weight_of(0, row.maximum, quirks_);
    }
  }

  void add_sink(Partial& partial) const {
    if (!quirks_.has(sink_outside_maximum) || partial.total == 0) {
      raise_maximum(partial, head_.sink, quirks_);
    }
    partial.total += weight_of(head_.sink, partial.maximum, quirks_);
  }

  void finish_empty(const Partial& row, std::span<float> out) const {
    std::copy(row.sum.begin(), row.sum.end(), out.begin());
    if (quirks_.has(empty_row_averages)) {
      const std::vector<float> uniform(head_.v->rows, 1.0F / head_.v->rows);
      add_product(out, uniform, *head_.v, 0, quirks_);
    }
  }

  void divide(const Partial& row, std::span<float> out) const {
    float total = row.total;
    if (quirks_.has(epsilon_in_denominator)) {
      // Smaller ones would vanish in the storage type's own rounding.
      total += quirks_.storage == DType::f32 ? 1e-4F : 1e-2F;
    }
    if (quirks_.has(long_context_output_too_large) && head_.key_count >= 32768) {
      total /= 1.1F;
    }
    for (size_t c = 0; c < out.size(); ++c) {
      out[c] = row.sum[c] / total;
    }
  }

  // An eager softmax normalizes and stores its weights before they meet the values.
  void apply_stored_weights(const Partial& row, std::span<float> out) {
    for (const KeyRange tile : tiles(scores_.visited())) {
      terms_.clear();
      for (const ScoredKey& key : scores_.score(tile)) {
        const float weight = weight_of(key.score, row.maximum, quirks_) / row.total;
        terms_.push_back({quirks_.stored(weight), key.value});
      }
      add_terms(out, terms_, quirks_);
    }
  }

  const SoftmaxHead& head_;
  const Quirks& quirks_;
  int64_t row_;
  RowScores scores_;
  std::vector<Term> terms_;
};

}  // namespace

SoftmaxResult attend(SoftmaxHead head, const Quirks& quirks) {
  if (quirks.rounds_query) {
    head.q = mapped(std::move(head.q), [&](float x) { return quirks.stored(x * head.scale); });
    head.scale = 1;
  }
  SoftmaxResult result{Matrix(head.q.rows, head.v->cols), Matrix(head.q.rows, 1)};
  for (int64_t row = 0; row < head.q.rows; ++row) {
    result.lse.at(row, 0) = RowSoftmax(head, row, quirks).run(result.out.row(row));
  }
  return result;
}

}  // namespace attncheck::faults
