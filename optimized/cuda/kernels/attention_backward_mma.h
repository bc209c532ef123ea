// grad.q, grad.k and grad.v on tensor cores, with the weights recomputed from `lse`.
//
// Each row of a gradient belongs to one block, so nothing is added atomically and every run gives
// the same bits. A block that owns keys forms the transposed scores. That makes both kinds of block
// the same kernel, and in both the weights go from one product to the next in registers.
#pragma once

#include "optimized/cuda/kernels/panels.h"
#include "optimized/cuda/kernels/score_gradients.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

template <DType kType, int kDepth>
class MmaGradients {
  // The registers hold 128 columns of two gradients, so two warps share each row of a wider head.
  static constexpr int kColumns = lesser(kDepth, 128);
  static constexpr int kSharers = kDepth / kColumns;
  static constexpr int kOwned = kTile / kSharers;
  // At a time. There is room for twice as many, so that the next are fetched meanwhile.
  static constexpr int kWalked = kOwned / 2;

  using OwnPanel = Panel<kOwned, kDepth>;
  using WalkedPanel = Panel<kWalked, kDepth>;
  using Scores = Sums<kWalked>;
  using Figures = Shared<RowFigures, kTile>;
  using Block = Shared<GradientBlock, 1>;
  static constexpr int kPanelBytes = 2 * OwnPanel::kBytes + 4 * WalkedPanel::kBytes;

 public:
  static constexpr int kResidentBlocks = kDepth == 64 ? 3 : 2;
  static constexpr int kSharedBytes = kPanelBytes + Figures::kBytes + Block::kBytes;

  static int64_t blocks(const AttentionGradients& g) {
    return GradientBlock::count(g.forward, kOwned);
  }

  ATTNCHECK_DEVICE static void run(const AttentionGradients& g, int64_t block) {
    // In shared memory, the geometry takes no registers.
    GradientBlock* geometry = Block(kPanelBytes + Figures::kBytes).at(0);
    if (thread_index() == 0) {
      *geometry = GradientBlock(g, block, kOwned);
    }
    sync_block();
    MmaGradients self(g, *geometry);
    if (geometry->walked.first < geometry->walked.end) {
      self.walk();
    }
    if (self.warp_has_rows()) {
      self.store_results();
    }
  }

 private:
  // One tile of the walk.
  struct Stop {
    int tile;    // within a head
    int member;  // of the group of heads
    int stage;   // 0 or 1: where it lies in shared memory
  };

  ATTNCHECK_DEVICE MmaGradients(const AttentionGradients& g, const GradientBlock& block)
      : g_(g), a_(g.forward), block_(block) {}

  ATTNCHECK_DEVICE static int first_row() { return warp_index() / kSharers * kStep; }
  ATTNCHECK_DEVICE static int first_column() { return warp_index() % kSharers * kColumns; }
  ATTNCHECK_DEVICE bool warp_has_rows() const { return first_row() < block_.own_rows(); }
  ATTNCHECK_DEVICE int depth() const { return static_cast<int>(a_.depth); }
  ATTNCHECK_DEVICE int value_depth() const { return static_cast<int>(a_.value_depth); }

  ATTNCHECK_DEVICE static WalkedPanel scoring(const Stop& stop) {
    return WalkedPanel(2 * OwnPanel::kBytes + stop.stage * WalkedPanel::kBytes);
  }

  ATTNCHECK_DEVICE static WalkedPanel valuing(const Stop& stop) {
    return WalkedPanel(2 * OwnPanel::kBytes + (2 + stop.stage) * WalkedPanel::kBytes);
  }

  ATTNCHECK_DEVICE int64_t place_of(const Stop& stop) const {
    return block_.walked.first + int64_t{stop.tile} * kWalked;
  }

  ATTNCHECK_DEVICE Stop after(const Stop& stop) const {
    const bool ends_head = place_of(stop) + kWalked >= block_.walked.end;
    return {ends_head ? 0 : stop.tile + 1, stop.member + (ends_head ? 1 : 0), 1 - stop.stage};
  }

  ATTNCHECK_DEVICE bool is_on_walk(const Stop& stop) const { return stop.member < block_.heads; }

  ATTNCHECK_DEVICE void fetch_figures(int to, int64_t row, int rows) const {
    if (const int own = fresh_thread_index(); own < rows) {
      copy_async(figures_.at(to + own), &figures_of(g_, row + own), false);
    }
  }

  ATTNCHECK_DEVICE void fetch_own_rows() const {
    const int64_t row = block_.own.head_row + block_.own.first;
    const int rows = block_.own_rows();
    fetch_window(own_scoring_, rows_of(block_.own.scoring, a_.depth, row, rows));
    fetch_window(own_valuing_, rows_of(block_.own.valuing, a_.value_depth, row, rows));
    if (!block_.owns_keys) {
      fetch_figures(0, row, rows);
    }
  }

