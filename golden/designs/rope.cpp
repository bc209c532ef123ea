#include <numeric>

#include "core/hash.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

// That `sections` or longrope's lists call for.
std::optional<int64_t> implied_rotary_dim(const Params& params) {
  if (params.is_set("sections")) {
    const Shape sections = params.integers("sections");
    return 2 * std::reduce(sections.begin(), sections.end());
  }
  if (params.is_set("scaling.long_factor")) {
    return 2 * std::ssize(params.reals("scaling.long_factor"));
  }
  return std::nullopt;
}

void draw_rope(Sketch& sketch) {
  const Params& params = sketch.params();
  const auto rotary = params.optional_integer("rotary_dim");
  const auto implied = implied_rotary_dim(params);
  sketch.settle("B", 1);
  sketch.settle("H", 1);
  sketch.settle("L", 4);
  const int64_t d = sketch.settle("D", 8, [&](int64_t size) {
    return rotary ? size >= *rotary : size % 2 == 0 && size == implied.value_or(size);
  });
  sketch.add("x", {"B", "H", "L", "D"});
  const bool has_axes = params.is_set("sections");
  sketch.define("axes", has_axes ? std::ssize(params.integers("sections")) : 1);
  sketch.add_optional("positions", has_axes ? Names{"axes", "B", "L"} : Names{"B", "L"},
                      TensorRole::index);

  sketch.define("pairs", rotary.value_or(d) / 2);
  sketch.add_optional("inv_freq", {"pairs"}, TensorRole::wide);
  // Past every position of the designs.
  sketch.define("rows", sketch.size("L") + 48);
  sketch.define("width", sketch.size("pairs") * (params.word("table_width") == "full" ? 2 : 1));
  for (const char* table : {"cos", "sin"}) {
    sketch.add_optional(table, params.word("table_rows") == "token" ? Names{"B", "L", "width"}
                                                                    : Names{"rows", "width"});
  }
}

// Points on the unit circle, without a math library. `pair_of` says which pair a column is for.
std::vector<Choice> unit_tables(int64_t (*pair_of)(const Place&)) {
  const auto half_tangent = [=](const Place& at) {
    return 2 * signed_unit(mix(mix(mix(0, at.index.front()), at[-2]), pair_of(at)));
  };
  const Pattern cosine = [=](const Place& at) {
    const double t = half_tangent(at);
    return (1 - t * t) / (1 + t * t);
  };
  const Pattern sine = [=](const Place& at) {
    const double t = half_tangent(at);
    return 2 * t / (1 + t * t);
  };
  return {{"cos", cosine}, {"sin", sine}};
}

std::vector<Design> table_designs(const Choice& positions) {
  const auto halves = unit_tables([](const Place& at) { return at[-1] % (at.size(-1) / 2); });
  const auto neighbours = unit_tables([](const Place& at) { return at[-1] / 2; });
  const auto narrow = unit_tables([](const Place& at) { return at[-1]; });
  const std::string by_token = "table_rows=token ";
  const std::string by_position = "table_rows=position table_width=half ";
  return {
      {"tables", "another item's tables", by_token + "table_width=full interleaved=false B=2 H=2",
       halves},
      {"tables-interleaved", "a full table read as two halves",
       by_token + "table_width=full interleaved=true", neighbours},
      {"tables-partial", "a width taken from D",
       by_token + "table_width=full interleaved=false rotary_dim=4", halves},
      {"tables-half", "a half table read as a full one", by_token + "table_width=half B=2", narrow},
      {"tables-offset", "rows counted without position_offset", by_position + "position_offset=7",
       narrow},
      {"tables-positions",
       "a row for each token, not each position",
       by_position + "B=2",
       {narrow[0], narrow[1], positions}}};
}

