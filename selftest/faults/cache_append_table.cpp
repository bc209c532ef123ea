#include "selftest/faults/cache_append.h"
#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

template <Slip slip>
constexpr Entry slipping(const char* name, const char* description, Conditions conditions = {}) {
  return {.name = name,
          .description = description,
          .conditions = conditions,
          .own_kernel = [](const Problem& problem, const TensorMap& outputs) {
            append_with(slip, problem, outputs);
          }};
}

constexpr Entry kCacheAppend[] = {
    slipping<Slip::negative_wraps>(
        "append-negative-slot-wraps",
        "a negative slot counts from the end of the pool, as an index does in Python"),
    slipping<Slip::negative_clamped>("append-negative-slot-clamped",
                                     "a negative slot is written to slot 0"),
    slipping<Slip::only_minus_one_skipped>("append-only-minus-one-skipped",
                                           "other negative slots than -1 are written"),
    slipping<Slip::stops_at_padding>("append-stops-at-padding",
                                     "the first negative slot ends the loop over tokens"),
    slipping<Slip::slot_zero_skipped>("append-slot-zero-skipped", "slot 0 is taken for padding"),
    slipping<Slip::offset_masked>("append-offset-masked",
                                  "the offset is slot & (S - 1), whatever S is"),
    slipping<Slip::page_size_assumed>("append-page-size-assumed",
                                      "slots are split into page and offset by 16, whatever S is"),
    slipping<Slip::page_kept_for_tile>("append-page-kept-for-tile",
                                       "16 tokens in a row are taken to share a page"),
    slipping<Slip::slot_in_16_bits>("append-slot-in-16-bits", "the slot is held in 16 bits"),
    slipping<Slip::page_in_16_bits>("append-page-in-16-bits", "the page is held in 16 bits"),
    slipping<Slip::slots_before_heads>("append-slots-before-heads",
                                       "a page is taken to be [S,Hkv,D]"),
    slipping<Slip::values_skipped>("append-values-skipped", "only the keys are written"),
    slipping<Slip::values_as_wide_as_keys>("append-values-as-wide-as-keys",
                                           "only the first D channels of a value are written"),
    slipping<Slip::channel_tail_dropped>("append-channel-tail-dropped",
                                         "channels past the last whole vector are not written"),
    slipping<Slip::store_spills>("append-store-spills",
                                 "the last vector is stored whole, into the next slot"),
    slipping<Slip::new_page_cleared>("append-new-page-cleared",
                                     "a token at offset 0 clears the rest of its page"),
    slipping<Slip::one_block_of_threads>("append-one-block-of-threads",
                                         "a token's elements past 1,024 are not written"),
    slipping<Slip::one_grid_of_tokens>("append-one-grid-of-tokens",
                                       "tokens past 65,535 are not written"),
    slipping<Slip::token_strides_ignored>("append-token-strides-ignored",
                                          "k and v are taken to be contiguous"),
    slipping<Slip::blended>(
        "append-blended",
        "a slot becomes 0 times its old contents plus the new, so stale NaN stays"),
    slipping<Slip::zero_added>("append-zero-added",
                               "a token is added to a cleared slot, which loses the sign of -0"),
    slipping<Slip::through_f16>("append-through-f16", "tokens pass through f16",
                                {.types = Types::wide_range}),
    slipping<Slip::stale_nan_rewritten>(
        "append-stale-nan-rewritten",
        "the whole pool is cast and cast back, which loses the payloads of NaN"),
};

}  // namespace

std::vector<Group> cache_append_faults() {
  return {{"cache_append", "cache writes", kCacheAppend}};
}

}  // namespace attncheck::faults
