#include <algorithm>

#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

using enum Fault;

int64_t first_key(const SoftmaxHead& head, int64_t position, const Quirks& quirks) {
  if (!head.window_left || (quirks.has(zero_window_unlimited) && head.window_left == 0)) {
    return 0;
  }
  const int64_t window = *head.window_left;
  if (quirks.has(long_window_ignored) && window >= quirks.limit) {
    return 0;
  }
  const int64_t first = position - window;
  if (quirks.has(left_window_too_wide) || (quirks.has(long_window_too_wide) && window >= 256)) {
    return first - 1;
  }
  const bool alone_in_tile = window >= 128 && (first + 1) % quirks.tile_keys == 0;
  if ((quirks.has(left_window_too_narrow) && window > 0) ||
      (quirks.has(window_skips_edge_tile) && alone_in_tile)) {
    return first + 1;
  }
  return first;
}

int64_t end_of_keys(const SoftmaxHead& head, int64_t position, const Quirks& quirks) {
  int64_t end = head.key_count;
  if (quirks.has(long_context_tail_dropped) && end >= 32768) {
    end -= 256;
  }
  if (head.causal && !(quirks.has(single_query_not_causal) && head.q.rows == 1)) {
    const bool leaks = quirks.has(future_leaks_at_late_tile_edges) && position > 512 &&
                       (position + 1) % quirks.tile_keys == 0;
    end = std::min(end, position + (leaks ? 2 : 1));
  }
  if (head.window_right) {
    end =
        std::min(end, position + *head.window_right + (quirks.has(right_window_too_wide) ? 2 : 1));
  }
  return end;
}

bool is_zero_key(const SoftmaxHead& head, int64_t key) {
  for (int64_t c = 0; c < head.k_transposed->rows; ++c) {
    if (head.k_transposed->at(c, key) != 0) {
      return false;
    }
  }
  return true;
}

// Eleven significant bits, so the relative error is at most 2^-11.
float to_eleven_bits(float x) {
  if (std::isnan(x)) {
    return x;
  }
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x1000U) & 0xffffe000U);
}

float tanh_of(float x, const Quirks& quirks) {
  if (quirks.has(tanh_overflows) && std::isinf(std::exp(2 * x))) {
    return NAN;
  }
  const bool approximate = quirks.approximate_tanh && byte_size(quirks.storage) == 2;
  return approximate ? to_eleven_bits(std::tanh(x)) : std::tanh(x);
}

}  // namespace

RowScores::RowScores(const SoftmaxHead& head, int64_t row, const Quirks& quirks)
    : head_(head), quirks_(quirks), row_(row) {
  const int64_t position = head.first_position + row;
  band_.begin = std::max<int64_t>(first_key(head, position, quirks), 0);
  band_.end = std::max(end_of_keys(head, position, quirks), band_.begin);
  keys_.reserve(quirks.tile_keys);
}

KeyRange RowScores::visited() const {
  switch (quirks_.fault) {
    case hidden_score_finite:
    case cap_after_mask:
    case hidden_values_times_zero:
    case mask_added_to_score:
    case maximum_over_hidden_keys:
    case hidden_keys_nudge_maximum:
      // These faults need hidden keys, which a kernel meets in the tiles that it cannot skip.
      return {band_.begin / quirks_.tile_keys * quirks_.tile_keys,
              std::min(round_up(band_.end, quirks_.tile_keys), head_.v->rows)};
    case block_tail_times_zero:
      return {band_.begin, std::min(round_up(band_.end, 16), head_.v->rows)};
    default:
      return band_;
  }
}

float RowScores::capped(float score) const {
  if (head_.softcap == 0 || (quirks_.has(large_cap_ignored) && head_.softcap >= 30)) {
    return score;
  }
  return quirks_.intermediate(head_.softcap * tanh_of(score / head_.softcap, quirks_));
}

