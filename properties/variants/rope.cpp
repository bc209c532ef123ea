#include <algorithm>

#include "properties/checks/rotation.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/parts.h"
#include "properties/variants/rope_diagnosis.h"
#include "properties/variants/rope_forms.h"

namespace attncheck::suites {
namespace {

constexpr double kRotatedElements = 4e4;

struct RopeFills {
  Fill x = {};  // in place of Gaussian values with the case's edges
  bool long_positions = false;
};

// How far the positions of a case go.
enum class Distance { near, far, farthest };

Distance draw_distance(Draft& draft, const RopeForm& form) {
  if (draft.has(Edge::far_positions)) {
    return Distance::farthest;
  }
  // A scaling changes the slow pairs, which have hardly turned at near positions.
  const bool is_far = draft.fills<RopeFills>().long_positions || draft.is_real() ||
                      (form.is_scaled() && draft.chance("far", 0.5));
  return is_far ? Distance::far : Distance::near;
}

void choose_offset(Draft& draft, Distance distance, int64_t reach) {
  Names offsets = distance == Distance::farthest ? Names{"262144", "1048575"}
                  : distance == Distance::far    ? Names{"0", "2048", "4097", "32768", "131071"}
                                                 : Names{"0", "1", "7", "100"};
  std::erase_if(offsets, [&](const std::string& offset) { return std::stoll(offset) > reach; });
  if (offsets.empty() || offsets == Names{"0"}) {
    offsets = {"0", "7"};
  }
  const bool is_sure = distance == Distance::far || draft.is_real();
  // A kernel that takes no offset has the first.
  draft.choose("position_offset", draft.accepts("position_offset") ? offsets : Names{"0"},
               is_sure ? 1 : 0.4);
}

// The span that a case with longrope is to have, if not the usual one.
std::optional<int64_t> span_by_the_switch(Draft& draft, const RopeForm& form) {
  const auto length = form.switch_length();
  if (length && draft.recipe().property == "large-grids") {
    // It joins calls with other positions, which have to share their frequencies.
    return *length / 2;
  }
  if (length && draft.chance("at the switch", 0.4)) {
    return *length + draft.below("past the switch", 2);
  }
  return std::nullopt;
}

// Returns one more than the largest position.
int64_t draw_positions(Draft& draft, const RopeForm& form, int64_t batch, int64_t length) {
  const Distance distance = draw_distance(draft, form);
  int64_t span = distance == Distance::farthest ? 1 << 20
                 : distance == Distance::far    ? 131072
                                                : 2 * length + 8;
  if (!form.takes_positions()) {
    return span;
  }
  choose_offset(draft, distance, form.reach());
  const auto axes = form.axes();
  const bool is_listed = axes ? draft.accepts("positions") : draft.uses("positions", 0.4);
  span = is_listed ? std::min(span, form.reach()) : length;
  if (const auto wanted = span_by_the_switch(draft, form)) {
    span = is_listed ? *wanted : span;
    if (draft.may_choose("position_offset")) {
      draft.set("position_offset", std::max<int64_t>(0, *wanted - span));
    }
  }
  if (is_listed) {
    // Each batch item then has the same frequencies by itself as among the others.
    const int64_t farthest_token = form.switch_length() ? length / 2 : -1;
    draft.add("positions", axes ? Shape{*axes, batch, length} : Shape{batch, length}, DType::i64,
              [=](const Element& e) {
                return static_cast<double>(e[-1] == farthest_token ? span - 1 : e.below(span));
              });
  }
  return span + draft.params().integer("position_offset");
}

void draw_rope(Draft& draft) {
  const auto fills = draft.fills<RopeFills>();
  draft.flag("interleaved", 0.4);
  RopeForm form(draft);
  const int64_t b = draft.batch();
  const int64_t h = draft.dim("H", {1, 2, 3});
  const int64_t d = form.draw_channels(head_sizes(draft.size()));
  const auto width = static_cast<double>(h * d);
  const double most = most_tokens(draft, width * static_cast<double>(std::max<int64_t>(b, 1)));
  const int64_t length =
      draft.length("L", draft.size(), draft.room(kRotatedElements / width, most));
  // A rotated pair is up to √2 times as large.
  draft.add("x", {b, h, length, d},
            fills.x ? fills.x : with_edges(draft, gaussian(), value_size(draft, 2)));
  form.add_tensors(b, length, draw_positions(draft, form, b, length));
}

Extras rope_specialty_shapes() {
  using namespace prefer;
  const Preferences short_and_whole = {H(2), L(33), rotary_dim(false)};
  const auto scaled = [&](ScalingKind kind, int64_t settings, const Preferences& more) {
    const Preferences formula = {scaling(true), kind_of_scaling(kind), scaling_settings(settings)};
    return Extra{kPrefill, formula.with(short_and_whole).with(more)};
  };
  const auto on_axes = [&](std::string_view layout) {
    // Qwen2.5-VL's shares, or Qwen3-VL's, whose axes stop taking turns before the last pair.
    const Decision<int64_t> shares{"shares of the axes"};
    const Preferences axes = {sections(true), section_layout(layout),
                              shares(layout == "interleaved" ? 1 : 0), D(128)};
    // A low base leaves no pair so slow that a wrong axis would not show.
    return Extra{kPrefill, axes.with(short_and_whole).with({base(100)})};
  };
  const Decision<bool> at_the_switch{"at the switch"};
  const Decision<int64_t> past_the_switch{"past the switch"};
  const Decision<bool> shared_tables{"shared tables"};
  const Decision<Preference::Value> interleaved{"interleaved"};
  const Preferences by_token = {tables(true), table_rows(false), table_width(false)};
  return {
      scaled(kLlama3, 0, {D(128), base(500000)}),
      {kPrefill, by_token.with({shared_tables(false), interleaved(false), B(2), D(128), L(33)})},
      on_axes("contiguous"),
      {kDecode, {inv_freq(true), B(9), H(8), D(128), L(1), positions(true)}},
      scaled(kYarn, 0, {D(128), base(1000000)}),
      {kDecode, {tables(true), table_rows(true), table_width(true), B(9), D(8), L(1)}},
      scaled(kLongRope, 0, {D(96), at_the_switch(true), past_the_switch(0)}),
      scaled(kLongRope, 0, {D(96), at_the_switch(true), past_the_switch(1), positions(false)}),
      on_axes("interleaved"),
      on_axes("separate"),
      scaled(kLlama3, 1, {D(64), base(500000)}),
      scaled(kYarn, 1, {D(64), base(150000)}),
      scaled(kYarn, 2, {D(64)}),
      scaled(kYarn, 3, {D(64), rotary_dim(32)}),
      scaled(kLinearScaling, 0, {D(256), Edge::far_positions}),
      {kPrefill, {attention_factor(true), H(2), D(256), rotary_dim(64), L(17)}},
      {kPrefill, by_token.with({interleaved(true), H(32), D(64), L(9)})},
      {kManyAndLong, by_token.with({B(2), H(2), D(8), L(4100)})}};
}

Extras rope_specialty_shapes_with_gradients() {
  using namespace prefer;
  return {{kPrefill, {scaling(true), kind_of_scaling(kYarn), H(2), D(64), L(5)}},
          {kPrefill, {sections(true), H(2), D(64), L(5)}},
          {kPrefill, {tables(true), B(2), H(2), D(64), L(5)}}};
}

}  // namespace

Suite rope() {
  using namespace prefer;
  Extras edges = with_each({Edge::far_positions, Edge::huge_values, Edge::tiny_values});
  edges.push_back({kEdgeValues, {positions(true), Edge::far_positions}});
  return {.default_cases = 144,
          .draw = draw_rope,
          .probes = {kRandom.up_to(Size::very_large),
                     {.name = "long positions",
                      .largest = Size::small,
                      .fills = RopeFills{.long_positions = true}},
                     kConstants.up_to(Size::very_large).filling(RopeFills{.x = constant(1)})},
          .real_shapes = {{kPrefill, {H(32), D(128), L(70), base(500000), rotary_dim(false)}},
                          {kDecode, {B(65), H(8), D(128), L(1), positions(true)}},
                          {kWideAndLong, {H(1), D(64), L(4100)}},
                          {kPrefill, {H(16), D(256), L(17), rotary_dim(64), base(10000000)}},
                          {kPrefill, {B(2), H(128), D(64), L(9)}},
                          {kDecode, {B(3), H(71), D(96), L(1)}},
                          {kManyAndLong, {B(2), H(12), D(8), L(1030)}},
                          {kManyAndLong, {H(1), D(2), L(131072), rotary_dim(false)}}},
          .real_shapes_with_gradients = {{kPrefill, {B(2), H(32), D(64), L(5)}}},
          .specialty_shapes = rope_specialty_shapes(),
          .specialty_shapes_with_gradients = rope_specialty_shapes_with_gradients(),
          .edges = edges,
          .checks = {{"rotation", rotation}},
          .for_fits = rope_with_free_base,
          .conventions = rope_conventions};
}

}  // namespace attncheck::suites