std::vector<Design> scaling_designs() {
  const std::string trained = " scaling.original_max_position_embeddings=";
  const std::string yarn =
      "D=32 position_offset=3000 scaling.rope_type=yarn scaling.factor=8" + trained + "4096 ";
  const std::string llama3 =
      "base=500000 D=64 position_offset=9000 scaling.rope_type=llama3 scaling.low_freq_factor=1 "
      "scaling.high_freq_factor=4" +
      trained + "8192 ";
  const std::string longrope =
      "L=4 scaling.rope_type=longrope scaling.factor=32 scaling.short_factor=[1,1.125,1.25,1.5] "
      "scaling.long_factor=[1.0625,2,8,32]" +
      trained + "4096 ";
  return {
      {"yarn", "a wrong ramp, or no attention factor", yarn},
      {"yarn-untruncated", "truncate=false ignored", yarn + "scaling.truncate=false"},
      {"yarn-settings", "the betas or mscale ignored",
       yarn +
           "scaling.beta_fast=8 scaling.beta_slow=4 scaling.mscale=1 scaling.mscale_all_dim=0.707"},
      {"linear", "the scaling ignored",
       "position_offset=7 scaling.rope_type=linear scaling.factor=2.5"},
      {"llama3", "a middle band that is not blended", llama3 + "scaling.factor=8"},
      {"llama3-by-32", "a factor that is always 8", llama3 + "scaling.factor=32"},
      {"longrope-short", "long_factor at the trained length", longrope + "position_offset=4092"},
      {"longrope-long", "a list chosen by the tokens of the call",
       longrope + "position_offset=4093"}};
}

void add_rope_specialties(Family& family, const Choice& positions) {
  const Choice frequencies = {"inv_freq", [](const Place& at) {
                                return 0.9 / static_cast<double>(1 + 6 * at[-1] * at[-1]);
                              }};
  add_specialty(family, "cos", table_designs(positions));
  add_specialty(family, "scaling", scaling_designs());
  add_specialty(
      family, "inv_freq",
      {{"inv-freq", "frequencies from the base", "B=2", {frequencies, positions}},
       {"inv-freq-far", "frequencies held in 16 bits", "position_offset=4097", {frequencies}},
       {"inv-freq-factor",
        "the attention factor ignored",
        "attention_factor=1.25",
        {frequencies}}});
  add_specialty(family, "attention_factor",
                {{"attention-factor", "the factor on the cosines only, or on unrotated channels",
                  "attention_factor=1.25 rotary_dim=4"}});
  const std::string axes = "B=2 base=100 sections=[4,2,2] section_layout=";
  add_specialty(
      family, "sections",
      {{"sections", "a pair that turns by another axis", axes + "contiguous", {positions}},
       {"sections-offset",
        "an offset on one axis only",
        axes + "contiguous position_offset=7",
        {positions}},
       {"sections-interleaved",
        "sections end to end, or turns that never end",
        axes + "interleaved",
        {positions}},
       {"sections-separate",
        "frequencies that do not start again",
        axes + "separate",
        {positions}}});
}

}  // namespace

Family rope_family() {
  const Pattern scattered = [](const Place& at) { return static_cast<double>(at.bits % 40); };
  Family family{
      "rope",
      "",
      draw_rope,
      {{"halves", "the other pairing of channels", "interleaved=false B=2 H=2"},
       {"interleaved", "the other pairing of channels", "interleaved=true"},
       {"base", "a base that is always 10000", "base=500000 L=12 D=16"},
       {"offset", "position_offset ignored", "position_offset=7"},
       {"partial", "frequencies from D, or channels past rotary_dim unwritten", "rotary_dim=4 D=7"},
       {"positions",
        "the wrong item's positions, or the offset ignored beside them",
        "B=2 position_offset=3",
        {{"positions", scattered}}},
       {"past-2048", "positions or angles in 16 bits", "position_offset=2047"},
       {"long-positions",
        "a table that ends too soon",
        "",
        {{"positions", cycle({4097, 8191, 32769, 131071})}}},
       {"far-positions", "positions held in too few bits", "D=16 position_offset=1000000"},
       {"constants", "the sign of the sine", "L=9", {{"x", all(1)}}}}};
  family.with_gradients = {{"halves", "a rotation that is not reversed"},
                           {"interleaved", "the other pairing of channels"},
                           {"offset", "position_offset ignored"},
                           {"partial", "channels past rotary_dim left without a gradient"}};
  add_rope_specialties(family, {"positions", scattered});
  family.values = "x";
  return family;
}

}  // namespace attncheck::golden
