// The delta rule's walk along the sequence, on tensor cores. For each chunk, from the operands that
// delta_operands.h leaves:
//
//   U = T·β(V − K~·S)        out = Q~·S + upto(Q·K~ᵀ)·U        S ← S~ + K~ᵀ·U
//
// Everything here is transposed. A warp then holds 16 columns of the state as rows of sums, and
// each result is the left operand of the next product. Neither S nor U ever leaves the registers.
#pragma once

#include "optimized/cuda/kernels/delta_chunk.h"
#include "optimized/cuda/kernels/panels.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// A block takes 64 columns of one query head's output. Heads that share a state each work it out.
template <DType kType, int kDepth>
class MmaDeltaScan {
  static constexpr int kChunk = mma_chunk(kDepth);

  using KeyPanel = Panel<kChunk, kDepth>;
  using ValuePanel = Panel<kChunk, kTile>;
  using MixerPanel = Panel<kChunk, kChunk>;
  using Factors = Shared<float, kChunk + kDepth>;
  using ByToken = Sums<kChunk>;

  // One chunk in shared memory. The next is fetched meanwhile, into a second.
  struct Stage {
    static constexpr int kKeysAt = KeyPanel::kBytes;
    static constexpr int kValuesAt = kKeysAt + kKeyParts * KeyPanel::kBytes;
    static constexpr int kMixersAt = kValuesAt + ValuePanel::kBytes;
    static constexpr int kFactorsAt = kMixersAt + (1 + kInverseParts) * MixerPanel::kBytes;
    static constexpr int kBytes = kFactorsAt + Factors::kBytes;

    int offset;
    int tokens;

    ATTNCHECK_DEVICE KeyPanel queries() const { return KeyPanel(offset); }
    ATTNCHECK_DEVICE KeyPanel keys(int plane) const {
      return KeyPanel(offset + kKeysAt + plane * KeyPanel::kBytes);
    }
    ATTNCHECK_DEVICE ValuePanel values() const { return ValuePanel(offset + kValuesAt); }
    ATTNCHECK_DEVICE MixerPanel weights() const { return MixerPanel(offset + kMixersAt); }
    ATTNCHECK_DEVICE MixerPanel inverse(int part) const {
      return MixerPanel(offset + kMixersAt + (1 + part) * MixerPanel::kBytes);
    }
    ATTNCHECK_DEVICE Factors factors() const { return Factors(offset + kFactorsAt); }
  };

 public:
  static constexpr int kResidentBlocks = 2;
  static constexpr int kSharedBytes = 2 * Stage::kBytes;

  static int64_t blocks(const MmaDelta& m) {
    return m.rule.heads * m.rule.group * ceil_div(m.rule.value_depth, kTile);
  }

  ATTNCHECK_DEVICE static void run(const MmaDelta& m, int64_t block) {
    MmaDeltaScan(m, block).scan();
  }

 private:
  ATTNCHECK_DEVICE MmaDeltaScan(const MmaDelta& m, int64_t block) : m_(m), p_(m.rule) {
    column_ = peel(block, ceil_div(p_.value_depth, kTile)) * kTile;
    reader_ = peel(block, p_.group);
    head_ = block;
  }

  ATTNCHECK_DEVICE int depth() const { return static_cast<int>(p_.depth); }
  ATTNCHECK_DEVICE int columns() const { return clip(p_.value_depth - column_, kTile); }
  ATTNCHECK_DEVICE bool corrects() const { return exists(p_.beta); }

  ATTNCHECK_DEVICE static Stage stage_of(const DeltaChunk& chunk) {
    return {static_cast<int>(chunk.index & 1) * Stage::kBytes, chunk.tokens()};
  }

  // Whether it stays finite as an operand. One that does not would get past the zeros that keep it
  // from earlier tokens.
  ATTNCHECK_DEVICE static bool is_tame(float x) {
    return fabsf(x) <= (kType == DType::f16 ? 0x1.ffcp15F : 0x1.fep127F);
  }

