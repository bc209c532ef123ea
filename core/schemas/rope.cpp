#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/schemas/rope_scaling.h"
#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

// The parameters as they are where a case does not use them.
const Params& idle_rope_params() {
  static const Params kIdle = Params::parse(
      R"({"base": 10000, "position_offset": 0, "scaling": null, "attention_factor": 1,
          "sections": null, "section_layout": "contiguous", "table_width": "full",
          "table_rows": "token"})");
  return kIdle;
}

void refuse_unused(const Binder& binder, const Names& params, std::string_view where) {
  for (const std::string& name : idle_rope_params().conflicts(binder.params())) {
    if (contains(params, name) && binder.params().is_set(name)) {
      refuse("parameter '{}' has no effect {}. Leave it out", name, where);
    }
  }
}

// Settles the parameters in `implied`, which follow from `source`.
void imply(Binder& binder, const Params& implied, std::string_view source) {
  for (const std::string& name : implied.conflicts(binder.given())) {
    if (binder.given().is_set(name)) {
      refuse("parameter '{}' is {}, but {} makes it {}", name, binder.given().text(name), source,
             implied.text(name));
    }
  }
  binder.resolve(binder.params().merged(implied));
}

// A config's object also holds what are parameters of their own here.
void take_scaling(Binder& binder) {
  const Params scaling = resolve_scaling(binder.params().nested("scaling"));
  Params implied;
  if (scaling.has("rope_theta")) {
    implied = implied.with_real("base", scaling.real("rope_theta"));
  }
  if (scaling.has("partial_rotary_factor")) {
    const double share = scaling.real("partial_rotary_factor");
    if (share > 1) {
      refuse("in parameter 'scaling': its 'partial_rotary_factor' is {}, which is past 1", share);
    }
    const double channels = std::floor(share * static_cast<double>(binder.dim("D")));
    implied = implied.with_integer("rotary_dim", static_cast<int64_t>(channels));
  }
  if (scaling.has("mrope_section")) {
    implied = implied.with_integers("sections", scaling.integers("mrope_section"));
  }
  if (scaling.has("mrope_interleaved")) {
    implied = implied.with_word("section_layout",
                                scaling.flag("mrope_interleaved") ? "interleaved" : "contiguous");
  }
  if (scaling.has("attention_factor") || !binder.params().is_set("attention_factor")) {
    implied = implied.with_real("attention_factor", attention_factor_of(scaling));
  }
  imply(binder, implied, "'scaling'");
  binder.resolve(binder.params().with_json("scaling", scaling.json()));
}

// Returns the number of pairs.
int64_t settle_rotary_dim(Binder& binder) {
  const int64_t channels = binder.dim("D");
  const int64_t rotary = binder.params().optional_integer("rotary_dim").value_or(channels);
  if (rotary % 2 != 0 || rotary == 0 || rotary > channels) {
    refuse("parameter 'rotary_dim' (by default D): expected an even number up to D={}, found {}",
           channels, rotary);
  }
  binder.resolve(binder.params().with_integer("rotary_dim", rotary));
  return rotary / 2;
}

// One more than the largest position, or 0 without any tokens.
int64_t position_span(const Binder& binder, const Tensor* positions) {
  if (binder.dim("B") == 0 || binder.dim("L") == 0) {
    return 0;
  }
  const int64_t span = positions != nullptr
                           ? static_cast<int64_t>(std::ranges::max(positions->values())) + 1
                           : binder.dim("L");
  return span + binder.params().integer("position_offset");
}

const Tensor* declare_positions(Binder& binder, int64_t pairs) {
  const bool has_axes = binder.has("positions") && binder.peek("positions").rank() == 3;
  if (!binder.params().is_set("sections")) {
    if (has_axes) {
      refuse("tensor 'positions' has shape {}. Positions on several axes need 'sections'",
             to_string(binder.peek("positions").shape()));
    }
    refuse_unused(binder, {"section_layout"}, "without 'sections'");
    return binder.optional("positions");
  }
  const std::vector<int64_t> sections = binder.params().integers("sections");
  const double total = std::accumulate(sections.begin(), sections.end(), 0.0);
  if (sections.empty() || total != static_cast<double>(pairs)) {
    refuse(
        "parameter 'sections' counts pairs of channels: expected a sum of {}, which is half of "
        "rotary_dim, found {}",
        pairs, total);
  }
  binder.define("axes", std::ssize(sections));
  return binder.optional("positions", has_axes ? Names{"axes", "B", "L"} : Names{"B", "L"});
}

