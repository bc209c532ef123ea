#include "optimized/simd/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numbers>
#include <utility>

#include "optimized/common/parallel.h"
#include "optimized/simd/attention_tasks.h"
#include "optimized/simd/key_sight.h"
#include "optimized/simd/pair_products.h"
#include "optimized/simd/visible_sum.h"

namespace attncheck::simd {
namespace {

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

KeyRows rows_for(const Attention& attention, const QueryBlock& block, const Heads& stored,
                 const std::optional<Coding>& coding, Buffer& spare) {
  const SoftmaxSequence& sequence = attention.sequences[block.sequence];
  const std::span<const int64_t> pages =
      sequence.pages.empty() ? std::span(&sequence.item, 1) : std::span(sequence.pages);
  return {stored, block.first_head / attention.group, pages,         sequence.keys,
          spare,  coding ? &*coding : nullptr,        block.sequence};
}

// A block's sums over some of the keys.
struct Partial {
  Buffer sums;  // [Dv, lanes]
  LaneValues highest;
  LaneValues totals;
  LaneValues seen;
};

// What a block needs only while it works on one tile. A task's blocks have one size and share it.
struct Scratch {
  Buffer keys;  // this and `values` hold a tile that cannot be read in place
  Buffer values;
  Buffer scores;
  Buffer scores_by_query;  // this and `sums_by_query` are for decoding
  Buffer sums_by_query;

  Scratch(int64_t queries, int64_t width) : scores(Buffer::uninitialized(kKeyTile, queries)) {
    if (queries <= kMostDecodeQueries) {
      scores_by_query = Buffer(kLanes, kKeyTile, 0);
      sums_by_query = Buffer::uninitialized(queries, width);
    }
  }
};

// The tile that the task reads next.
struct NextTile {
  KeyRows& keys;
  KeyRows& values;
  int64_t first;
};

class BlockPass {
 public:
  BlockPass(const Attention& attention, const QueryBlock& block, Scratch& scratch)
      : attention_(attention),
        keys_(rows_for(attention, block, attention.k, attention.k_coding, scratch.keys)),
        values_(rows_for(attention, block, attention.v, attention.v_coding, scratch.values)),
        size_(block.size()),
        lanes_(padded(size_)),
        decoding_(size_ <= kMostDecodeQueries),
        sight_(attention, block),
        scores_(scratch.scores),
        scores_by_query_(scratch.scores_by_query),
        sums_by_query_(scratch.sums_by_query),
        sums_(decoding_ ? Buffer(size_, values_.width(), 0) : Buffer(values_.width(), lanes_, 0)) {
    partial_.highest.fill(-INFINITY);
    rescales_.fill(1);
    if (attention.linear_weights) {
      key_features_ = Buffer(kKeyTile, keys_.width(), 0);
    }
    load_queries(block);
    if (!decoding_ && PairProducts::serve(attention)) {
      pairs_.emplace(queries_, lanes_, keys_.width(), values_.width());
    }
  }

  const KeySight& sight() const { return sight_; }
  NextTile tile_at(int64_t first) { return {keys_, values_, first}; }

  Partial result() && {
    if (decoding_) {
      partial_.sums = Buffer(values_.width(), lanes_, 0);
      transpose(sums_, size_, values_.width(), partial_.sums);
    } else {
      partial_.sums = std::move(sums_);
    }
    return std::move(partial_);
  }