  ATTNCHECK_DEVICE void fetch(const DeltaChunk& chunk) const {
    const Stage stage = stage_of(chunk);
    const int tokens = stage.tokens;
    fetch_window(stage.queries(), rows_of(m_.queries, p_.depth, chunk.first_row(reader_), tokens));
    ATTNCHECK_KEEP_LOOP
    for (int plane = 0; plane < key_planes(corrects()); ++plane) {
      const int64_t row = plane * p_.heads * p_.length + chunk.first_token();
      fetch_window(stage.keys(plane), rows_of(m_.keys, p_.depth, row, tokens));
    }
    fetch_window(stage.values(), chunk.window(p_.v, p_.value_depth, column_));
    const auto mixer = [&](int64_t index) {
      const int64_t row = (chunk.record() * (p_.group + kInverseParts) + index) * kChunk;
      return rows_of(m_.mixers, kChunk, row, tokens);
    };
    fetch_window(stage.weights(), mixer(reader_));
    ATTNCHECK_KEEP_LOOP
    for (int part = 0; part < kInverseParts && corrects(); ++part) {
      fetch_window(stage.inverse(part), mixer(p_.group + part));
    }
    if (const int first = 4 * fresh_thread_index(); first < kChunk + depth()) {
      const int64_t index = chunk.record() * (kChunk + p_.depth) + first;
      copy_async(stage.factors().at(first, 0, 4), address<float>(m_.factors, index, 4), false);
    }
  }

  // Calls visit(sum, its index in state_s or final_s).
  template <class Visit>
  ATTNCHECK_DEVICE void each_of_state(Visit visit) {
    int64_t index =
        (head_ * p_.depth + TileSums::first_column()) * p_.value_depth + column_ + tile_row(0);
    const bool has_upper = tile_row(0) < columns();
    const bool has_lower = tile_row(1) < columns();
    ATTNCHECK_UNROLL
    for (int g = 0; g < Sums<kDepth>::kGroups; ++g) {
      if (8 * g >= depth() || !has_upper) {
        return;
      }
      visit(state_.group[g][0], index);
      visit(state_.group[g][1], index + p_.value_depth);
      if (has_lower) {
        visit(state_.group[g][2], index + 8);
        visit(state_.group[g][3], index + 8 + p_.value_depth);
      }
      index += 8 * p_.value_depth;
    }
  }

  // Calls visit(index among the sums, token, value).
  template <class Visit>
  ATTNCHECK_DEVICE static void each_value(const Stage& stage, Visit visit) {
    const ValuePanel values = stage.values();
    const FreshCorner corner;
    ATTNCHECK_UNROLL
    for (int i = 0; i < ByToken::kCount; ++i) {
      const int token = corner.column + ByToken::column_of(i);
      const int column = corner.warp * kStep + corner.row + 8 * ByToken::half_of(i);
      if (token < stage.tokens) {
        visit(i, token, widen<kType>(*values.at(token, column)));
      }
    }
  }

  // `known` is K~·S.
  ATTNCHECK_DEVICE static void solve_updates(const Stage& stage, const ByToken& known,
                                             ByToken& updates) {
    const Factors betas = stage.factors();
    ByToken errors;
    each_value(stage, [&](int i, int token, float value) {
      const float error = *betas.at(token) * (value - known.at(i));
      errors.at(i) = is_tame(error) ? error : 0;
      updates.at(i) = is_tame(error) ? 0 : NAN;
    });
    ATTNCHECK_UNROLL
    for (int part = kInverseParts - 1; part >= 0; --part) {
      multiply_rounded<kType, Sum::over_columns>(updates, errors, stage.inverse(part),
                                                 {stage.tokens, stage.tokens});
    }
    finish_products();
  }

  // `answers` comes as Q~·S. A column is NaN from its first update on that is not tame.
  ATTNCHECK_DEVICE void answer(const DeltaChunk& chunk, ByToken& answers, ByToken updates) const {
    const Stage stage = stage_of(chunk);
    float spoiled[2] = {};  // tokens at the chunk's end
    ATTNCHECK_UNROLL
    for (int half = 0; half < 2; ++half) {
      updates.each(half, [&](int token, float& update) {
        spoiled[half] = is_tame(update) ? spoiled[half] : fmaxf(spoiled[half], kChunk - token);
        update = is_tame(update) ? update : 0;
      });
      spoiled[half] = max_across(kQuad, spoiled[half]);
    }
    multiply_rounded<kType, Sum::over_columns>(answers, updates, stage.weights(),
                                               {stage.tokens, stage.tokens});
    finish_products();
    const Window out = chunk.of_reader(p_.out, reader_, p_.value_depth, column_);
    const FreshCorner corner;
    ATTNCHECK_UNROLL
    for (int i = 0; i < ByToken::kCount; ++i) {
      const int half = ByToken::half_of(i);
      const int token = corner.column + ByToken::column_of(i);
      const int column = corner.warp * kStep + corner.row + 8 * half;
      if (token < out.rows && column < out.columns) {
        const float result = kChunk - token > spoiled[half] ? p_.scale * answers.at(i) : NAN;
        *address<uint16_t>(out.array, out.index(token, column)) =
            static_cast<uint16_t>(pack<kType>(without_negative_zero(result), 0));
      }
    }
  }

