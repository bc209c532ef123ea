#include "core/schemas/rope_scaling.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"

namespace attncheck::schemas {
namespace {

using Setting = ParamSpec::Kind;

constexpr const char* kTrainedLength = "original_max_position_embeddings";
constexpr const char* kLongestLength = "max_position_embeddings";

const Names kScalingTypes = {"default", "linear", "llama3", "yarn", "longrope"};
const Names kFactorLists = {"short_factor", "long_factor"};

// Older configs have these.
const std::map<std::string, std::string> kOlderTypeNames = {{"mrope", "default"},
                                                            {"su", "longrope"}};

// Configs hold these beside the settings, and transformers' rotation does not read them.
const Names kIdleSettings = {"type", "finetuned", "llama_4_scaling_beta", "interleaved"};

std::string scaling_type_of(const Params& given) {
  const char* key = given.is_set("rope_type") ? "rope_type" : "type";
  if (!given.is_set(key)) {
    for (const auto& [name, value] : given.json().items()) {
      if (value.is_object()) {
        refuse("it has settings for each kind of layer. Pass those of one, such as '{}'", name);
      }
    }
    if (given.has("factor")) {
      refuse("it needs a 'rope_type': one of {}", join(kScalingTypes));
    }
    return "default";
  }
  const std::string typed = given.text(key);
  std::string type = kOlderTypeNames.contains(typed) ? kOlderTypeNames.at(typed) : typed;
  if (!contains(kScalingTypes, type)) {
    refuse("its {} is '{}', and those known are {}. Give other frequencies as `inv_freq`", key,
           typed, join(kScalingTypes));
  }
  return type;
}

std::vector<ParamSpec> settings_of(const std::string& type) {
  std::vector<ParamSpec> specs = {{"rope_theta", Setting::positive, "null"},
                                  {"partial_rotary_factor", Setting::positive, "null"},
                                  {"mrope_section", Setting::counts, "null"},
                                  {"mrope_interleaved", Setting::flag, "null"},
                                  {kTrainedLength, Setting::positive_count, "null"},
                                  {kLongestLength, Setting::positive_count, "null"}};
  const std::map<std::string, std::vector<ParamSpec>> own = {
      {"default", {}},
      {"linear", {{"factor", Setting::positive, ""}}},
      {"llama3",
       {{"factor", Setting::positive, ""},
        {"low_freq_factor", Setting::positive, ""},
        {"high_freq_factor", Setting::positive, ""}}},
      {"yarn",
       {{"factor", Setting::positive, "null"},
        {"attention_factor", Setting::positive, "null"},
        {"beta_fast", Setting::positive, "32"},
        {"beta_slow", Setting::positive, "1"},
        {"mscale", Setting::non_negative, "null"},
        {"mscale_all_dim", Setting::non_negative, "null"},
        {"truncate", Setting::flag, "true"}}},
      {"longrope",
       {{"factor", Setting::positive, "null"}, {"attention_factor", Setting::positive, "null"}}}};
  specs.insert(specs.end(), own.at(type).begin(), own.at(type).end());
  return specs;
}

Params without_nulls(const Params& settings) {
  nlohmann::json kept = nlohmann::json::object();
  for (const auto& [name, value] : settings.json().items()) {
    if (!value.is_null()) {
      kept[name] = value;
    }
  }
  return Params(std::move(kept));
}

Params without_all(Params settings, const Names& names) {
  for (const std::string& name : names) {
    settings = settings.without(name);
  }
  return settings;
}

Params with_factor_lists(Params resolved, const Params& given) {
  const auto is_positive = [](const nlohmann::json& item) { return item.is_number() && item > 0; };
  for (const std::string& name : kFactorLists) {
    const nlohmann::json list = given.json().value(name, nlohmann::json());
    if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_positive)) {
      refuse("'{}' has to be a list with a number above 0 for each pair of channels", name);
    }
    resolved = resolved.with_json(name, list.get<std::vector<double>>());
  }
  return resolved;
}

// Phi-3's config has both lengths beside the object, and no factor.
Params with_lengths(Params scaling) {
  if (!scaling.has(kTrainedLength) || scaling.integer(kTrainedLength) < 2) {
    refuse("it needs an '{}' of 2 or more. Some configs have that beside the object: copy it in",
           kTrainedLength);
  }
  if (!scaling.has("factor") && scaling.has(kLongestLength)) {
    return scaling.with_real("factor", scaling.real(kLongestLength) / scaling.real(kTrainedLength));
  }
  const bool is_idle = scaling.word("rope_type") == "longrope" && scaling.has("attention_factor");
  if (!scaling.has("factor") && !is_idle) {
    refuse("it needs a 'factor', or the config's '{}' to work that out from", kLongestLength);
  }
  return scaling;
}

double yarn_gain(double factor, double mscale) {
  return factor <= 1 ? 1 : 1 + 0.1 * mscale * std::log(factor);
}

}  // namespace

Params resolve_scaling(const Params& given) try {
  const std::string type = scaling_type_of(given);
  Params settings = without_all(without_nulls(given), kIdleSettings).without("rope_type");
  settings = type == "longrope" ? without_all(settings, kFactorLists) : settings;
  Params scaling =
      without_nulls(resolve_params(settings, settings_of(type))).with_word("rope_type", type);
  if (type == "longrope") {
    scaling = with_factor_lists(scaling, given);
  }
  if (type == "llama3" && scaling.real("high_freq_factor") < scaling.real("low_freq_factor")) {
    refuse("its 'high_freq_factor' is below its 'low_freq_factor'");
  }
  return type == "default" || type == "linear" ? scaling : with_lengths(scaling);
} catch (const InputError& error) {
  refuse("in parameter 'scaling': {}", error.what());
}

double attention_factor_of(const Params& scaling) {
  if (scaling.has("attention_factor")) {
    return scaling.real("attention_factor");
  }
  const std::string type = scaling.word("rope_type");
  if (type == "longrope") {
    const double log_factor = std::log(std::max(1.0, scaling.real("factor")));
    return std::sqrt(1 + log_factor / std::log(scaling.real(kTrainedLength)));
  }
  if (type != "yarn") {
    return 1;
  }
  const double factor = scaling.real("factor");
  const double mscale = scaling.json().value("mscale", 0.0);
  const double of_all = scaling.json().value("mscale_all_dim", 0.0);
  return mscale > 0 && of_all > 0 ? yarn_gain(factor, mscale) / yarn_gain(factor, of_all)
                                  : yarn_gain(factor, 1);
}

Params frequency_settings(const Params& scaling) {
  return without_all(scaling,
                     {"rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"});
}

}  // namespace attncheck::schemas
