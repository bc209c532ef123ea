// The controls and faults of the contracts that quantize inside.
#include "selftest/faults/quantizing.h"

namespace attncheck::faults::quantizing {
namespace {

constexpr Scheme kHopper = {.q = {Code::e4m3},
                            .k = {Code::e4m3},
                            .v = {Code::e4m3},
                            .weights = Code::e4m3,
                            .prescale = 256,
                            .sums = Fp8Sums::unflushed,
                            .reversed_tiles = true};

constexpr Scheme kSage = {.q = {Code::int8, Sharing::rows, 128},
                          .k = {Code::int8, Sharing::rows, 64},
                          .v = {Code::f16},
                          .smooths_keys = true,
                          .weights = Code::f16,
                          .tile_keys = 64};

constexpr Scheme kSageOnHopper = {.q = {Code::int8, Sharing::rows, 64},
                                  .k = {Code::int8, Sharing::rows, 128},
                                  .v = {Code::e4m3, Sharing::channel},
                                  .smooths_keys = true,
                                  .weights = Code::e4m3,
                                  .prescale = 448,
                                  .sums = Fp8Sums::flushed};

constexpr Scheme kGgml = {.q = {Code::q8_0}};

constexpr InputScheme kWholeE4m3 = {Code::e4m3, Sharing::tensor};

constexpr const char* kSageContract = "q=int8,k=int8,v=f16,weights=f16";

struct SchemeEntry {
  const char* name;
  const char* description;
  const char* contract;
  Scheme scheme;
};

template <class Member>
constexpr Scheme changed(Scheme scheme, Member Scheme::*member,
                         std::type_identity_t<Member> value) {
  scheme.*member = value;
  return scheme;
}

constexpr Scheme slipping(const Scheme& scheme, Slip slip) {
  return changed(scheme, &Scheme::slip, slip);
}

constexpr SchemeEntry kControls[] = {
    {"fp8-hopper",
     "e4m3 with a scale for each head, weights times 256, and one short accumulator for a row",
     "fp8", kHopper},
    {"fp8-flushed",
     "e4m3 with a power of two for each tensor, weights times 448, and a flush every 128 products",
     "fp8,sums=flushed",
     {.q = kWholeE4m3,
      .k = kWholeE4m3,
      .v = kWholeE4m3,
      .scaling = Scaling::power_of_two,
      .weights = Code::e4m3,
      .prescale = 448,
      .sums = Fp8Sums::flushed}},
    {"fp8-cast",
     "plain casts to e4m3, of the weights too, which are summed as rounded",
     "fp8,sums=f32,unscaled,prescale=1,rounded-sum",
     {.q = kWholeE4m3,
      .k = kWholeE4m3,
      .v = kWholeE4m3,
      .scaling = Scaling::none,
      .weights = Code::e4m3,
      .sums_rounded_weights = true}},
    {"fp8-weights",
     "only the weights are rounded to e4m3, after they are divided by their sum",
     "weights=e4m3,normalized-weights",
     {.weights = Code::e4m3, .prescale = 256, .normalizes_weights = true}},
    {"int8-f16", "int8 scores from a smoothed k, with f16 weights and values", kSageContract,
     kSage},
    {"int8-fp8", "the same with e4m3 weights, and e4m3 values with a scale for each channel",
     "int8", kSageOnHopper},
    {"q8-query", "q is rounded to q8_0, as ggml does for a quantized cache", "q=q8_0", kGgml},
};

constexpr SchemeEntry kBugs[] = {
    {"fp8-key-dropped", "one key is dropped from rows of 4,096 or more", "fp8",
     slipping(kHopper, Slip::key_dropped)},
    {"fp8-last-key-dropped", "the last key is dropped from rows of 4,096 or more", "fp8",
     slipping(kHopper, Slip::last_key_dropped)},
    {"fp8-q-descale-low", "q's descale is 2% low", "fp8",
     slipping(kHopper, Slip::query_descale_low)},
    {"fp8-k-descale-high", "k's descale is 2% high", "fp8",
     slipping(kHopper, Slip::key_descale_high)},
    {"fp8-v-descale-high", "v's descale is 2% high", "fp8",
     slipping(kHopper, Slip::value_descale_high)},
    {"fp8-v-descale-low", "v's descale is 2% low", "fp8",
     slipping(kHopper, Slip::value_descale_low)},
    {"fp8-k-descale-of-first-head", "every head takes the first one's descale of k", "fp8",
     slipping(kHopper, Slip::key_descale_of_first_head)},
    {"fp8-v-descale-of-first-item", "every batch item takes the first one's descale of v", "fp8",
     slipping(kHopper, Slip::value_descale_of_first_item)},
    {"fp8-descales-swapped", "the descales of k and v trade places", "fp8",
     slipping(kHopper, Slip::descales_swapped)},
    {"fp8-descale-after-softcap", "the softcap acts on the codes' product", "fp8",
     slipping(kHopper, Slip::descale_after_softcap)},
    {"fp8-prescale-in-lse", "lse keeps the weights' factor of 256", "fp8",
     slipping(kHopper, Slip::prescale_left_in_lse)},
    {"fp8-prescale-saturates", "weights are multiplied by 512, and saturate at 448", "fp8",
     changed(kHopper, &Scheme::prescale, 512)},
    {"int8-key-dropped", "one key is dropped from rows of 4,096 or more", "int8",
     slipping(kSageOnHopper, Slip::key_dropped)},
    {"int8-k-descale-high", "k's descale is 2% high", "int8",
     slipping(kSageOnHopper, Slip::key_descale_high)},
    {"int8-mean-left-out-of-lse", "lse is that of the smoothed keys", "int8",
     slipping(kSageOnHopper, Slip::mean_left_out_of_lse)},
    {"int8-scale-of-previous-block", "a block of keys takes the scale of the one before", "int8",
     slipping(kSageOnHopper, Slip::key_scale_of_previous_block)},
    {"int8-descale-by-128", "codes are made with 127 steps and read back with 128", "int8",
     slipping(kSageOnHopper, Slip::descale_by_128)},
    {"int8-code-wraps", "a block's largest value becomes 128, which wraps", "int8",
     slipping(kSageOnHopper, Slip::code_128_wraps)},
    {"q8-first-scale-for-all", "every block of a query takes the first one's scale", "q=q8_0",
     slipping(kGgml, Slip::first_q8_scale_for_all)},
};

// These round more than they claim.
constexpr SchemeEntry kRoundings[] = {
    {"fp8-weights-undeclared",
     "weights are rounded to e4m3 under the default contract",
     "fused",
     {.weights = Code::e4m3, .prescale = 256}},
    {"fp8-no-prescale", "weights are rounded as they are", "fp8",
     changed(kHopper, &Scheme::prescale, 1)},
    {"fp8-weights-truncated", "weights are truncated to e4m3", "fp8",
     slipping(kHopper, Slip::weights_truncated)},
    {"fp8-weights-in-e5m2", "weights are rounded to e5m2", "fp8",
     changed(kHopper, &Scheme::weights, Code::e5m2)},
    {"fp8-flush-missing", "the short accumulator is never flushed", "fp8,sums=flushed", kHopper},
    {"int8-unsmoothed", "k keeps its mean", kSageContract,
     changed(kSage, &Scheme::smooths_keys, false)},
    {"int8-truncated", "q and k are truncated to int8", kSageContract,
     slipping(kSage, Slip::inputs_truncated)},
    {"q8-truncated", "q is truncated to q8_0", "q=q8_0", slipping(kGgml, Slip::inputs_truncated)},
};

ImplementationPtr kernel_for(const SchemeEntry& entry) {
  return kernel_with({.name = entry.name,
                      .summary = entry.description,
                      .contract = Contract::parse(entry.contract)},
                     entry.scheme);
}

void add_faults(std::span<const SchemeEntry> entries, const char* kind,
                std::vector<FaultyKernel>& kernels) {
  for (const SchemeEntry& entry : entries) {
    // ggml's q is f32. Of the others' types, bf16 leaves a fault the most room.
    const DType dtype = entry.scheme.q.code == Code::q8_0 ? DType::f32 : DType::bf16;
    kernels.push_back({.name = entry.name,
                       .kind = kind,
                       .description = entry.description,
                       .variant = "softmax",
                       .dtypes = {dtype},
                       .implementation = kernel_for(entry)});
  }
}

}  // namespace

std::vector<FaultyKernel> planted_faults() {
  std::vector<FaultyKernel> kernels;
  add_faults(kBugs, "quantizing", kernels);
  add_faults(kRoundings, "precision", kernels);
  return kernels;
}

std::vector<ImplementationPtr> controls() {
  std::vector<ImplementationPtr> all;
  for (const SchemeEntry& entry : kControls) {
    all.push_back(kernel_for(entry));
  }
  return all;
}

}  // namespace attncheck::faults::quantizing