void require_scaling_fits(Binder& binder, int64_t pairs, const Tensor* positions) {
  const Params scaling = binder.params().nested("scaling");
  const std::string type = scaling.word("rope_type");
  if (type != "default" && binder.params().word("section_layout") == "separate") {
    refuse("'scaling' is not defined for section_layout=separate. Give `inv_freq` in its place");
  }
  if (type == "yarn" && binder.params().real("base") <= 1) {
    refuse("parameter 'base': yarn needs one above 1, found {}", binder.params().text("base"));
  }
  if (type != "longrope") {
    return;
  }
  for (const char* list : {"short_factor", "long_factor"}) {
    if (const auto count = std::ssize(scaling.json().at(list)); count != pairs) {
      refuse("in parameter 'scaling': '{}' has {} numbers, and rotary_dim={} needs {}", list, count,
             2 * pairs, pairs);
    }
  }
  // It chooses the list for the whole call, and so has to outlast a cut into batch items.
  binder.define("span", position_span(binder, positions));
}

void declare_frequencies(Binder& binder) {
  if (binder.has("inv_freq")) {
    refuse_unused(binder, {"base", "scaling"}, "beside 'inv_freq', which holds the frequencies");
    binder.optional("inv_freq");
    imply(binder, Params().with_integer("rotary_dim", 2 * binder.dim("pairs")),
          "the length of 'inv_freq'");
  }
  const bool is_scaled = binder.params().is_set("scaling");
  if (is_scaled) {
    take_scaling(binder);
  }
  refuse_unused(binder, {"table_width", "table_rows"}, "without 'cos' and 'sin'");
  const int64_t pairs = settle_rotary_dim(binder);
  const Tensor* positions = declare_positions(binder, pairs);
  if (is_scaled) {
    require_scaling_fits(binder, pairs, positions);
  }
}

// Without `table_width`, rotary_dim or else D tells which it is.
void settle_table_width(Binder& binder) {
  const int64_t width = binder.dim("width");
  const int64_t rotary = binder.params().optional_integer("rotary_dim").value_or(binder.dim("D"));
  if (!binder.given().is_set("table_width")) {
    if (width != rotary && 2 * width != rotary) {
      refuse(
          "tensor 'cos' is {} wide, which is neither rotary_dim={} nor half of it. Say how many "
          "channels are rotated, with 'rotary_dim' or 'table_width'",
          width, rotary);
    }
    binder.resolve(binder.params().with_word("table_width", width == rotary ? "full" : "half"));
  }
  const std::string word = binder.params().word("table_width");
  imply(binder, Params().with_integer("rotary_dim", word == "full" ? width : 2 * width),
        fmt::format("a 'cos' of {} width", word));
  settle_rotary_dim(binder);
}

void declare_tables(Binder& binder) {
  if (binder.has("inv_freq")) {
    refuse("tensor 'inv_freq' has no effect beside 'cos' and 'sin'. Leave out one or the other");
  }
  refuse_unused(binder, {"base", "scaling", "attention_factor", "sections", "section_layout"},
                "beside 'cos' and 'sin', which already hold the rotation");
  const Shape shape = binder.peek("cos").shape();
  if (shape != binder.peek("sin").shape() || shape.size() < 2 || shape.size() > 3) {
    refuse(
        "tensors 'cos' and 'sin': expected both to be [B or 1,L,width] or [positions,width], "
        "found {} and {}",
        to_string(shape), to_string(binder.peek("sin").shape()));
  }
  const bool by_position = shape.size() == 2;
  imply(binder, Params().with_word("table_rows", by_position ? "position" : "token"),
        "the rank of 'cos'");
  binder.allow_empty("rows");
  const Names axes = by_position ? Names{"rows", "width"}
                                 : Names{shape[0] == binder.dim("B") ? "B" : "1", "L", "width"};
  binder.optional("cos", axes);
  binder.optional("sin", axes);
  settle_table_width(binder);
  if (!by_position) {
    refuse_unused(binder, {"position_offset"}, "on tables with a row for each token");
    if (binder.has("positions")) {
      refuse("tensor 'positions' has no effect on tables with a row for each token. Leave it out");
    }
  } else if (const int64_t span = position_span(binder, binder.optional("positions"));
             span > binder.dim("rows")) {
    refuse("position {} is past the {} rows of 'cos' and 'sin'", span - 1, binder.dim("rows"));
  }
}

