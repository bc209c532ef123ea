#include "properties/variants/softmax_storage.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"
#include "properties/generators/stored_values.h"
#include "properties/variants/parts.h"
#include "properties/variants/softmax_probes.h"

namespace attncheck::suites {
namespace prefer {

inline constexpr Decision<Preference::Value> k_type{"k_type"};
inline constexpr Decision<bool> value_dim{kValueDim};

}  // namespace prefer

namespace {

// The types that servers use most stand in it twice.
const Names kCacheTypes = {"null",  "e4m3", "int8", "q8_0", "q4_0",     "e5m2",    "mxfp4",
                           "nvfp4", "e4m3", "int8", "q8_0", "e4m3fnuz", "e5m2fnuz"};

bool is_drawn(const Draft& draft, std::string_view specialty) {
  return contains(draft.limits().specialties, specialty) || draft.prefers(specialty);
}

bool is_needed(const Draft& draft, const std::string& name) {
  return contains(draft.limits().needed, name);
}

bool is_latent(const Draft& draft) {
  return draft.params().has(kValueDim);
}

void choose_latent(Draft& draft) {
  // A batch without stored types has no other purpose.
  const double share = draft.prefers("k_type") ? 0 : is_drawn(draft, "k_type") ? 0.25 : 1;
  const bool is_free = !draft.is_fixed(kValueDim) && is_drawn(draft, kValueDim);
  if (draft.fixed().is_set(kValueDim) ||
      (is_free && (is_needed(draft, kValueDim) || draft.chance(kValueDim, share)))) {
    // Its size comes with the others.
    draft.set(kValueDim, 1);
  }
}

void choose_type(Draft& draft, const std::string& input, const Names& types, double probability) {
  const std::string param = type_param_of(input);
  if (draft.is_fixed(param) || (is_drawn(draft, "k_type") && draft.accepts(param))) {
    draft.choose(param, types, probability);
  }
}

void choose_types(Draft& draft) {
  const bool is_fixed_or_latent = draft.prefers(kValueDim) && !draft.prefers("k_type");
  choose_type(draft, "k", kCacheTypes, is_fixed_or_latent ? 0 : is_latent(draft) ? 0.5 : 1);
  const std::string keys = draft.params().is_set("k_type") ? draft.params().word("k_type") : "null";
  if (!is_latent(draft)) {
    Names others = kCacheTypes;
    others.insert(others.begin(), keys);
    choose_type(draft, "v", others, draft.is_real() ? 0 : 0.2);
  }
  // An 8-bit q works in bf16.
  const bool has_one_byte = keys != "null" && stored_format(parse_stored_type(keys)).block == 0;
  const bool may_follow = has_one_byte && draft.dtype() == DType::bf16 && !draft.is_real();
  choose_type(draft, "q", {"null", keys}, may_follow ? 0.4 : 0);
}

bool has_descale(Draft& draft, const std::string& input) {
  const std::string name = descale_of(input);
  const auto type = type_named_for(input, draft.params());
  if (is_needed(draft, name) || !type || !draft.accepts(name)) {
    return is_needed(draft, name);
  }
  // Their block scales are enough for these.
  if (stored_format(*type).block > 0 && *type != DType::nvfp4) {
    return draft.is_fixed("descale");
  }
  // A user's kernel that names it may not take None.
  return draft.limits().arguments || draft.is_fixed("descale") || draft.chance(name, 0.8);
}

void choose_descale_shape(Draft& draft) {
  const bool has_blocks = draft.accepts("descale_block") || draft.is_fixed("descale_block");
  Names kinds = {"tensor", "head", "token", "head", "token"};
  if (has_blocks) {
    kinds.insert(kinds.end(), {"block", "block"});
  }
  draft.choose("descale", kinds, 0.8);
  if (draft.params().word("descale") == "block") {
    // DeepSeek's scales for each 128 channels, SageAttention's for each 64 rows, and small ones.
    const Names blocks = draft.size() == Size::tiny
                             ? Names{"[1,1,2,2]", "[1,1,1,2]", "[1,1,3,1024]", "[2,2,2,2]"}
                             : Names{"[1,1,1,16]", "[1,1,1,128]", "[1,1,64,1024]", "[1,1,16,32]"};
    draft.choose("descale_block", blocks, 0.75);
  }
}

CodeRange draw_range(Draft& draft, const std::string& input) {
  using enum CodeRange;
  // Drawn codes would undo any other probe.
  const bool may_draw_codes = draft.probe().graded;
  const std::vector ranges = {loose, loose, full, subnormal, may_draw_codes ? every : loose};
  // A long row has few cases, and whole numbers up to 4 would hide a faint key in it.
  const int64_t count = draft.is_real() ? 3 : std::ssize(ranges);
  return ranges[draft.below("codes of " + input, count)];
}

}  // namespace

void choose_storage(Draft& draft) {
  choose_latent(draft);
  choose_types(draft);
}

int64_t draw_key_width(Draft& draft, const Shape& usual) {
  const int64_t unit = std::lcm(row_unit("q", draft.params()), row_unit("k", draft.params()));
  const int64_t least = draft.fixed().is_set(kValueDim) ? draft.fixed().integer(kValueDim) : 1;
  Shape sizes = usual;
  for (int64_t& size : sizes) {
    // Room for the values, which a readout wants wide.
    size += least > 1 ? least : is_latent(draft) && draft.probe().readout ? 32 : 0;
    // A row of several blocks shows a scale that is taken from the wrong one.
    size += unit > 1 && size % 2 == 1 ? 2 * unit : 0;
  }
  try {
    return draft.dim("D", sizes, [=](int64_t size) { return size % unit == 0 && size >= least; });
  } catch (const InputError& error) {
    if (unit > 1) {
      refuse("{}. The types of q and k need a multiple of {} channels", error.what(), unit);
    }
    throw;
  }
}

int64_t draw_value_width(Draft& draft, int64_t d, const Shape& usual, double probability) {
  if (!is_latent(draft)) {
    const int64_t unit = row_unit("v", draft.params());
    const auto fits = [=](int64_t size) { return size % unit == 0; };
    return draw_value_size(draft, d, usual, probability, fits);
  }
  if (draft.fixed().is_set(kValueDim)) {
    const int64_t fixed = draft.fixed().integer(kValueDim);
    return draft.dim("Dv", {fixed}, [=](int64_t size) { return size == fixed; });
  }
  // DeepSeek's values are eight ninths of its keys.
  const int64_t most = std::max<int64_t>(d - (d + 8) / 9, 1);
  return draft.dim("Dv", {most, most, d - d / 4, (d + 1) / 2, d},
                   [=](int64_t size) { return size <= d; });
}

void store_softmax_inputs(Draft& draft) {
  Case& drawn = draft.drawn();
  if (is_latent(draft)) {
    put_values_in_keys(drawn);
  }
  const auto out = drawn.output_types.find("out");
  Storing storing{.stays_in_f16 = drawn.inputs.at("q").dtype() == DType::f16 ||
                                  (out != drawn.output_types.end() && out->second == DType::f16),
                  .page_size = draft.size_drawn_for("S").value_or(0),
                  .will_be_copied = draft.copied_to().has_value(),
                  .seed = draft.seed_for("scales")};
  bool has_any_descale = false;
  for (const std::string input : {"q", "k", "v"}) {
    const bool is_descaled = drawn.inputs.contains(input) && has_descale(draft, input);
    if (is_descaled && !type_named_for(input, drawn.params)) {
      const std::string own = stored_name_of(drawn.inputs.at(input).dtype());
      drawn.params = drawn.params.with_word(type_param_of(input), own);
    }
    if (drawn.inputs.contains(input) && type_named_for(input, drawn.params)) {
      storing.inputs[input] = {is_descaled, draw_range(draft, input)};
    }
    has_any_descale = has_any_descale || is_descaled;
  }
  if (has_any_descale) {
    choose_descale_shape(draft);
  }
  add_scales(drawn, storing);
}

Extras softmax_storage_shapes() {
  using namespace prefer;
  const Probe readout = selection_readout();
  return {
      {kDecode, {k_type("e4m3"), B(2), Hq(32), Hkv(8), D(128), Lq(1), Lk(2100)}},  // Llama 3 8B
      {kDecode, {k_type("q8_0"), Hq(32), Hkv(8), D(128), Lq(1), Lk(1030)}},
      {kDecode, {k_type("q4_0"), Hq(8), Hkv(4), D(256), Lq(2), Lk(520)}},
      {kDecode, {k_type("nvfp4"), B(3), Hq(8), Hkv(2), D(128), Lq(1), Lk(520)}},
      {kDecode, {k_type("e4m3"), Hq(4), Hkv(2), D(16), Lq(1), Lk(33000), loud_ends(true)}},
      {kPrefill, {k_type("e4m3"), Hq(8), Hkv(4), D(64), Lk(260), causal(true)}},
      {kPrefill, {k_type("q8_0"), Hq(2), Hkv(1), D(64), Lk(520), causal(true)}},
      {kBatches, {k_type("int8"), B(33), Hq(4), Hkv(4), D(32), Lq(1), Lk(260)}},
      {kMixed,
       {k_type("e4m3"), cu_seqlens(true), N(8), decodes(true), Hq(8), Hkv(2), D(64), Lq(70),
        Lk(2100)}},
      {readout, {k_type("e4m3"), Hq(2), Hkv(1), D(8), Dv(32), Lq(2), Lk(4100)}},
      // DeepSeek-V3, whole and on eight devices.
      {kDecode, {value_dim(true), Hq(128), Hkv(1), D(576), Dv(512), Lq(1), Lk(260)}},
      {kDecode,
       {value_dim(true), B(2), Hq(16), Hkv(1), D(576), Dv(512), Lq(2), Lk(1030), kv_len(true)}},
      {kDecode, {value_dim(true), Hq(4), Hkv(1), D(36), Dv(32), Lq(1), Lk(8200), loud_ends(true)}},
  };
}

}  // namespace attncheck::suites
