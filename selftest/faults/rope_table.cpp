#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kRopeScaling[] = {
    {"rope-scaling-ignored", "`scaling` is ignored", {scaling_ignored}},
    {"rope-attention-factor-ignored",
     "the attention factor is ignored",
     {attention_factor_ignored}},
    {"rope-attention-factor-on-cosines-only",
     "the sines lack the attention factor",
     {attention_factor_on_cosines_only}},
    {"rope-attention-factor-on-all-channels",
     "channels past rotary_dim get the attention factor too",
     {attention_factor_on_all_channels}},
    {"rope-llama3-band-not-blended",
     "llama3 leaves the frequencies of its middle band as they are",
     {llama3_band_not_blended}},
    {"rope-llama3-factor-always-8",
     "llama3's factor is Llama 3.1's, whatever the case says",
     {llama3_factor_always_8}},
    {"rope-yarn-always-truncates", "yarn ignores truncate=false", {yarn_always_truncates}},
    {"rope-yarn-ramp-ends-early", "the end of yarn's ramp is rounded down", {yarn_ramp_ends_early}},
    {"rope-yarn-betas-ignored",
     "beta_fast and beta_slow are always 32 and 1",
     {yarn_betas_ignored}},
    {"rope-yarn-mscale-ignored", "mscale and mscale_all_dim are ignored", {yarn_mscale_ignored}},
    {"rope-longrope-switch-by-tokens",
     "longrope chooses its list by the tokens of the call, not by their positions",
     {longrope_switch_by_tokens}},
    {"rope-longrope-switch-early",
     "longrope takes long_factor already at the trained length",
     {longrope_switch_early}},
};

constexpr Entry kRopeTensors[] = {
    {"rope-inv-freq-ignored", "the frequencies come from the default base", {inv_freq_ignored}},
    {"rope-inv-freq-in-storage-type",
     "inv_freq is rounded to the storage type, as when a whole model is cast",
     {inv_freq_in_storage_type},
     {.types = Types::half}},
    {"rope-tables-of-first-item",
     "every batch item uses the first item's tables",
     {tables_of_first_item}},
    {"rope-tables-read-as-halves",
     "interleaved pairs read the first half of a full table",
     {tables_read_as_halves}},
    {"rope-offset-ignored-with-tables",
     "a table's rows are counted without position_offset",
     {offset_ignored_with_tables}},
};

constexpr Entry kRopeSections[] = {
    {"rope-first-axis-only", "every pair turns by the first axis of positions", {first_axis_only}},
    {"rope-sections-end-late", "each section takes a pair from the next", {sections_end_late}},
    {"rope-sections-always-contiguous",
     "interleaved sections are laid end to end",
     {sections_always_contiguous}},
    {"rope-interleaving-never-ends",
     "the last pairs go on taking turns, where they belong to the first axis",
     {interleaving_never_ends}},
    {"rope-sections-share-frequencies",
     "separate sections go on from the frequency of the one before",
     {sections_share_frequencies}},
    {"rope-offset-on-first-axis-only",
     "position_offset is added to the first axis alone",
     {offset_on_first_axis_only}},
};

constexpr Entry kScaledRopeBackward[] = {
    {"rope-backward-ignores-attention-factor",
     "grad.x lacks the attention factor",
     {backward_ignores_attention_factor}},
};

}  // namespace

std::vector<Group> rope_faults() {
  return {of_specialties("rope", "scaled RoPE", kRopeScaling),
          of_specialties("rope", "RoPE from tensors", kRopeTensors),
          of_specialties("rope", "RoPE on several axes", kRopeSections),
          of_specialties("rope", kBackward, kScaledRopeBackward)};
}

}  // namespace attncheck::faults
