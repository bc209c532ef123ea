#include "optimized/simd/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/common/parallel.h"
#include "optimized/simd/key_sight.h"
#include "optimized/simd/visible_sum.h"

namespace attncheck::simd {
namespace {

// Up to half a vector of queries, the decode path runs its vectors along the channels instead.
constexpr int64_t kMostDecodeQueries = kLanes / 2;
// A head with one block of queries splits its keys among tasks. The span is fixed, so that the
// result does not depend on the number of threads, and long enough to hide the cost of merging.
constexpr int64_t kKeySpan = 2048;

// Where only the scale changes a score, it is left to the exponential and a tile that hides
// nothing needs no pass of its own.
bool defers_scale(const Attention& attention) {
  const auto scale = static_cast<float>(attention.options.scale);
  return scale > 0 && attention.options.softcap == 0 && !attention.bias.present() &&
         attention.slopes.empty();
}

float exponent_scale(const Attention& attention) {
  return defers_scale(attention) ? static_cast<float>(attention.options.scale) : 1;
}

// A block's sums over some of the keys.
struct Partial {
  Buffer sums;  // [Dv, lanes]
  LaneValues highest;
  LaneValues totals;
  LaneValues seen;
};

class BlockPass {
 public:
  BlockPass(const Attention& attention, const QueryBlock& block)
      : attention_(attention),
        keys_(attention.k.at(block.batch, block.first_head / attention.group)),
        values_(attention.v.at(block.batch, block.first_head / attention.group)),
        size_(block.size()),
        lanes_(padded(size_)),
        decoding_(size_ <= kMostDecodeQueries),
        sight_(attention, block),
        scores_(Buffer::uninitialized(kKeyTile, lanes_)),
        partial_{.sums = Buffer(values_.width, lanes_, 0)} {
    partial_.highest.fill(-INFINITY);
    rescales_.fill(1);
    const int64_t tile_rows = std::min(kKeyTile, keys_.count);
    if (!keys_.is_padded_floats() || attention.linear_weights) {
      spare_keys_ = Buffer(tile_rows, keys_.width, 0);
    }
    if (!values_.is_padded_floats()) {
      spare_values_ = Buffer(tile_rows, values_.width, 0);
    }
    if (decoding_) {
      scores_by_query_ = Buffer(kLanes, kKeyTile, 0);
      sums_by_query_ = Buffer::uninitialized(size_, values_.width);
    }
    load_queries(block);
  }

  Partial over_keys(int64_t begin, int64_t end) && {
    end = std::min(end, sight_.end());
    for (int64_t first = std::max(begin, sight_.begin()); first < end; first += kKeyTile) {
      add_tile(first, std::min(kKeyTile, end - first));
    }
    return std::move(partial_);
  }

 private:
  void load_queries(const QueryBlock& block) {
    const int64_t rows = decoding_ ? size_ : keys_.width;
    queries_ = Buffer(rows, decoding_ ? keys_.width : lanes_, 0);
    for (int64_t head = 0; head < block.heads; ++head) {
      const Rows q = attention_.q.at(block.batch, block.first_head + head)
                         .slice(block.first_query, block.queries);
      if (decoding_) {
        q.read(queries_.from(head * block.queries));
      } else {
        q.read_transposed(queries_.from(0, head * block.queries));
      }
    }
    if (attention_.linear_weights) {
      map_features({}, queries_.data(), rows * queries_.stride(), queries_.data());
      // elu1 turned the padding into ones, and dot_rows sums over it.
      for (int64_t row = 0; decoding_ && row < rows; ++row) {
        std::fill(queries_[row] + keys_.width, queries_[row + 1], 0.0F);
      }
    }
  }

  Source load_keys(int64_t first, int64_t count) const {
    const Source keys = keys_.slice(first, count).floats(spare_keys_);
    if (!attention_.linear_weights) {
      return keys;
    }
    for (int64_t key = 0; key < count; ++key) {
      map_features({}, keys[key], spare_keys_.stride(), spare_keys_[key]);
    }
    return spare_keys_;
  }

