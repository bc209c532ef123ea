#include "core/weighting.h"
#include "selftest/faults/table.h"
#include "selftest/faults/weighting.h"

namespace attncheck::faults {
namespace {

struct MisstepEntry {
  const char* name;
  const char* description;
  Misstep misstep;
};

constexpr MisstepEntry kSeededMissteps[] = {
    {"dropout-same-in-heads", "every head draws the same pattern", Misstep::heads_share_draws},
    {"dropout-same-in-group", "the heads of a group draw the same pattern",
     Misstep::group_shares_draws},
    {"dropout-same-in-items", "every batch item draws the same pattern",
     Misstep::items_share_draws},
    {"dropout-same-in-rows", "every query drops the same keys", Misstep::queries_share_draws},
    {"dropout-same-in-query-tiles", "the pattern repeats after 64 queries",
     Misstep::query_tiles_share_draws},
    {"dropout-same-in-key-tiles", "the pattern repeats after 128 keys",
     Misstep::key_tiles_share_draws},
    {"dropout-late-queries-wrap", "the pattern repeats after 2,048 queries",
     Misstep::late_queries_wrap},
    {"dropout-late-keys-wrap", "the pattern repeats after 2,048 keys", Misstep::late_keys_wrap},
    {"dropout-same-in-key-pairs", "two keys share one random number",
     Misstep::key_pairs_share_draws},
    {"dropout-same-in-sequences", "each packed sequence starts the counter anew",
     Misstep::sequences_share_draws},
    {"dropout-counter-wraps", "the counter is held in 16 bits", Misstep::counter_in_16_bits},
    {"dropout-head-stride-missing", "a head's number is added to the counter without its stride",
     Misstep::head_stride_missing},
    {"dropout-row-stride-from-queries", "the counter's rows are Lq apart, and not Lk",
     Misstep::row_stride_from_queries},
    {"dropout-symmetric", "the counter does not tell query from key", Misstep::counter_symmetric},
    {"dropout-seed-ignored", "every seed gives one pattern", Misstep::seed_ignored},
    {"dropout-seed-cut", "the seed is held in 16 bits", Misstep::seed_in_16_bits},
    {"dropout-seed-added", "the seed is added to the counter, and only shifts the pattern",
     Misstep::seed_added_to_counter},
    {"dropout-zero-seed-is-none", "the seed 0 leaves the generator unseeded",
     Misstep::zero_seed_is_none},
    {"dropout-generator-advances", "each call draws another pattern", Misstep::generator_advances},
    {"dropout-follows-data", "the pattern depends on the contents of q",
     Misstep::seed_mixed_with_data},
    {"dropout-rate-is-keep", "dropout_p is taken as the share to keep",
     Misstep::rate_is_share_to_keep},
    {"dropout-rate-too-high", "the rate is a tenth too high", Misstep::rate_a_tenth_too_high},
    {"dropout-rate-coarse", "the rate is a multiple of 1/16", Misstep::rate_in_4_bits},
    {"dropout-applied-twice", "a weight has to survive two draws", Misstep::dropped_twice},
    {"dropout-spares-partial-tile", "nothing is dropped after the last full tile of keys",
     Misstep::partial_tile_undropped},
    {"dropout-spares-one-query", "a single query drops nothing, and still has the gain",
     Misstep::one_query_undropped},
    {"dropout-spares-first-lane", "every eighth key is never dropped",
     Misstep::first_lane_undropped},
    {"dropout-loses-diagonal", "a query always drops its own key",
     Misstep::diagonal_always_dropped},
    {"dropout-without-gain", "kept weights are not divided by 1 - dropout_p", Misstep::no_gain},
    {"dropout-gain-twice", "both the weights and the output are divided", Misstep::gain_twice},
    {"dropout-gain-first-order", "the gain is 1 + dropout_p", Misstep::gain_to_first_order},
    {"dropout-gain-from-rate", "the gain is 1/dropout_p", Misstep::gain_from_rate},
    {"dropout-before-normalizing", "dropped keys are left out of the sum",
     Misstep::dropped_before_normalizing},
    {"dropout-in-lse", "dropped keys are left out of lse", Misstep::dropped_from_lse},
    {"dropout-on-output", "elements of out are dropped in place of weights",
     Misstep::output_dropped},
    {"backward-dropout-other-seed", "the backward pass draws another pattern",
     Misstep::backward_other_seed},
    {"backward-dropout-transposed", "the backward pass exchanges query and key in the counter",
     Misstep::backward_counter_transposed},
    {"backward-dropout-of-group", "the backward pass draws one pattern for a group of heads",
     Misstep::backward_draws_of_group},
    {"backward-without-dropout", "the backward pass drops nothing",
     Misstep::backward_without_dropout},
    {"backward-grad-v-without-gain", "grad.v is not divided by 1 - dropout_p",
     Misstep::grad_v_without_gain},
    {"backward-weights-without-gain", "the weights' gradients are not divided by 1 - dropout_p",
     Misstep::grad_weight_without_gain},
    {"backward-weights-undropped", "a dropped weight keeps its gradient",
     Misstep::grad_weight_undropped},
    {"backward-mean-without-gain", "the mean of the weights' gradients lacks the gain",
     Misstep::mean_without_gain},
    {"backward-dropped-scores-skipped", "a dropped key's score gets no gradient through the sum",
     Misstep::dropped_scores_get_nothing},
};

constexpr MisstepEntry kPagedMissteps[] = {
    {"dropout-same-in-pages", "the counter follows a key's slot in its page",
     Misstep::pages_share_draws},
};

constexpr MisstepEntry kKeepMissteps[] = {
    {"keep-inverted", "true in keep drops a weight", Misstep::keep_inverted},
    {"keep-of-first-head", "every head reads the first one's keep", Misstep::keep_of_first_head},
    {"keep-of-first-item", "every batch item reads the first one's keep",
     Misstep::keep_of_first_item},
    {"keep-without-key-offset", "every packed sequence reads keep from its first column",
     Misstep::keep_without_key_offset},
};

constexpr MisstepEntry kSigmoidMissteps[] = {
    {"sigmoid-normalized", "the sigmoids are divided by their sum", Misstep::sigmoids_normalized},
    {"sigmoid-hidden-keys-half", "a future key's score is set to 0, which weighs a half",
     Misstep::hidden_keys_weigh_half},
    {"sigmoid-bias-left-out", "the bias is not added before the sigmoid", Misstep::bias_left_out},
    {"sigmoid-own-length-bias", "the kernel subtracts ln Lk by itself", Misstep::length_bias_added},
    {"sigmoid-maximum-subtracted", "the row's maximum is subtracted, as in a softmax",
     Misstep::maximum_subtracted},
    {"sigmoid-overflows", "exp(s)/(1 + exp(s)) is NaN for a high score",
     Misstep::exponential_overflows},
    {"sigmoid-scores-clamped", "scores are clamped to -8 and 8", Misstep::scores_clamped},
    {"sigmoid-in-base-2", "exp2 is used without log2(e)", Misstep::base_2_without_log2e},
    {"sigmoid-tanh-not-halved", "the weight is (1 + tanh(s))/2", Misstep::tanh_not_halved},
    {"backward-sigmoid-slope", "the slope is w, and not w(1 - w)", Misstep::slope_is_weight},
    {"backward-sigmoid-overflows", "the slope is NaN for a low score", Misstep::slope_overflows},
    {"backward-sigmoid-mean", "softmax's mean is subtracted from the weights' gradients",
     Misstep::mean_subtracted_from_sigmoid},
};

void add_missteps(std::span<const MisstepEntry> entries, const char* kind, const Names& asks_for,
                  std::vector<FaultyKernel>& kernels) {
  for (const MisstepEntry& entry : entries) {
    const bool backward = is_in_backward(entry.misstep);
    const Traits traits{.name = entry.name, .summary = entry.description, .asks_for = asks_for};
    kernels.push_back({.name = entry.name,
                       .kind = backward ? kBackward : kind,
                       .description = entry.description,
                       .variant = "softmax",
                       .dtypes = {DType::f32, DType::f16, DType::bf16},
                       .implementation = weighting_kernel(traits, {entry.misstep}, {}, backward)});
  }
}

}  // namespace

std::vector<FaultyKernel> weighting_faults() {
  std::vector<FaultyKernel> kernels;
  add_missteps(kSeededMissteps, "dropout", {kDropoutSeed}, kernels);
  add_missteps(kPagedMissteps, "dropout", {kDropoutSeed, "block_table"}, kernels);
  add_missteps(kKeepMissteps, "dropout", {kKeep}, kernels);
  add_missteps(kSigmoidMissteps, "sigmoid", {kWeight}, kernels);
  return kernels;
}

std::vector<ImplementationPtr> weighting_controls() {
  const auto traits = [](const char* name, const char* summary, const char* contract,
                         const Names& asks_for) {
    return Traits{.name = name,
                  .summary = summary,
                  .contract = Contract::parse(contract),
                  .keeps_promises = true,
                  .asks_for = asks_for};
  };
  const Quirks operands = {.rounds_operands = true};
  const Quirks eager = {.rounds_operands = true, .rounds_intermediates = true};
  return {
      weighting_kernel(traits("dropout-by-bytes",
                              "dropout from random bytes, with rounded weights and the gain last",
                              "strict", {kDropoutSeed}),
                       {.generator = Generator::byte_threshold}, operands,
                       /*differentiates=*/false),
      weighting_kernel(traits("dropout-eager", "dropout from one stream, with every step rounded",
                              "eager", {kDropoutSeed}),
                       {.generator = Generator::stream}, eager, /*differentiates=*/false),
      weighting_kernel(traits("dropout-in-pages", "dropout on a paged cache, with the gain first",
                              "strict", {kDropoutSeed, "block_table"}),
                       {.gain_first = true}, operands, /*differentiates=*/false),
      weighting_kernel(traits("dropout-backward", "gradients under a pattern that is drawn again",
                              "strict", {kDropoutSeed}),
                       {.gain_first = true}, operands, /*differentiates=*/true),
      weighting_kernel(
          traits("keep-backward", "gradients under a given pattern, with weights summed as rounded",
                 "fused", {kKeep}),
          {}, {.rounds_operands = true, .rounds_summands = true}, /*differentiates=*/true),
      weighting_kernel(
          traits("sigmoid-by-tanh", "sigmoids from an approximate tanh, with q scaled first",
                 "fused", {kWeight}),
          {.by_tanh = true},
          {.rounds_operands = true, .rounds_query = true, .approximate_tanh = true},
          /*differentiates=*/false),
      weighting_kernel(
          traits("sigmoid-eager", "sigmoids with every step rounded", "eager", {kWeight}), {},
          eager, /*differentiates=*/false),
      weighting_kernel(traits("sigmoid-backward", "gradients with slopes from the rounded sigmoids",
                              "strict", {kWeight}),
                       {}, operands, /*differentiates=*/true),
  };
}

}  // namespace attncheck::faults
