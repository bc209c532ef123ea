// What the backward pass on tensor cores does between its products: it finds the queries and keys
// that a block meets, and turns their q·k and grad_out·v into weights and gradients.
#pragma once

#include "optimized/cuda/kernels/online_softmax.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Either q and grad_out, or k and v, with their heads laid end to end.
struct GradientSide {
  Array scoring;
  Array valuing;
  int64_t head_row;  // where the block's first head starts
  int64_t first;     // within a head
  int64_t end;
};

// A block owns some queries of one head and walks the keys that they see, or it owns some keys and
// walks the queries that see them, in every head of the group.
struct GradientBlock {
  bool owns_keys;
  int heads;  // that it walks
  int64_t batch;
  int64_t first_head;  // of the queries
  int64_t key_count;
  int64_t shift;  // from a query's index to its position
  GradientSide own;
  GradientSide walked;

  ATTNCHECK_ANYWHERE static int64_t key_blocks(const Attention& a, int rows) {
    return a.batch * a.kv_heads * ceil_div(a.keys, rows);
  }

  static int64_t count(const Attention& a, int rows) {
    return key_blocks(a, rows) + a.batch * a.kv_heads * a.group * ceil_div(a.queries, rows);
  }

  // Under a causal mask the first keys and the last queries take longest, so they start first.
  ATTNCHECK_DEVICE GradientBlock(const AttentionGradients& g, int64_t block, int rows)
      : owns_keys(block < key_blocks(g.forward, rows)) {
    const Attention& a = g.forward;
    heads = owns_keys ? static_cast<int>(a.group) : 1;
    block -= owns_keys ? 0 : key_blocks(a, rows);
    const int64_t length = owns_keys ? a.keys : a.queries;
    const int64_t tiles = ceil_div(length, rows);
    const int64_t tile = peel(block, tiles);
    const int64_t first = (owns_keys ? tile : tiles - 1 - tile) * rows;
    const int64_t end = lesser(length, first + rows);
    batch = owns_keys ? block * a.group : block;
    const int64_t query_row = batch * a.queries;
    const int64_t key_row = batch / a.group * a.keys;
    first_head = peel(batch, a.kv_heads * a.group);
    key_count = exists(a.key_counts) ? load_index(a.key_counts, batch) : a.keys;
    shift = a.bottom_right ? key_count - a.queries : 0;
    if (owns_keys) {
      const int64_t reached = lesser(end, key_count) + a.window_left - shift;
      own = {a.k.array, a.v.array, key_row, first, end};
      walked = {a.q.array, g.grad_out, query_row,
                greater<int64_t>(0, first - a.window_right - shift),
                first < key_count ? lesser(a.queries, reached) : 0};
    } else {
      own = {a.q.array, g.grad_out, query_row, first, end};
      walked = {a.k.array, a.v.array, key_row, greater<int64_t>(0, first + shift - a.window_left),
                lesser(key_count, end + shift + a.window_right)};
    }
  }

  ATTNCHECK_DEVICE int own_rows() const { return static_cast<int>(own.end - own.first); }
};

// Where a block's own rows meet kWalked others, which are the columns. A pair's lead is its row
// less its column.
template <int kWalked>
class ScoreTile {
 public:
  using Scores = Sums<kWalked>;
  using Figures = Shared<RowFigures, kTile>;

  // `member` counts the heads of the group.
  ATTNCHECK_DEVICE ScoreTile(const Attention& a, const GradientBlock& block, int member,
                             int64_t place)
      : a_(a),
        block_(block),
        member_(member),
        place_(place),
        rows_(block.owns_keys ? clip(block.key_count - block.own.first, block.own_rows())
                              : block.own_rows()),
        columns_(clip(block.walked.end - place, kWalked)),
        least_lead_(lead_at(-(block.owns_keys ? a.window_left : a.window_right))),
        most_lead_(lead_at(block.owns_keys ? a.window_right : a.window_left)) {}

  ATTNCHECK_DEVICE int columns() const { return columns_; }

  // Whether anything that is stored may have hidden terms.
  ATTNCHECK_DEVICE bool is_ragged() const {
    return columns_ < kWalked || rows_ < block_.own_rows() || least_lead_ > 1 - columns_ ||
           most_lead_ < rows_ - 1 || exists(a_.mask.array) || exists(a_.bias.array);
  }