  void compute_scores(int64_t first, int64_t count) const {
    const Source keys = load_keys(first, count);
    if (decoding_) {
      // These take longest, so they fetch both the values and the next keys.
      const int64_t half = std::min(count, kKeyTile / 2);
      dot_rows(queries_, size_, keys, half, queries_.stride(), scores_by_query_,
               values_.upcoming(first, count));
      dot_rows(queries_, size_, keys.from(half), count - half, queries_.stride(),
               scores_by_query_.from(0, half), keys_.upcoming(first + count, kKeyTile));
      transpose(scores_by_query_, kLanes, padded(count), scores_);
    } else {
      multiply({count, lanes_, keys_.width, as_is(keys), queries_, scores_},
               values_.upcoming(first, count));
    }
  }

  void weigh_scores(int64_t count) {
    if (attention_.linear_weights) {
      LaneValues sums;
      LaneValues magnitudes;
      sum_lanes(scores_, count, lanes_, sums.data(), magnitudes.data());
      add_scaled(sums.data(), 1, lanes_, partial_.totals.data());
      return;
    }
    exponentiate({exponent_scale(attention_), partial_.highest.data(), partial_.totals.data(),
                  rescales_.data()},
                 scores_, count, lanes_);
  }

  void add_values(Source values, int64_t count, Upcoming upcoming) const {
    const Buffer& sums = partial_.sums;
    if (!decoding_) {
      multiply(
          {values_.width, lanes_, count, transposed(values), scores_, sums, sums, rescales_.data()},
          upcoming);
      return;
    }
    multiply({size_, sums_by_query_.stride(), count, transposed(scores_), values, sums_by_query_},
             upcoming);
    for (int64_t lane = 0; lane < size_; ++lane) {
      for (int64_t channel = 0; channel < values_.width; ++channel) {
        sums[channel][lane] = sums[channel][lane] * rescales_[lane] + sums_by_query_[lane][channel];
      }
    }
  }

  void add_tile(int64_t first, int64_t count) {
    const bool deferred = defers_scale(attention_);
    ScoreEdit edit{.hidden = attention_.linear_weights ? 0 : -INFINITY,
                   .scale = deferred ? 1 : static_cast<float>(attention_.options.scale),
                   .softcap = static_cast<float>(attention_.options.softcap),
                   .seen = partial_.seen.data()};
    const KeySight::Cover cover = sight_.look_at(first, count, edit);
    if (cover == KeySight::Cover::none) {
      return;
    }
    compute_scores(first, count);
    if (cover == KeySight::Cover::all && deferred) {
      partial_.seen.fill(1);
    } else {
      edit_scores(edit, scores_, count, lanes_);
    }
    weigh_scores(count);

    const Source values = values_.slice(first, count).floats(spare_values_);
    const Upcoming next_keys = decoding_ ? Upcoming() : keys_.upcoming(first + count, kKeyTile);
    if (cover == KeySight::Cover::all) {
      add_values(values, count, next_keys);
    } else {
      add_visible({scores_, values, count, size_, values_.width}, edit, partial_.sums,
                  [&](Source finite) { add_values(finite, count, next_keys); });
    }
  }