  // Without beta, a term of the state may not be rounded. The decayed keys then come as three parts
  // in bf16, and a value in f16 is two. Tensor cores truncate, so the small products go first.
  ATTNCHECK_DEVICE static void add_exact_terms(const Stage& stage, const ByToken& values,
                                               const Strip& strip, TileSums& sums) {
    if constexpr (kType == DType::f16) {
      ByToken rests;
      ATTNCHECK_UNROLL
      for (int i = 0; i < ByToken::kCount; ++i) {
        const auto leading = static_cast<uint16_t>(pack<DType::bf16>(values.at(i), 0));
        rests.at(i) = values.at(i) - widen<DType::bf16>(leading);
      }
      // With the keys' last part, they would add less than f32 holds.
      ATTNCHECK_KEEP_LOOP
      for (int part = kKeyParts - 2; part >= 0; --part) {
        multiply_rounded<DType::bf16, Sum::over_rows>(sums, rests, stage.keys(part), strip);
      }
    }
    ATTNCHECK_KEEP_LOOP
    for (int part = kKeyParts - 1; part >= 0; --part) {
      multiply_rounded<DType::bf16, Sum::over_rows>(sums, values, stage.keys(part), strip);
    }
  }

  // Summing the chunk by itself first keeps small terms from vanishing against a large state.
  ATTNCHECK_DEVICE void advance(const Stage& stage, const ByToken& updates) {
    const Factors factors = stage.factors();
    ATTNCHECK_UNROLL
    for (int first = 0; first < kDepth; first += kTile) {
      if (first >= depth()) {
        continue;
      }
      const Strip strip{depth() - first, stage.tokens, first};
      TileSums added;
      if (corrects()) {
        multiply_rounded<kType, Sum::over_rows>(added, updates, stage.keys(0), strip);
      } else {
        add_exact_terms(stage, updates, strip, added);
      }
      finish_products();
      ATTNCHECK_UNROLL
      for (int g = 0; g < TileSums::kGroups; ++g) {
        if (8 * g < strip.columns) {
          const int place = kChunk + first + 8 * g + TileSums::first_column();
          const auto decays = view_as<Vector<float, 2>>(factors.at(place, 0, 2));
          float(&sums)[4] = state_.group[first / 8 + g];
          ATTNCHECK_UNROLL
          for (int i = 0; i < 4; ++i) {
            sums[i] = decays.at[i % 2] * sums[i] + added.group[g][i];
          }
        }
      }
    }
  }

  ATTNCHECK_DEVICE void take_chunk(const DeltaChunk& chunk) {
    const Stage stage = stage_of(chunk);
    const Strip reading{stage.tokens, depth()};
    ByToken answers;
    ByToken updates;
    multiply_rounded<kType, Sum::over_columns>(answers, state_, stage.queries(), reading);
    if (corrects()) {
      ByToken known;
      multiply_rounded<kType, Sum::over_columns>(known, state_, stage.keys(1), reading);
      finish_products();
      solve_updates(stage, known, updates);
    } else {
      finish_products();
      each_value(stage, [&](int i, int, float value) { updates.at(i) = value; });
    }
    answer(chunk, answers, updates);
    advance(stage, updates);
  }

  ATTNCHECK_DEVICE void scan() {
    if (p_.chunks > 0) {
      fetch({p_, head_, 0});
    }
    if (exists(p_.state_s)) {
      each_of_state([&](float& sum, int64_t index) { sum = *address<float>(p_.state_s, index); });
    }
    for (int64_t index = 0; index < p_.chunks; ++index) {
      wait_for_copies();
      sync_block();  // this chunk has come, and every warp is done with the one before
      if (index + 1 < p_.chunks) {
        fetch({p_, head_, index + 1});
      }
      if (warp_index() * kStep < columns()) {
        take_chunk({p_, head_, index});
      }
    }
    if (reader_ == 0) {
      each_of_state([&](float sum, int64_t index) { *address<float>(p_.final_s, index) = sum; });
    }
  }

  const MmaDelta& m_;
  const GatedDelta& p_;
  int64_t column_;
  int64_t reader_;
  int64_t head_;
  Sums<kDepth> state_;
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
