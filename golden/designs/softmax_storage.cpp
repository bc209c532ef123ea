// Softmax's vectors with quantized or latent inputs. Every design is stored in the types that are
// asked for, and a few more are about those types.
#include "core/stored/formats.h"
#include "core/stored/names.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {

void settle_widths(Sketch& sketch) {
  const Params& params = sketch.params();
  const int64_t values = params.optional_integer(kValueDim).value_or(0);
  const int64_t d = sketch.settle("D", 16, [&](int64_t size) {
    return size > values && size % row_unit("q", params) == 0 && size % row_unit("k", params) == 0;
  });
  sketch.settle("Dv", d, [&](int64_t size) {
    return values > 0 ? size == values : size % row_unit("v", params) == 0;
  });
}

void store_inputs(Case& drawn, const Names& always, CodeRange range, Storing storing) {
  if (contains(always, kValueDim) && !drawn.params.is_set(kValueDim)) {
    const int64_t channels = drawn.inputs.at("k").dim(3);
    Tensor& values = drawn.inputs.at("v");
    values = values.slice(3, 0, std::min(values.dim(3), channels - channels / 4));
  }
  if (contains(always, kValueDim) || drawn.params.is_set(kValueDim)) {
    put_values_in_keys(drawn);
    drawn.params = drawn.params.without("v_type");
  }
  for (const std::string input : {"q", "k", "v"}) {
    if (drawn.inputs.contains(input) && type_named_for(input, drawn.params)) {
      storing.inputs[input] = {contains(always, descale_of(input)) || drawn.params.has("descale"),
                               range};
    }
  }
  add_scales(drawn, storing);
}

Family with_storage_designs(Family softmax) {
  using enum CodeRange;
  const auto add = [&](Design design, CodeRange range) {
    design.specialty = "k_type";
    design.codes = range;
    softmax.designs.push_back(design);
  };
  add({"codes-every", "a code that is decoded wrongly", "Hkv=2 Lq=3 Lk=40 D=32"}, every);
  add({"codes-subnormal", "subnormal codes flushed or given a leading 1", "Lq=3 D=32"}, subnormal);
  add({"codes-largest", "the top binade taken as infinite", "Lq=3 D=32"}, full);
  add({"scales-apart", "the scale of another tensor, sequence, head or token",
       "B=3 Hkv=2 Hq=4 Lq=2 Lk=19"},
      loose);
  add({"scales-packed",
       "the scale of another packed sequence",
       "Hkv=2 Lk=12 N=2",
       {{"cu_seqlens", cycle({0, 5, 12})}}},
      loose);
  add({"scales-of-blocks", "the scale of another block of channels", "Lq=2 Lk=5 D=160"}, loose);
  return softmax;
}

}  // namespace attncheck::golden
