#include <cmath>

#include "core/stored/formats.h"
#include "core/stored/names.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

// A design whose slots do not fit the pool that --dim allows is refused, and so left out.
void draw_cache_append(Sketch& sketch) {
  sketch.settle("Hkv", 2);
  sketch.settle("Dv", sketch.settle("D", 8));
  const int64_t page_size = sketch.settle("S", 4);
  const int64_t tokens = sketch.settle("T", 6);
  sketch.settle("P", tokens / page_size + 3);
  sketch.add("k", {"T", "Hkv", "D"});
  sketch.add("v", {"T", "Hkv", "Dv"});
  sketch.add("k_cache", {"P", "Hkv", "S", "D"}, normal(10, 100));
  sketch.add("v_cache", {"P", "Hkv", "S", "Dv"}, normal(10, 100));
  sketch.add_optional("slot_mapping", {"T"}, TensorRole::index);
}

// Token t goes to slot first + step·t, except that `padding` stands at every third token.
Choice slots_from(double first, double step, double padding = 0) {
  return {"slot_mapping", [=](const Place& at) {
            return padding < 0 && at[-1] % 3 == 1 ? padding : first + step * at[-1];
          }};
}

// Ties and their neighbours in every binade of f16, with both signs.
double every_binade(const Place& at) {
  const double size =
      std::ldexp(1 + static_cast<double>(at[-1] % 32) / 32, static_cast<int>(at[-3] % 40) - 24);
  return at[-2] % 2 == 0 ? size : -size;
}

}  // namespace

void quantize_pools(Case& drawn, const Names& always, const TypesByName& types) {
  for (const auto& [tokens, descale] : {std::pair("k", 0.0371), std::pair("v", 3.3)}) {
    const auto asked = types.find(std::string(tokens) + "_cache");
    if (asked == types.end() || !is_quantized(asked->second)) {
      continue;
    }
    Tensor& pool = drawn.inputs.at(asked->first);
    std::vector<double> codes = pool.values();
    for (double& code : codes) {
      code = stored_format(asked->second).nearest_code(code);
    }
    pool = Tensor::from_values(asked->second, pool.shape(), codes);
    if (contains(always, descale_of(tokens))) {
      drawn.inputs[descale_of(tokens)] = Tensor::from_values(DType::f32, {1}, std::vector{descale});
    }
  }
}

Family cache_append_family() {
  const Choice in_order = slots_from(0, 1);
  const Choice backwards = {
      "slot_mapping", [](const Place& at) { return static_cast<double>(at.size(-1) - at[-1]); }};
  const auto odd_channels = [](const Pattern& usual, double value) {
    return except(usual, value, [](const Place& at) { return at[-1] % 2 == 1; });
  };
  return {
      "cache_append",
      "",
      draw_cache_append,
      {{"in-order", "any gross error, or slot 0 taken for padding", "", {in_order}},
       {"one-token", "a decode step", "T=1", {slots_from(2, 1)}},
       {"no-tokens", "a launch with an empty grid", "T=0", {in_order}},
       {"backwards", "slots taken to be consecutive", "T=19", {backwards}},
       {"padding", "a slot of -1 that is written, or ends the loop", "", {slots_from(1, 1, -1)}},
       {"other-padding", "only -1 taken for padding", "", {slots_from(1, 1, -3)}},
       {"all-padding", "a slot of -1 that is written", "", {{"slot_mapping", all(-1)}}},
       {"odd-page", "an offset taken with a bit mask", "S=3 T=8", {in_order}},
       {"page-of-16", "the wrong page past a border", "S=16 T=18", {slots_from(1, 1)}},
       {"page-of-one", "page and offset confused", "S=1", {slots_from(1, 1)}},
       {"page-starts", "a page cleared when it is begun", "T=3 P=4", {slots_from(0, 4)}},
       {"value-width", "D and Dv confused", "D=8 Dv=16", {in_order}},
       {"odd-width", "a last vector that is dropped, or spills", "D=9", {slots_from(0, 2)}},
       {"wide-token", "more elements than a block has threads", "Hkv=9 D=128 T=2 P=1", {in_order}},
       {"large-ids",
        "a slot or a page held in 16 bits",
        "Hkv=1 D=1 S=1 P=65540 T=3",
        {slots_from(65535, 2)}},
       {"tiny-values",
        "values that pass through f16",
        "",
        {in_order, {"v", normal(0x1p-26)}},
        {DType::f16}},
       {"stale-nan",
        "old contents multiplied by 0",
        "",
        {in_order, {"k_cache", odd_channels(normal(), NAN)}, {"v_cache", all(NAN)}}},
       {"negative-zero",
        "a sum in place of a copy",
        "",
        {in_order, {"k", odd_channels(normal(), -0.0)}, {"v_cache", all(-0.0)}}},
       {.name = "codes-every-binade",
        .exposes = "a quotient that is not saturated, or is rounded wrongly",
        .setup = "T=40 D=32",
        .choices = {in_order, {"k", every_binade}, {"v", every_binade}},
        .specialty = "quantized_pools"}}};
}

}  // namespace attncheck::golden