  ATTNCHECK_DEVICE void fetch(const Stop& stop) const {
    const int64_t row = block_.walked.head_row + stop.member * a_.queries + place_of(stop);
    const int rows = clip(block_.walked.end - place_of(stop), kWalked);
    fetch_window(scoring(stop), rows_of(block_.walked.scoring, a_.depth, row, rows));
    fetch_window(valuing(stop), rows_of(block_.walked.valuing, a_.value_depth, row, rows));
    if (block_.owns_keys) {
      fetch_figures(stop.stage * kWalked, row, rows);
    }
  }

  // A hidden key, or the query of an empty row, may hold anything. Each thread clears what it
  // fetched. A NaN that is seen still spreads, through `lse`.
  ATTNCHECK_DEVICE void clear_non_finite(const Stop& stop, int rows) const {
    const WalkedPanel panel = scoring(stop);
    each_octet<kDepth>(rows, depth(), [&](int row, int column) {
      clear_non_finite_octet<kType>(panel.at(row, column, kOctet));
    });
  }

  ATTNCHECK_DEVICE static void score(Scores& sums, const OwnPanel& own, const WalkedPanel& walked,
                                     const Strip& strip) {
    const auto operand = [&](int term) { return left_operand(own, first_row(), term); };
    multiply_strip<kType, Sum::over_columns, kDepth>(sums, operand, walked, strip);
  }

  ATTNCHECK_DEVICE void add_tile(const Stop& stop) {
    const int rows = clip(block_.walked.end - place_of(stop), kWalked);
    Scores scores;
    Scores gradients;
    score(scores, own_scoring_, scoring(stop), {rows, depth()});
    score(gradients, own_valuing_, valuing(stop), {rows, value_depth()});
    finish_products();
    ScoreTile<kWalked>(a_, block_, stop.member, place_of(stop))
        .differentiate(scores, gradients, first_row(), figures_,
                       block_.owns_keys ? stop.stage * kWalked : 0, slope_terms_);
    const int first = first_column();
    multiply_rounded<kType, Sum::over_rows>(of_scoring_, gradients, scoring(stop),
                                            {depth() - first, rows, first});
    if (block_.owns_keys) {
      multiply_rounded<kType, Sum::over_rows>(of_values_, scores, valuing(stop),
                                              {value_depth() - first, rows, first});
    }
    finish_products();
  }

  ATTNCHECK_DEVICE void walk() {
    Stop stop{};
    fetch_own_rows();
    fetch(stop);
    while (is_on_walk(stop)) {
      const ScoreTile<kWalked> tile(a_, block_, stop.member, place_of(stop));
      wait_for_copies();
      if (tile.is_ragged()) {
        clear_non_finite(stop, tile.columns());
      }
      sync_block();  // this tile has come, and every warp is done with the one before
      if (is_on_walk(after(stop))) {
        fetch(after(stop));
      }
      if (warp_has_rows()) {
        add_tile(stop);
      }
      stop = after(stop);
    }
  }

  ATTNCHECK_DEVICE static void store_row(Sums<kColumns>& sums, int half, float factor,
                                         const Array& to, int64_t row, int width) {
    const int first = first_column();
    sums.each_pair(half, [&](int column, float left, float right) {
      if (first + column < width) {
        view_as<uint32_t>(address<uint16_t>(to, row * width + first + column, 2)) = pack<kType>(
            without_negative_zero(left * factor), without_negative_zero(right * factor));
      }
    });
  }

  ATTNCHECK_DEVICE void store_results() {
    const bool has_slope_terms = !block_.owns_keys && exists(a_.slopes);
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float slope_term = has_slope_terms ? sum_across(kQuad, slope_terms_[half]) : 0;
      const int own = first_row() + Scores::row(half);
      if (own >= block_.own_rows()) {
        continue;
      }
      const int64_t row = block_.own.head_row + block_.own.first + own;
      store_row(of_scoring_, half, a_.scale, block_.owns_keys ? g_.grad_k : g_.grad_q, row,
                depth());
      if (block_.owns_keys) {
        store_row(of_values_, half, 1, g_.grad_v, row, value_depth());
      }
      if (has_slope_terms && first_column() == 0 && Scores::first_column() == 0) {
        *address<float>(g_.slope_terms, row) = slope_term;
      }
    }
  }

  const AttentionGradients& g_;
  const Attention& a_;
  const GradientBlock& block_;
  const OwnPanel own_scoring_{0};
  const OwnPanel own_valuing_{OwnPanel::kBytes};
  const Figures figures_{kPanelBytes};
  Sums<kColumns> of_scoring_;  // grad.q or grad.k, but for the scale
  Sums<kColumns> of_values_;
  float slope_terms_[2] = {};
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