float RowScores::score_of(float dot, int64_t key) const {
  const float scaled = quirks_.intermediate(dot * head_.scale);
  const float bias = head_.bias.at_or(row_, key, 0);
  float score = quirks_.has(cap_after_bias) ? capped(scaled + bias) : capped(scaled) + bias;
  if (head_.slope != 0) {
    const int64_t distance =
        row_ + (quirks_.has(alibi_from_row_index) ? 0 : head_.first_position) - key;
    score -= head_.slope * (quirks_.has(alibi_signed_distance) ? distance : std::abs(distance));
  }
  return quirks_.has(scores_in_bf16) ? round_to(DType::bf16, score) : quirks_.intermediate(score);
}

// Most of the self-test's time goes into such rows.
bool RowScores::only_scales() const {
  return head_.mask.data == nullptr && head_.bias.data == nullptr && head_.slope == 0 &&
         head_.softcap == 0 && !quirks_.rounds_intermediates && !quirks_.has(scores_in_bf16) &&
         !quirks_.has(zero_keys_taken_as_padding);
}

[[gnu::always_inline]] inline void RowScores::add(float score, int64_t key) {
  keys_.push_back({score, head_.v->row(key).data()});
  tile_maximum_ = std::max(tile_maximum_, score);
}

// As add() for each key, with all that changes kept in registers.
void RowScores::add_plain_tile(KeyRange tile) {
  const float scale = head_.scale;
  const Matrix& values = *head_.v;
  float maximum = -INFINITY;
  keys_.resize(dots_.size());
  for (int64_t i = 0; i < std::ssize(dots_); ++i) {
    const float score = dots_[i] * scale;
    keys_[i] = {score, values.row(tile.begin + i).data()};
    maximum = std::max(maximum, score);
  }
  tile_maximum_ = maximum;
  any_visible_ = any_visible_ || !keys_.empty();
}

// A correct kernel does nothing here.
void RowScores::add_hidden(float dot, int64_t key) {
  if (quirks_.has(hidden_score_finite)) {
    add(-1e4F, key);
  } else if (quirks_.has(cap_after_mask) && head_.softcap > 0) {
    add(-head_.softcap, key);
  } else if (quirks_.has(hidden_values_times_zero) ||
             (quirks_.has(block_tail_times_zero) && key >= head_.key_count)) {
    add(-INFINITY, key);
  } else if (quirks_.has(mask_added_to_score) && !std::isfinite(dot)) {
    add(dot - INFINITY, key);
  } else if (quirks_.has(maximum_over_hidden_keys)) {
    tile_maximum_ = std::max(tile_maximum_, capped(dot * head_.scale));
  } else if (quirks_.has(hidden_keys_nudge_maximum) && dot > 0) {
    tile_maximum_ += 0x1p-6F;
  }
}

std::span<const ScoredKey> RowScores::score(KeyRange tile) {
  dots_.assign(tile.end - tile.begin, 0);
  add_product(dots_, head_.q.row(row_), *head_.k_transposed, tile.begin, quirks_);
  keys_.clear();
  tile_maximum_ = -INFINITY;
  const bool is_plain = only_scales() && band_.begin <= tile.begin && tile.end <= band_.end;
  if (is_plain) {
    add_plain_tile(tile);
  }
  for (int64_t key = tile.begin; key < tile.end && !is_plain; ++key) {
    const float dot = dots_[key - tile.begin];
    const bool is_padding = quirks_.has(zero_keys_taken_as_padding) && is_zero_key(head_, key);
    if (band_.holds(key) && !is_padding && head_.mask.at_or(row_, key, 1) != 0 &&
        head_.bias.at_or(row_, key, 0) != -INFINITY) {
      add(score_of(dot, key), key);
      any_visible_ = true;
    } else {
      add_hidden(dot, key);
    }
  }
  if (!any_visible_ && (quirks_.has(hidden_score_finite) || quirks_.has(cap_after_mask))) {
    // These kernels do give 0 for an empty row, which would otherwise betray them at once.
    keys_.clear();
    tile_maximum_ = -INFINITY;
  }
  if (quirks_.has(maximum_before_negative_scale) && head_.scale < 0) {
    for (const ScoredKey& key : keys_) {
      tile_maximum_ = std::min(tile_maximum_, key.score);
    }
  }
  return keys_;
}

}  // namespace attncheck::faults
