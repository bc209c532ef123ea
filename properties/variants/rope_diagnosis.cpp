#include "properties/variants/rope_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/schemas/rope_scaling.h"
#include "properties/variants/rope_forms.h"

namespace attncheck::suites {
namespace {

// The same case, with what `scaling` and the tensors imply stated by parameters of their own.
Case restated_rope(const Problem& problem) {
  Case restated = problem.to_case();
  restated.params = problem.params;
  if (problem.params.is_set("scaling")) {
    Params settings = schemas::frequency_settings(problem.params.nested("scaling"));
    // Without its attention factor, longrope asks for a factor that it does not use.
    if (!settings.has("factor") && settings.has("long_factor")) {
      settings = settings.with_real("factor", 1);
    }
    restated.params = problem.params.with_nested("scaling", settings.without("attention_factor"));
  }
  return restated;
}

class RopeReadings {
 public:
  explicit RopeReadings(const Problem& problem)
      : problem_(problem), restated_(restated_rope(problem)) {}

  Conventions find() && {
    const bool interleaved = problem_.params.flag("interleaved");
    add(interleaved ? "the other RoPE pairing: halves, interleaved=false"
                    : "the other RoPE pairing: interleaved=true",
        {interleaved ? "interleaved=false" : "interleaved=true"});
    add("position_offset=0: it ignores the offset", {"position_offset=0"});
    add("rotary_dim=D: it rotates every channel", {"rotary_dim=null"});
    add("base=10000: it ignores the base", {"base=10000"});
    add_attention_factors();
    if (problem_.params.is_set("scaling")) {
      add_scalings();
    } else {
      add("Llama 3.1's scaling, which the case does not state",
          {"scaling=" + kScalings[kLlama3][0]});
    }
    if (problem_.params.is_set("sections")) {
      add_sections();
    }
    if (problem_.find("inv_freq") != nullptr) {
      add_rounded_frequencies();
    }
    if (problem_.find("cos") != nullptr) {
      add_tables();
    }
    return std::move(found_);
  }

 private:
  Case& add(std::string description, const Names& assignments = {}) {
    found_.push_back({std::move(description), restated_});
    Case& reading = found_.back().reading;
    reading.params = reading.params.merged(Params::from_assignments(assignments));
    return reading;
  }

  void add_attention_factors() {
    const double gain = problem_.params.real("attention_factor");
    if (gain != 1) {
      add("attention_factor=1: it ignores the attention factor", {"attention_factor=1"});
      add("the square of attention_factor: it applies the attention factor twice",
          {fmt::format("attention_factor={}", gain * gain)});
    }
  }

  void add_scalings() {
    const Params scaling = problem_.params.nested("scaling");
    const std::string type = scaling.word("rope_type");
    add("plain RoPE: it ignores the scaling", {"scaling=null", "attention_factor=1"});
    add("unscaled frequencies: it ignores the scaling, except for its attention factor",
        {"scaling=null"});
    if (scaling.has("factor") && type != "linear") {
      Case& linear = add("linear scaling: it divides every frequency by the factor");
      linear.params = linear.params.with_nested(
          "scaling",
          Params().with_word("rope_type", "linear").with_real("factor", scaling.real("factor")));
    }
    if (type == "yarn") {
      const bool other = !scaling.flag("truncate");
      add(fmt::format("YaRN with truncate={}, which {} the ends of its ramp", other,
                      other ? "rounds" : "does not round"),
          {fmt::format("scaling.truncate={}", other)});
      add("YaRN's usual ramp: it ignores beta_fast and beta_slow",
          {"scaling.beta_fast=32", "scaling.beta_slow=1"});
    }
    if (type == "longrope") {
      add("longrope's short_factor, where long_factor applies",
          {"scaling.long_factor=" + scaling.text("short_factor")});
      add("longrope's long_factor, where short_factor applies",
          {"scaling.short_factor=" + scaling.text("long_factor")});
    }
  }

  void add_sections() {
    for (const std::string layout : {"contiguous", "interleaved", "separate"}) {
      if (layout != problem_.params.word("section_layout")) {
        add("another layout of the sections: section_layout=" + layout,
            {"section_layout=" + layout});
      }
    }
    const Tensor* positions = problem_.find("positions");
    if (positions == nullptr || positions->rank() < 3) {
      return;
    }
    add("the first axis of positions for every pair: it ignores the sections").inputs["positions"] =
        positions->select(0, 0);
    if (const int64_t axes = positions->dim(0); axes > 1) {
      add("positions whose last two axes are exchanged").inputs["positions"] =
          concatenate({positions->slice(0, 0, axes - 2), positions->slice(0, axes - 1, axes),
                       positions->slice(0, axes - 2, axes - 1)},
                      0);
    }
  }

  void add_rounded_frequencies() {
    const Tensor& given = problem_.input("inv_freq");
    for (const DType dtype : {DType::bf16, DType::f16}) {
      add(fmt::format("inv_freq rounded to {}, as when a whole model is cast", name_of(dtype)))
          .inputs["inv_freq"] = given.cast(dtype).cast(given.dtype());
    }
  }

  void add_tables() {
    const Tensor& sines = problem_.input("sin");
    if (sines.byte_count() > kMostCopiedBytes / 8) {
      return;
    }
    std::vector<double> negated = sines.values();
    std::ranges::transform(negated, negated.begin(), std::negate());
    add("a rotation the other way round: the sign of sin is reversed").inputs["sin"] =
        Tensor::from_values(sines.dtype(), sines.shape(), negated);
    if (sines.rank() == 3 && sines.dim(0) > 1) {
      add_cut_tables("the first batch item's tables for every item", 0, 1);
    }
    if (problem_.params.word("table_width") == "full") {
      add_cut_tables("tables of half width: it reads only the first half of each row", -1,
                     sines.dim(-1) / 2)
          .params = restated_.params.with_word("table_width", "half");
    } else {
      add("tables of full width, for half as many channels: say table_width=full",
          {"table_width=full", "rotary_dim=null"});
    }
  }

  Case& add_cut_tables(const std::string& description, int axis, int64_t size) {
    Case& reading = add(description);
    for (const char* table : {"cos", "sin"}) {
      reading.inputs[table] = problem_.input(table).slice(axis, 0, size);
    }
    return reading;
  }

  const Problem& problem_;
  Case restated_;
  Conventions found_;
};

}  // namespace

Case rope_with_free_base(const Problem& problem) {
  Case restated = restated_rope(problem);
  restated.inputs.erase("inv_freq");
  return restated;
}

Conventions rope_conventions(const Problem& problem) {
  return RopeReadings(problem).find();
}

}  // namespace attncheck::suites
