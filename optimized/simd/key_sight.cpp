#include "optimized/simd/key_sight.h"

#include <algorithm>
#include <cmath>

namespace attncheck::simd {
namespace {

// The loops with a stride of 1 are the ones that the compiler vectorizes.
void read_bias_row(Plane<float> bias, int64_t query, int64_t first_key, int64_t keys, float* row) {
  if (!bias) {
    std::fill_n(row, keys, 0.0F);
  } else if (bias.key_stride == 1) {
    std::copy_n(bias.data + query * bias.query_stride + first_key, keys, row);
  } else {
    for (int64_t key = 0; key < keys; ++key) {
      row[key] = bias(query, first_key + key);
    }
  }
}

void hide_masked(Plane<uint8_t> mask, int64_t query, int64_t first_key, int64_t keys, float* row) {
  uint8_t shown[kKeyTile];
  if (mask.key_stride == 1) {
    std::copy_n(mask.data + query * mask.query_stride + first_key, keys, shown);
  } else {
    for (int64_t key = 0; key < keys; ++key) {
      shown[key] = mask(query, first_key + key);
    }
  }
  for (int64_t key = 0; key < keys; ++key) {
    const float bias = row[key];
    row[key] = shown[key] != 0 ? bias : -INFINITY;
  }
}

int count_hidden(const float* row, int64_t keys) {
  int hidden = 0;
  for (int64_t key = 0; key < keys; ++key) {
    hidden += row[key] == -INFINITY ? 1 : 0;
  }
  return hidden;
}

}  // namespace

KeySight::KeySight(const Attention& attention, const QueryBlock& block)
    : attention_(attention), block_(block) {
  const SoftmaxOptions& options = attention.options;
  const int64_t query_count = attention.sequences[block.sequence].queries;
  const int64_t key_count = attention.sequences[block.sequence].keys;
  const auto reach = [&](std::optional<int64_t> window) {
    return std::min(window.value_or(INT64_MAX), query_count + key_count);
  };
  position_ = block.first_query + (options.bottom_right ? key_count - query_count : 0);
  left_ = reach(options.window_left);
  right_ = options.causal ? 0 : reach(options.window_right);
  begin_ = std::max<int64_t>(position_ - left_, 0);
  end_ = std::min(position_ + block.queries + right_, key_count);

  for (int64_t lane = 0; lane < block.size(); ++lane) {
    offsets_[lane] = static_cast<float>(lane % block.queries);
    if (!attention.slopes.empty()) {
      slopes_[lane] = attention.slopes[block.first_head + lane / block.queries];
    }
  }
  if (attention.mask.present() || attention.bias.present()) {
    bias_by_query_ = Buffer(padded(block.size()), kKeyTile, 0);
    bias_by_key_ = Buffer::uninitialized(kKeyTile, block.size());
  }
}

int64_t KeySight::load_bias(int64_t first_key, int64_t keys) {
  const int64_t item = attention_.sequences[block_.sequence].item;
  int64_t hidden = 0;
  for (int64_t head = 0; head < block_.heads; ++head) {
    const Plane<uint8_t> mask = attention_.mask.at(item, block_.first_head + head);
    const Plane<float> bias = attention_.bias.at(item, block_.first_head + head);
    const bool same_rows = mask.query_stride == 0 && bias.query_stride == 0;
    int hidden_in_row = 0;
    for (int64_t query = 0; query < block_.queries; ++query) {
      float* row = bias_by_query_[head * block_.queries + query];
      if (same_rows && query > 0) {
        std::copy_n(row - bias_by_query_.stride(), kKeyTile, row);
      } else {
        read_bias_row(bias, block_.first_query + query, first_key, keys, row);
        if (mask) {
          hide_masked(mask, block_.first_query + query, first_key, keys, row);
        }
        hidden_in_row = count_hidden(row, keys);
      }
      hidden += hidden_in_row;
    }
  }
  return hidden;
}

KeySight::Cover KeySight::look_at(int64_t first_key, int64_t keys, ScoreEdit& edit) {
  // Limits far outside the tile round, but stay outside it.
  const int64_t origin = first_key - position_;
  edit.offsets = offsets_.data();
  edit.origin = static_cast<float>(origin);
  edit.lowest = static_cast<float>(-left_ - origin);
  edit.highest = static_cast<float>(right_ - origin);
  edit.slopes = attention_.slopes.empty() ? nullptr : slopes_.data();
  edit.bias = {};

  const int64_t hidden = bias_by_key_.data() != nullptr ? load_bias(first_key, keys) : 0;
  if (hidden == keys * block_.size()) {
    return Cover::none;
  }
  if (hidden > 0 || attention_.bias.present()) {
    transpose(bias_by_query_, padded(block_.size()), padded(keys), bias_by_key_);
    edit.bias = bias_by_key_;
  }
  const bool inside_band = origin - (block_.queries - 1) >= -left_ && origin + keys - 1 <= right_;
  return inside_band && hidden == 0 ? Cover::all : Cover::some;
}

}  // namespace attncheck::simd
