#include "selftest/faults/stored.h"

namespace attncheck::faults {
namespace {

struct MisreadEntry {
  const char* name;
  const char* description;
  Misread misread;
  bool paged = false;
};

constexpr MisreadEntry kMisreads[] = {
    {"descales-exchanged", "k_descale and v_descale trade places", Misread::descales_exchanged},
    {"descale-shared", "k_descale is applied to v too", Misread::key_descale_for_values},
    {"descale-of-q-ignored", "q_descale is left out", Misread::query_descale_ignored},
    {"descale-of-v-ignored", "v_descale is left out", Misread::value_descale_ignored},
    {"descale-of-k-off", "k_descale is 2% too large", Misread::key_descale_off},
    {"descale-of-v-off", "v_descale is 2% too large", Misread::value_descale_off},
    {"descale-divides", "a descale is taken for its inverse", Misread::descale_divides},
    {"descale-in-bf16", "descales are rounded to bf16", Misread::descale_in_bf16},
    {"descale-first-entry", "only a descale's first entry is read", Misread::first_entry_for_all},
    {"descale-of-first-sequence", "every sequence reads the first row of a descale [N,Hkv]",
     Misread::descale_of_first_sequence},
    {"descale-of-first-head", "every head reads the first column of a descale [N,Hkv]",
     Misread::descale_of_first_head},
    {"descale-by-query-head", "q_descale [N,Hkv] is indexed by the query head",
     Misread::descale_by_query_head},
    {"descale-transposed", "a descale [N,Hkv] is read as [Hkv,N]",
     Misread::descale_heads_before_sequences},
    {"descale-of-tile-start", "16 tokens share the descale of their first",
     Misread::descale_of_tile_start},
    {"descale-partial-block", "a partial block takes the descale of the one before",
     Misread::partial_block_joins_previous},
    {"descale-of-first-channels", "a row has only the descale of its first channels",
     Misread::descale_of_first_channels},
    {"descale-by-logical-page", "a pool's descales are looked up without the page table",
     Misread::descale_by_logical_page, /*paged=*/true},
    {"descale-of-page-start", "a page's slots share the descale of its first",
     Misread::descale_of_page_start, /*paged=*/true},

    {"fp8-subnormals-flushed", "subnormal fp8 codes are read as 0",
     Misread::subnormal_codes_flushed},
    {"fp8-subnormals-normal", "subnormal fp8 codes get a leading 1",
     Misread::subnormal_codes_with_leading_one},
    {"e4m3-top-binade", "e4m3's codes from 256 on are infinite or NaN, as in IEEE formats",
     Misread::top_binade_is_special},
    {"fnuz-usual-bias", "fnuz codes are read with the bias of the usual types",
     Misread::fnuz_with_usual_bias},
    {"e5m2-as-e4m3", "an e5m2 cache is read as e4m3", Misread::e5m2_taken_as_e4m3},
    {"int8-unsigned", "int8 codes are widened without their sign", Misread::int8_unsigned},
    {"q4-neighbours", "a q4_0 byte is taken to hold neighbouring channels",
     Misread::q4_neighbours_in_a_byte},
    {"q4-twos-complement", "q4_0 codes are read as signed, and not as offset by 8",
     Misread::q4_twos_complement},
    {"q4-scale-unsigned", "the sign of a q4_0 scale is dropped", Misread::q4_scale_without_sign},
    {"block-scale-of-first", "a row has only the scale of its first block",
     Misread::scale_of_first_block},
    {"block-scale-flushed", "subnormal f16 block scales are read as 0",
     Misread::subnormal_block_scales_flushed},
    {"fp4-halves-exchanged", "even channels are read from the high half of a byte",
     Misread::fp4_halves_exchanged},
    {"fp4-subnormal-flushed", "the fp4 code of 0.5 is read as 0", Misread::fp4_half_taken_as_zero},
    {"mxfp4-bias", "mxfp4 scales are read with a bias of 128", Misread::mxfp4_bias_off},
    {"nvfp4-blocks-of-32", "nvfp4 is read with a scale for each 32 channels",
     Misread::nvfp4_blocks_of_32},

    {"latent-last-channels", "the values are taken from the end of a key",
     Misread::values_from_last_channels},
    {"latent-without-rope", "a key's channels past value_dim are left out of the score",
     Misread::scores_without_last_channels},
    {"latent-scale", "the default scale comes from value_dim", Misread::scale_from_value_dim},
    {"latent-cut-at-256", "only 256 channels of the values are summed", Misread::values_cut_at_256},
    {"latent-without-descale", "the values lack the keys' descale",
     Misread::latent_values_without_descale},
};

std::vector<DType> types_for(Misread misread) {
  switch (misread) {
    case Misread::query_descale_ignored:
    case Misread::descale_by_query_head:
      // An 8-bit q has no other storage type.
      return {DType::bf16};
    case Misread::descale_in_bf16:
      // In bf16 that is as much as the one rounding which a dequantized value may have.
      return {DType::f32, DType::f16};
    default:
      return {DType::f32, DType::f16, DType::bf16};
  }
}

}  // namespace

std::vector<FaultyKernel> stored_faults() {
  std::vector<FaultyKernel> kernels;
  for (const MisreadEntry& entry : kMisreads) {
    kernels.push_back(
        {.name = entry.name,
         .kind = "stored types",
         .description = entry.description,
         .variant = "softmax",
         .dtypes = types_for(entry.misread),
         .implementation = dequantizing_kernel({.name = entry.name, .summary = entry.description},
                                               {entry.misread, entry.paged}, {})});
  }
  return kernels;
}

std::vector<ImplementationPtr> stored_controls() {
  const auto control = [](const char* name, const char* summary, const char* contract,
                          Dequantizing how, const Quirks& quirks) {
    return dequantizing_kernel({.name = name,
                                .summary = summary,
                                .contract = Contract::parse(contract),
                                .keeps_promises = true},
                               how, quirks);
  };
  return {control("dequantized-narrow", "dequantized values and weights in the storage type",
                  "strict", {.narrows = true}, {.rounds_operands = true}),
          control("dequantized-pages",
                  "the same from pages, in splits and with every rounding of the fused contract",
                  "fused", {.paged = true, .narrows = true},
                  {.split_keys = 128,
                   .rounds_operands = true,
                   .rounds_query = true,
                   .rounds_summands = true})};
}

}  // namespace attncheck::faults
