#include "optimized/simd/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <numbers>
#include <utility>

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

KeyRows rows_for(const Attention& attention, const QueryBlock& block, const Heads& stored) {
  const SoftmaxSequence& sequence = attention.sequences[block.sequence];
  const std::span<const int64_t> pages =
      sequence.pages.empty() ? std::span(&sequence.item, 1) : std::span(sequence.pages);
  return {stored, block.first_head / attention.group, pages, sequence.keys};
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
        keys_(rows_for(attention, block, attention.k)),
        values_(rows_for(attention, block, attention.v)),
        size_(block.size()),
        lanes_(padded(size_)),
        decoding_(size_ <= kMostDecodeQueries),
        sight_(attention, block),
        scores_(Buffer::uninitialized(kKeyTile, lanes_)),
        partial_{.sums = Buffer(values_.width(), lanes_, 0)} {
    partial_.highest.fill(-INFINITY);
    rescales_.fill(1);
    if (attention.linear_weights) {
      key_features_ = Buffer(kKeyTile, keys_.width(), 0);
    }
    if (decoding_) {
      scores_by_query_ = Buffer(kLanes, kKeyTile, 0);
      sums_by_query_ = Buffer::uninitialized(size_, values_.width());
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
    const int64_t rows = decoding_ ? size_ : keys_.width();
    queries_ = Buffer(rows, decoding_ ? keys_.width() : lanes_, 0);
    const SoftmaxSequence& sequence = attention_.sequences[block.sequence];
    for (int64_t head = 0; head < block.heads; ++head) {
      const Rows q = attention_.q.at(sequence.item, block.first_head + head)
                         .slice(sequence.first_query + block.first_query, block.queries);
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
        std::fill(queries_[row] + keys_.width(), queries_[row + 1], 0.0F);
      }
    }
  }

  Source load_keys(int64_t first, int64_t count) {
    const Source keys = keys_.tile(first, count);
    if (!attention_.linear_weights) {
      return keys;
    }
    for (int64_t key = 0; key < count; ++key) {
      map_features({}, keys[key], key_features_.stride(), key_features_[key]);
    }
    return key_features_;
  }

  // Each product fetches what the next one reads.
  void compute_scores(int64_t first, int64_t count) {
    if (!decoding_) {
      multiply({count, lanes_, keys_.width(), as_is(load_keys(first, count)), queries_, scores_},
               values_.upcoming(first, count));
      return;
    }
    const RowList keys = attention_.linear_weights
                             ? list_rows(load_keys(first, count), count, addresses_)
                             : keys_.list(first, count);
    dot_rows(queries_, size_, keys, queries_.stride(), scores_by_query_,
             values_.upcoming_rows(first, count));
    transpose(scores_by_query_, kLanes, padded(count), scores_);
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

  void add_values(Source values, int64_t first, int64_t count) {
    if (decoding_) {
      add_listed_values(list_rows(values, count, addresses_), first);
      return;
    }
    const Buffer& sums = partial_.sums;
    multiply(
        {values_.width(), lanes_, count, transposed(values), scores_, sums, sums, rescales_.data()},
        keys_.upcoming(first + count, kKeyTile));
  }

  void add_listed_values(RowList values, int64_t first) {
    const Buffer& sums = partial_.sums;
    weigh_rows({size_, sums_by_query_.stride(), scores_, values, sums_by_query_},
               keys_.upcoming_rows(first + std::ssize(values), kKeyTile));
    for (int64_t lane = 0; lane < size_; ++lane) {
      for (int64_t channel = 0; channel < values_.width(); ++channel) {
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

    if (cover == KeySight::Cover::some) {
      add_visible({scores_, values_.tile(first, count), count, size_, values_.width()}, edit,
                  partial_.sums, [&](Source finite) { add_values(finite, first, count); });
    } else if (decoding_) {
      add_listed_values(values_.list(first, count), first);
    } else {
      add_values(values_.tile(first, count), first, count);
    }
  }

  const Attention& attention_;
  KeyRows keys_;
  KeyRows values_;
  int64_t size_;
  int64_t lanes_;
  bool decoding_;
  KeySight sight_;
  Buffer scores_;
  Partial partial_;
  LaneValues rescales_;
  Buffer queries_;  // [D, lanes], or [queries, D] when decoding
  Buffer key_features_;
  Buffer scores_by_query_;
  Buffer sums_by_query_;
  RowAddresses<float> addresses_ = {};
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
  const SoftmaxSequence& sequence = attention.sequences[block.sequence];
  const int64_t first_query = sequence.first_query + block.first_query;
  for (int64_t head = 0; head < block.heads; ++head) {
    const int64_t lane = head * block.queries;
    attention.out.at(sequence.item, block.first_head + head)
        .slice(first_query, block.queries)
        .write_transposed(whole.sums.from(0, lane));
    if (attention.lse) {
      attention.lse->at(sequence.item, block.first_head + head)
          .columns(first_query, block.queries)
          .write({&lse[lane]});
    }
  }
}

// Short sequences put several heads of a group in one block. A head's last block comes first,
// because under a causal mask it takes longest.
std::vector<QueryBlock> blocks_for(const Attention& attention) {
  std::vector<QueryBlock> blocks;
  for (int64_t n = 0; n < std::ssize(attention.sequences); ++n) {
    const int64_t length = attention.sequences[n].queries;
    const int64_t most_heads = std::max<int64_t>(kQueryTile / std::max<int64_t>(length, 1), 1);
    for (int64_t head = 0; head < attention.heads;) {
      const int64_t heads = std::min(most_heads, attention.group - head % attention.group);
      for (int64_t tile = blocks_of(kQueryTile, length) - 1; tile >= 0; --tile) {
        const int64_t first = tile * kQueryTile;
        blocks.push_back({n, head, heads, first, std::min(kQueryTile, length - first)});
      }
      head += heads;
    }
  }
  return blocks;
}

// One of the equal spans of a block's keys.
struct Task {
  QueryBlock block;
  int64_t span;
  int64_t spans;
};

std::vector<Task> tasks_for(const Attention& attention) {
  std::vector<Task> tasks;
  for (const QueryBlock& block : blocks_for(attention)) {
    const SoftmaxSequence& sequence = attention.sequences[block.sequence];
    const bool whole = sequence.queries > kQueryTile || sequence.keys <= kKeySpan;
    const int64_t spans = whole ? 1 : blocks_of(kKeySpan, sequence.keys);
    for (int64_t span = 0; span < spans; ++span) {
      tasks.push_back({block, span, spans});
    }
  }
  return tasks;
}

}  // namespace

void attend(const Attention& attention) {
  const std::vector<Task> tasks = tasks_for(attention);
  double work = 0;
  // Those of a split block's tasks that have yet to finish. It is kept at the first of them.
  std::vector<std::atomic<int64_t>> unfinished(tasks.size());
  for (size_t index = 0; index < tasks.size(); ++index) {
    const auto keys = static_cast<double>(attention.sequences[tasks[index].block.sequence].keys);
    work += keys / tasks[index].spans * kLanes * attention.k.first.width;
    unfinished[index] = tasks[index].spans;
  }
  std::vector<std::unique_ptr<Partial>> partials(tasks.size());
  parallel_for(std::ssize(tasks), work, [&](int64_t index) {
    const auto& [block, span, spans] = tasks[index];
    const int64_t end = spans > 1 ? (span + 1) * kKeySpan : INT64_MAX;
    partials[index] =
        std::make_unique<Partial>(BlockPass(attention, block).over_keys(span * kKeySpan, end));
    // Whichever task is last merges the spans, always in their order.
    const int64_t first = index - span;
    if (--unfinished[first] == 0) {
      const std::unique_ptr<Partial> whole = std::move(partials[first]);
      for (int64_t next = first + 1; next < first + spans; ++next) {
        merge(attention, block, *std::exchange(partials[next], nullptr), *whole);
      }
      finish(attention, block, *whole);
    }
  });
}

}  // namespace attncheck::simd