  void add_tile(int64_t first, int64_t count, const NextTile& next) {
    const bool deferred = defers_scale(attention_);
    ScoreEdit edit{.hidden = attention_.linear_weights ? 0 : -INFINITY,
                   .scale = deferred ? 1 : static_cast<float>(attention_.options.scale),
                   .softcap = static_cast<float>(attention_.options.softcap),
                   .seen = partial_.seen.data()};
    const KeySight::Cover cover = sight_.look_at(first, count, edit);
    if (cover == KeySight::Cover::none) {
      return;
    }
    compute_scores(first, count, next);
    if (cover == KeySight::Cover::all && deferred) {
      partial_.seen.fill(1);
    } else {
      edit_scores(edit, scores_, count, lanes_);
    }
    weigh_scores(count);

    if (cover == KeySight::Cover::some) {
      add_visible({scores_, values_.tile(first, count), count, size_, values_.width()}, edit,
                  decoding_ ? ValueSums::by_query(sums_) : ValueSums::by_channel(sums_),
                  [&](Source finite) { add_values(finite, count, next); });
    } else if (decoding_) {
      add_listed_values(values_.list(first, count), next);
    } else {
      add_values(values_.tile(first, count), count, next);
    }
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

  // When decoding, each product fetches its rows of the next tile.
  void compute_scores(int64_t first, int64_t count, const NextTile& next) {
    if (pairs_) {
      pairs_->score(keys_, first, count, scores_, values_.upcoming(first, count));
      return;
    }
    if (!decoding_) {
      multiply({count, lanes_, keys_.width(), as_is(load_keys(first, count)), queries_, scores_},
               values_.upcoming(first, count));
      return;
    }
    const RowList keys = attention_.linear_weights
                             ? list_rows(load_keys(first, count), count, addresses_)
                             : keys_.list(first, count);
    dot_rows(queries_, size_, keys, queries_.stride(), scores_by_query_,
             next.keys.upcoming_rows(next.first, kKeyTile));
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

  void add_values(Source values, int64_t count, const NextTile& next) {
    if (decoding_) {
      add_listed_values(list_rows(values, count, addresses_), next);
      return;
    }
    const Upcoming upcoming = next.keys.upcoming(next.first, kKeyTile);
    if (pairs_) {
      pairs_->add_values(values, scores_, count, sums_, rescales_.data(), upcoming);
      return;
    }
    multiply({values_.width(), lanes_, count, transposed(values), scores_, sums_, sums_,
              rescales_.data()},
             upcoming);
  }

  void add_listed_values(RowList values, const NextTile& next) {
    weigh_rows({size_, sums_by_query_.stride(), scores_, values, sums_by_query_},
               next.values.upcoming_rows(next.first, kKeyTile));
    for (int64_t lane = 0; lane < size_; ++lane) {
      const float rescale = rescales_[lane];
      for (int64_t channel = 0; channel < values_.width(); ++channel) {
        sums_[lane][channel] = sums_[lane][channel] * rescale + sums_by_query_[lane][channel];
      }
    }
  }

  const Attention& attention_;
  KeyRows keys_;
  KeyRows values_;
  int64_t size_;
  int64_t lanes_;
  bool decoding_;
  KeySight sight_;
  const Buffer& scores_;
  const Buffer& scores_by_query_;
  const Buffer& sums_by_query_;
  Buffer sums_;           // [Dv, lanes], or [queries, Dv] when decoding
  Partial partial_ = {};  // its sums are set last
  LaneValues rescales_;
  Buffer queries_;  // [D, lanes], or [queries, D] when decoding
  Buffer key_features_;
  std::optional<PairProducts> pairs_;
  RowAddresses<float> addresses_ = {};
};

// One for each of the task's blocks.
std::vector<Partial> partials_of(const Attention& attention, const AttentionTask& task) {
  Scratch scratch(task.blocks.front().size(), attention.v.first.width);
  std::vector<BlockPass> passes;
  passes.reserve(task.blocks.size());
  for (const QueryBlock& block : task.blocks) {
    passes.emplace_back(attention, block, scratch);
  }
  const KeySight& sight = passes.front().sight();
  const int64_t end = std::min(task.end_key, sight.end());
  for (int64_t first = std::max(task.first_key, sight.begin()); first < end; first += kKeyTile) {
    const int64_t count = std::min(kKeyTile, end - first);
    for (size_t turn = 0; turn + 1 < passes.size(); ++turn) {
      passes[turn].add_tile(first, count, passes[turn + 1].tile_at(first));
    }
    passes.back().add_tile(first, count, passes.front().tile_at(first + count));
  }
  std::vector<Partial> partials;
  partials.reserve(passes.size());
  for (BlockPass& pass : passes) {
    partials.push_back(std::move(pass).result());
  }
  return partials;
}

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

// Merges the spans of a task's blocks in their order, and frees them.
void finish_spans(const Attention& attention, const AttentionTask& task,
                  std::span<std::vector<Partial>> spans) {
  for (size_t block = 0; block < task.blocks.size(); ++block) {
    Partial whole = std::move(spans.front()[block]);
    for (const std::vector<Partial>& next : spans.subspan(1)) {
      merge(attention, task.blocks[block], next[block], whole);
    }
    finish(attention, task.blocks[block], whole);
  }
  for (std::vector<Partial>& span : spans) {
    span = std::vector<Partial>();
  }
}

}  // namespace

void attend(const Attention& attention) {
  const std::vector<AttentionTask> tasks = tasks_for(attention);
  double work = 0;
  for (const AttentionTask& task : tasks) {
    work += static_cast<double>(task.blocks.size()) * kLanes * (task.end_key - task.first_key) *
            attention.k.first.width;
  }
  std::vector<std::vector<Partial>> partials(tasks.size());
  // How many spans are done, at the place of the first. The task that ends last merges them.
  std::vector<std::atomic<int64_t>> done(tasks.size());
  parallel_for(std::ssize(tasks), work, [&](int64_t index) {
    const AttentionTask& task = tasks[index];
    partials[index] = partials_of(attention, task);
    const int64_t first = index - task.span;
    if (++done[first] == task.spans) {
      finish_spans(attention, task, std::span(partials).subspan(first, task.spans));
    }
  });
}

}  // namespace attncheck::simd