void declare_rope(Binder& binder) {
  binder.input("x");
  binder.output("out");
  if (binder.has("cos") || binder.has("sin")) {
    declare_tables(binder);
  } else {
    declare_frequencies(binder);
  }
  if (!binder.params().is_set("attention_factor")) {
    binder.resolve(binder.params().with_real("attention_factor", 1));
  }
}

ParamSpec requested(ParamSpec spec, Names other_names = {}, std::string goes_with = {}) {
  spec.other_names = std::move(other_names);
  spec.on_request = true;
  spec.goes_with = std::move(goes_with);
  return spec;
}

std::vector<Specialty> rope_specialties() {
  const auto has_tables = [](const Problem& one) { return one.find("cos") != nullptr; };
  const auto has_frequencies = [](const Problem& one) { return one.find("inv_freq") != nullptr; };
  const auto is_scaled = [](const Problem& one) { return one.params.is_set("scaling"); };
  const auto has_sections = [](const Problem& one) { return one.params.is_set("sections"); };
  const auto has_own_factor = [](const Problem& one) {
    return one.given.is_set("attention_factor") && one.params.real("attention_factor") != 1;
  };
  return {{.name = "scaling", .arguments = {"scaling"}, .is_in = is_scaled},
          {.name = "sections", .arguments = {"sections", "positions"}, .is_in = has_sections},
          {.name = "attention_factor", .arguments = {"attention_factor"}, .is_in = has_own_factor},
          {.name = "inv_freq",
           .arguments = {"inv_freq"},
           .is_in = has_frequencies,
           .stands_in_for = {"base", "scaling", "cos"}},
          {.name = "cos",
           .arguments = {"cos", "sin"},
           .is_in = has_tables,
           .dims = {"sin"},
           .stands_in_for = {"base", "scaling", "inv_freq"}}};
}

}  // namespace

Variant rope() {
  using TensorTrait::constant, TensorTrait::on_request;
  const Names layouts = {"contiguous", "interleaved", "separate"};
  return {
      .name = "rope",
      .summary = "rotary position embedding: plain, scaled, on several axes or from tables",
      .params = {{"base", Kind::positive, "10000"},
                 {"position_offset", Kind::count, "0"},
                 {"rotary_dim", Kind::positive_count, "null"},
                 {"interleaved", Kind::flag, "false"},
                 requested({"scaling", Kind::object, "null"}),
                 requested({"attention_factor", Kind::positive, "null"}, {"attention_scaling"}),
                 requested({"sections", Kind::counts, "null"}, {"mrope_section"}),
                 requested({"section_layout", Kind::word, R"("contiguous")", layouts}, {},
                           "sections"),
                 requested({"table_width", Kind::word, R"("full")", {"full", "half"}}, {}, "cos"),
                 requested({"table_rows", Kind::word, R"("token")", {"token", "position"}}, {},
                           "cos")},
      .dims = {{"B", Counts::batch_items, {independent}},
               {"H", Counts::heads, {independent}},
               {"L", Counts::tokens},
               {"D", Counts::channels},
               {"pairs", Counts::channels, {derived}},
               {"width", Counts::channels, {derived}},
               {"rows", Counts::slots, {derived}},
               {"span", Counts::slots, {derived}},
               {"axes", Counts::axes, {derived}}},
      .inputs = {hidden_states({"B", "H", "L", "D"}, {follows_layout}),
                 {.name = "positions",
                  .axes = {"B", "L"},
                  .role = TensorRole::index,
                  .other_names = {"position_ids"}},
                 {"inv_freq", {"pairs"}, TensorRole::wide, {constant, on_request}},
                 {"cos", kAxesVary, TensorRole::activation, {constant, on_request}},
                 // Asking for `cos` brings it along.
                 {"sin", kAxesVary, TensorRole::activation, {constant}}},
      .outputs = {result({"B", "H", "L", "D"}, {follows_layout})},
      .declare = declare_rope,
      .claims = {{"rotation"}},
      .specialties = rope_specialties()};
}

}  // namespace attncheck::schemas
