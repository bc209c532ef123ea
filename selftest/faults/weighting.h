// Kernels with dropout and with sigmoid weights.
#pragma once

#include <vector>

#include "selftest/faults/catalogue.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

enum class Misstep {
  none,
  // In the counter from which a weight's random number comes.
  heads_share_draws,
  group_shares_draws,
  items_share_draws,
  queries_share_draws,
  query_tiles_share_draws,
  key_tiles_share_draws,
  late_queries_wrap,
  late_keys_wrap,
  key_pairs_share_draws,
  sequences_share_draws,
  pages_share_draws,
  counter_in_16_bits,
  head_stride_missing,
  row_stride_from_queries,
  counter_symmetric,
  // In the seed.
  seed_ignored,
  seed_in_16_bits,
  seed_added_to_counter,
  zero_seed_is_none,
  generator_advances,
  seed_mixed_with_data,
  // In the rate.
  rate_is_share_to_keep,
  rate_a_tenth_too_high,
  rate_in_4_bits,
  dropped_twice,
  partial_tile_undropped,
  one_query_undropped,
  first_lane_undropped,
  diagonal_always_dropped,
  // In following `keep`.
  keep_inverted,
  keep_of_first_head,
  keep_of_first_item,
  keep_without_key_offset,
  // In what a pattern does.
  no_gain,
  gain_twice,
  gain_to_first_order,
  gain_from_rate,
  dropped_before_normalizing,
  dropped_from_lse,
  output_dropped,
  // In the sigmoid.
  sigmoids_normalized,
  hidden_keys_weigh_half,
  bias_left_out,
  length_bias_added,
  maximum_subtracted,
  exponential_overflows,
  scores_clamped,
  base_2_without_log2e,
  tanh_not_halved,
  // In the backward pass, which all from here on are.
  backward_other_seed,
  backward_counter_transposed,
  backward_draws_of_group,
  backward_without_dropout,
  grad_v_without_gain,
  grad_weight_without_gain,
  grad_weight_undropped,
  mean_without_gain,
  dropped_scores_get_nothing,
  slope_is_weight,
  slope_overflows,
  mean_subtracted_from_sigmoid,
};

inline bool is_in_backward(Misstep misstep) {
  return misstep >= Misstep::backward_other_seed;
}

enum class Generator {
  counter,         // a hash of the seed and the weight's place
  byte_threshold,  // the same, cut to a byte, as in FlashAttention
  stream           // one Mersenne Twister for all weights in turn, as in PyTorch on the CPU
};

struct Weighting {
  Misstep misstep = Misstep::none;
  Generator generator = Generator::counter;
  bool gain_first = false;  // each weight is multiplied before it is rounded, and not their sum
  bool by_tanh = false;     // sigmoid(s) is (1 + tanh(s/2))/2
};

// [B,Hq,Lq,Lk] for a plain problem with dropout: its own `keep` as the kernel reads it, or else
// what the kernel draws. `page_size` is that of the form in which the kernel got it.
Tensor pattern_for(const Problem& plain, const Weighting& weighting, int64_t page_size);

// It has what `traits.asks_for` names of `weight`, dropout_seed, `keep` and block_table.
ImplementationPtr weighting_kernel(Traits traits, const Weighting& weighting, const Quirks& quirks,
                                   bool differentiates);

std::vector<FaultyKernel> weighting_faults();
std::vector<ImplementationPtr> weighting_controls();

}  // namespace attncheck::faults