  // Turns a warp's `scores` from q·k into weights, and its `gradients` from grad_out·v into those
  // of the scaled q·k. The figures of the tile's first query are at `first_figures`. Where the rows
  // are queries, `slope_terms` gathers this lane's share of theirs.
  ATTNCHECK_DEVICE void differentiate(Scores& scores, Scores& gradients, int first_row,
                                      const Figures& figures, int first_figures,
                                      float (&slope_terms)[2]) const {
    const FreshCorner lane;
    const Pair corner{first_row + lane.row, lane.column};
    const bool by_column = block_.owns_keys;
    const auto weigh = [&](int i) {
      const Pair pair = corner.of_sum(i);
      const RowFigures* own = figures.at(first_figures + (by_column ? pair.column : pair.row));
      const auto [lse, mean] = view_as<const Vector<float, 2>>(own).at;
      // Rounding can put a score a little above `lse`. A NaN stays.
      scores.at(i) = exp2_flushed((scores.at(i) > lse ? 0 : scores.at(i) - lse) * kLog2E);
      gradients.at(i) = scores.at(i) * (gradients.at(i) - mean);
    };
    const bool is_plain = !is_ragged() && a_.softcap == 0 && !exists(a_.slopes);
    scores.scale(0, a_.scale);
    scores.scale(1, a_.scale);
    if (is_plain) {
      each_sum(0, weigh);
      each_sum(1, weigh);
      return;
    }
    const auto origin = static_cast<float>(corner_distance() + corner.lead());
    // One row at a time, for the registers' sake.
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      Scores cap_slopes;
      cap(scores, half, cap_slopes);
      const uint32_t seen = add_options(scores, half, corner, origin);
      each_sum(half, [&](int i) {
        // Hidden terms are replaced, never multiplied, because they may be NaN.
        if (!has_bit(seen, i)) {
          scores.at(i) = 0;
          gradients.at(i) = 0;
          return;
        }
        weigh(i);
        slope_terms[half] -= gradients.at(i) * distance(origin, i);
        gradients.at(i) *= cap_slopes.at(i);
      });
    }
  }

 private:
  struct Pair {
    int row = 0;
    int column = 0;

    ATTNCHECK_DEVICE int lead() const { return row - column; }

    // For the pair of a lane's first sum, that of another.
    ATTNCHECK_DEVICE Pair of_sum(int i) const {
      return {row + 8 * Scores::half_of(i), column + Scores::column_of(i)};
    }
  };

  // Calls visit(index among the sums) for one of this lane's rows.
  template <class Visit>
  ATTNCHECK_DEVICE static void each_sum(int half, Visit visit) {
    ATTNCHECK_UNROLL
    for (int i = 0; i < Scores::kCount / 2; ++i) {
      visit(i / 2 * 4 + 2 * half + i % 2);
    }
  }

  ATTNCHECK_DEVICE static bool has_bit(uint32_t bits, int i) { return (bits >> i & 1) != 0; }
  ATTNCHECK_DEVICE static uint32_t bit_if(bool set, int i) { return set ? 1U << i : 0; }

  // How far the position of the first row lies past that of the first column.
  ATTNCHECK_DEVICE int64_t corner_distance() const {
    return block_.own.first - place_ + (block_.owns_keys ? -block_.shift : block_.shift);
  }

  // The lead at which positions differ so much, or one that lies outside the tile if that does.
  ATTNCHECK_DEVICE int lead_at(int64_t difference) const {
    return clip(kTile + difference - corner_distance(), 2 * kTile) - kTile;
  }

  // Between the query and the key of a sum. `origin` is the difference for the lane's first.
  ATTNCHECK_DEVICE static float distance(float origin, int i) {
    return fabsf(origin + static_cast<float>(Pair().of_sum(i).lead()));
  }

  ATTNCHECK_DEVICE void cap(Scores& scores, int half, Scores& slopes) const {
    each_sum(half, [&](int i) { slopes.at(i) = 1; });
    if (a_.softcap > 0) {
      const float inverse = 1 / a_.softcap;
      each_sum(half, [&](int i) {
        const float capped = tanhf(scores.at(i) * inverse);
        scores.at(i) = a_.softcap * capped;
        slopes.at(i) = 1 - capped * capped;
      });
    }
  }

  // Calls visit(index among the sums, index in x) for the sums that have a bit in `chosen`.
  template <class Visit>
  ATTNCHECK_DEVICE void each_entry(const PerScore& x, int half, const Pair& corner, uint32_t chosen,
                                   Visit visit) const {
    if (!exists(x.array)) {
      return;
    }
    const int64_t per_row = block_.owns_keys ? x.key : x.query;
    const int64_t per_column = block_.owns_keys ? x.query : x.key;
    const int64_t first = block_.batch * x.batch + (block_.first_head + member_) * x.head +
                          (block_.own.first + corner.row) * per_row +
                          (place_ + corner.column) * per_column;
    each_sum(half, [&](int i) {
      if (has_bit(chosen, i)) {
        const Pair step = Pair().of_sum(i);
        visit(i, first + step.row * per_row + step.column * per_column);
      }
    });
  }

  // Returns a bit for each sum whose query sees its key.
  ATTNCHECK_DEVICE uint32_t add_options(Scores& scores, int half, const Pair& corner,
                                        float origin) const {
    uint32_t in_range = 0;
    each_sum(half, [&](int i) {
      const Pair pair = corner.of_sum(i);
      const bool in_window = pair.lead() >= least_lead_ && pair.lead() <= most_lead_;
      in_range |= bit_if(in_window && pair.row < rows_ && pair.column < columns_, i);
    });
    if (exists(a_.slopes)) {
      const float slope = load(a_.slopes, block_.first_head + member_);
      each_sum(half, [&](int i) { scores.at(i) -= slope * distance(origin, i); });
    }
    uint32_t hidden = 0;
    each_entry(a_.bias, half, corner, in_range, [&](int i, int64_t index) {
      const float bias = load(a_.bias.array, index);
      scores.at(i) += bias;
      hidden |= bit_if(bias == -INFINITY, i);
    });
    each_entry(a_.mask, half, corner, in_range, [&](int i, int64_t index) {
      hidden |= bit_if(!load_flag(a_.mask.array, index), i);
    });
    return in_range & ~hidden;
  }

  const Attention& a_;
  const GradientBlock& block_;
  int member_;
  int64_t place_;
  int rows_;  // without the keys past their sequence's end
  int columns_;
  int least_lead_;  // of the pairs inside the windows
  int most_lead_;
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
