#include "properties/models/rope_layer.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/schemas/rope_scaling.h"

namespace attncheck {
namespace {

bool names_a_scaling(const Params& settings) {
  const char* key = settings.is_set("rope_type") ? "rope_type" : "type";
  return settings.is_set(key) && !contains({"default", "mrope"}, settings.text(key));
}

// One object for each kind of layer, as Gemma 3 has two.
std::vector<Params> settings_by_layer(const Params& config) {
  const char* key = config.is_set("rope_parameters") ? "rope_parameters" : "rope_scaling";
  const Params whole = config.is_set(key) ? config.nested(key) : Params();
  std::vector<Params> kinds;
  for (const nlohmann::json& value : whole.json()) {
    if (value.is_object()) {
      kinds.emplace_back(value);
    }
  }
  if (kinds.empty()) {
    kinds.push_back(whole);
  }
  if (names_a_scaling(whole) && config.is_set("rope_local_base_freq")) {
    kinds.push_back(Params().with_real("rope_theta", config.real("rope_local_base_freq")));
  }
  return kinds;
}

// With the lengths that stand beside the object.
Params scaling_in(Params settings, const Params& config) {
  const std::string trained = "original_max_position_embeddings";
  const std::string longest = "max_position_embeddings";
  if (config.is_set(trained)) {
    settings = settings.with_value_of(trained, config);
  }
  if (config.is_set(longest)) {
    settings = settings.with_value_of(longest, config);
    if (!settings.is_set(trained)) {
      settings = settings.with_json(trained, config.json().at(longest));
    }
  }
  return schemas::frequency_settings(schemas::resolve_scaling(settings)).without(longest);
}

std::string section_layout_in(const Params& settings, const Params& config) {
  const std::string family = config.is_set("model_type") ? config.text("model_type") : "";
  if (!family.empty() && !family.starts_with("qwen2") && !family.starts_with("qwen3")) {
    return "";
  }
  const bool takes_turns = family.starts_with("qwen3") || (settings.is_set("mrope_interleaved") &&
                                                           settings.flag("mrope_interleaved"));
  return takes_turns ? "interleaved" : "contiguous";
}

// The parameters of `rope` for one kind of layer, or nothing without a base.
std::optional<Params> rope_params_in(const Params& settings, const Params& config,
                                     int64_t head_size) {
  const auto number = [&](const char* key, double otherwise) {
    const Params& holder = settings.is_set(key) ? settings : config;
    return holder.is_set(key) ? holder.real(key) : otherwise;
  };
  if (number("rope_theta", 0) == 0) {
    return std::nullopt;
  }
  Params params = Params().with_real("base", number("rope_theta", 0));
  if (const double share = number("partial_rotary_factor", 1); share < 1) {
    params = params.with_real("rotary_dim", std::floor(share * static_cast<double>(head_size)));
  }
  if (names_a_scaling(settings)) {
    params = params.with_json("scaling", scaling_in(settings, config).json());
  }
  return params;
}

// The default comes first.
void add_to_menu(ModelLayer& layer, const std::string& param, const std::string& value,
                 const std::string& default_value) {
  Names& menu = layer.menus[param];
  if (!contains(menu, value)) {
    menu.insert(value == default_value ? menu.begin() : menu.end(), value);
  }
  if (value != default_value && !contains(layer.needs, param)) {
    layer.needs.push_back(param);
  }
}

// Text has one position on all axes, and is then rotated as by a model without sections.
void add_sections(ModelLayer& layer, const Params& settings, const Params& config, Params& params) {
  if (!settings.is_set("mrope_section")) {
    return;
  }
  const std::string layout = section_layout_in(settings, config);
  if (layout.empty()) {
    layer.unread.emplace_back("mrope_section");
    return;
  }
  params = params.with_integers("sections", settings.integers("mrope_section"));
  layer.menus["sections"].push_back(params.text("sections"));
  layer.menus["section_layout"] = {layout};
  layer.wishes = layout == "contiguous" ? Names{"sections"} : Names{"sections", "section_layout"};
}

}  // namespace

std::optional<ModelLayer> rope_layer(const Params& config, const Shape& heads, int64_t head_size) {
  ModelLayer layer{.variant = "rope",
                   .heads = {{"H", heads}},
                   .widths = {{"D", head_size}},
                   .menus = {{"sections", {"null"}}, {"attention_factor", {"null"}}},
                   .holders = {"cos", "inv_freq"},
                   .held = {"base", "scaling"}};
  const std::vector<Params> kinds = settings_by_layer(config);
  for (const Params& settings : kinds) {
    auto params = rope_params_in(settings, config, head_size);
    if (!params) {
      return std::nullopt;
    }
    add_sections(layer, settings, config, *params);
    // Refuses lists and sections that do not fit the head.
    validate({"rope", *params, {{"x", Tensor::zeros(DType::f32, {0, 1, 0, head_size})}}});
    const auto number = [&](const char* name) { return fmt::format("{}", params->real(name)); };
    add_to_menu(layer, "base", number("base"), "10000");
    add_to_menu(layer, "rotary_dim", params->has("rotary_dim") ? number("rotary_dim") : "null",
                "null");
    add_to_menu(layer, "scaling", params->has("scaling") ? params->text("scaling") : "null",
                "null");
  }
  layer.is_dispensable = contains(layer.needs, "scaling") || kinds.size() > 1;
  return layer;
}

}  // namespace attncheck