  const Attention& attention_;
  Rows keys_;
  Rows values_;
  int64_t size_;
  int64_t lanes_;
  bool decoding_;
  KeySight sight_;
  Buffer scores_;
  Partial partial_;
  LaneValues rescales_;
  Buffer queries_;  // [D, lanes], or [queries, D] when decoding
  Buffer spare_keys_;
  Buffer spare_values_;
  Buffer scores_by_query_;
  Buffer sums_by_query_;
};

void merge(const Attention& attention, const QueryBlock& block, const Partial& next,
           Partial& whole) {
  for (int64_t lane = 0; lane < block.size(); ++lane) {
    const float highest = std::max(whole.highest[lane], next.highest[lane]);
    const auto factor = [&](const Partial& part) {
      const float own = part.highest[lane];
      return own == highest ? 1 : std::exp((own - highest) * exponent_scale(attention));
    };
    const float old_factor = factor(whole);
    const float new_factor = factor(next);
    for (int64_t channel = 0; channel < attention.v.first.width; ++channel) {
      float& sum = whole.sums[channel][lane];
      sum = sum * old_factor + next.sums[channel][lane] * new_factor;
    }
    whole.totals[lane] = whole.totals[lane] * old_factor + next.totals[lane] * new_factor;
    whole.seen[lane] = std::max(whole.seen[lane], next.seen[lane]);
    whole.highest[lane] = highest;
  }
}

struct RowTotal {
  float divisor;
  float lse;
};

RowTotal total_of(const Attention& attention, const Partial& whole, int64_t lane, int64_t head) {
  const double total = whole.totals[lane];
  if (attention.linear_weights) {
    return {static_cast<float>(total + kHybridEpsilon)};
  }
  const double unit = attention.options.lse_base_2 ? std::numbers::log2e : 1;
  const double sink = attention.sinks.empty() ? -INFINITY : attention.sinks[head];
  if (whole.seen[lane] == 0) {
    return {1, static_cast<float>(sink == -INFINITY ? attention.options.lse_empty : sink * unit)};
  }
  const double highest = double{whole.highest[lane]} * exponent_scale(attention);
  if (sink == -INFINITY) {
    const double lse = attention.lse ? highest + std::log(total) : 0;
    return {whole.totals[lane], static_cast<float>(lse * unit)};
  }
  const double top = std::max(highest, sink);
  const double lse = top + std::log(total * std::exp(highest - top) + std::exp(sink - top));
  return {static_cast<float>(total + std::exp(sink - highest)), static_cast<float>(lse * unit)};
}

void finish(const Attention& attention, const QueryBlock& block, const Partial& whole) {
  LaneValues divisors;
  LaneValues lse;
  divisors.fill(1);
  for (int64_t lane = 0; lane < block.size(); ++lane) {
    const RowTotal row = total_of(attention, whole, lane, block.first_head + lane / block.queries);
    divisors[lane] = row.divisor;
    lse[lane] = row.lse;
  }
  divide_lanes(whole.sums, attention.v.first.width, padded(block.size()), divisors.data());
  for (int64_t head = 0; head < block.heads; ++head) {
    const int64_t lane = head * block.queries;
    attention.out.at(block.batch, block.first_head + head)
        .slice(block.first_query, block.queries)
        .write_transposed(whole.sums.from(0, lane));
    if (attention.lse) {
      attention.lse->at(block.batch, block.first_head + head)
          .columns(block.first_query, block.queries)
          .write({&lse[lane]});
    }
  }
}

// Short sequences put several heads of a group in one block. A head's last block comes first,
// because under a causal mask it takes longest.
std::vector<QueryBlock> blocks_for(const Attention& attention) {
  const int64_t length = attention.q.first.count;
  const int64_t most_heads = std::max<int64_t>(kQueryTile / std::max<int64_t>(length, 1), 1);
  std::vector<QueryBlock> blocks;
  for (int64_t b = 0; b < attention.batch; ++b) {
    for (int64_t head = 0; head < attention.heads;) {
      const int64_t heads = std::min(most_heads, attention.group - head % attention.group);
      for (int64_t tile = blocks_of(kQueryTile, length) - 1; tile >= 0; --tile) {
        const int64_t first = tile * kQueryTile;
        blocks.push_back({b, head, heads, first, std::min(kQueryTile, length - first)});
      }
      head += heads;
    }
  }
  return blocks;
}

}  // namespace

void attend(const Attention& attention) {
  const std::vector<QueryBlock> blocks = blocks_for(attention);
  const int64_t keys = attention.k.first.count;
  const double work = static_cast<double>(blocks.size()) * kLanes * keys * attention.k.first.width;
  if (attention.q.first.count > kQueryTile || keys <= kKeySpan) {
    parallel_for(std::ssize(blocks), work, [&](int64_t index) {
      finish(attention, blocks[index], BlockPass(attention, blocks[index]).over_keys(0, keys));
    });
    return;
  }
  const int64_t spans = blocks_of(kKeySpan, keys);
  std::vector<Partial> partials(blocks.size() * spans);
  parallel_for(std::ssize(partials), work, [&](int64_t index) {
    const int64_t begin = index % spans * kKeySpan;
    partials[index] =
        BlockPass(attention, blocks[index / spans]).over_keys(begin, begin + kKeySpan);
  });
  parallel_for(std::ssize(blocks), work, [&](int64_t index) {
    Partial& whole = partials[index * spans];
    for (int64_t span = 1; span < spans; ++span) {
      merge(attention, blocks[index], partials[index * spans + span], whole);
    }
    finish(attention, blocks[index], whole);
  });
}

}  // namespace attncheck::simd
