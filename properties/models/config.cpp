#include "properties/models/config.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "properties/generators/edges.h"
#include "properties/models/rope_layer.h"

namespace attncheck {
namespace {

// The keys of the language model. Each family has its own names for the same figures.
class Config {
 public:
  explicit Config(const nlohmann::json& json) : keys_(json) {
    if (json.contains("text_config") && json.at("text_config").is_object()) {
      keys_ = json.at("text_config");
    }
    // A saved file may leave out what its class has as defaults.
    keys_ = merged(defaults_of(keys_.value("model_type", "")), keys_);
  }

  const nlohmann::json& keys() const { return keys_; }
  std::string family() const { return keys_.value("model_type", ""); }
  bool has(const std::string& key) const { return keys_.contains(key) && !keys_.at(key).is_null(); }

  // The keys that are set to something, and hold one of these words.
  Names keys_with(const Names& words) const {
    Names found;
    for (const auto& [key, value] : keys_.items()) {
      const auto is_in_key = [&, &name = key](const std::string& word) {
        return name.find(word) != std::string::npos;
      };
      if (!value.is_null() && value != false && std::ranges::any_of(words, is_in_key)) {
        found.push_back(key);
      }
    }
    return found;
  }

  bool flag(const std::string& key, bool fallback = false) const {
    return has(key) ? keys_.at(key).get<bool>() : fallback;
  }

  double number(const std::string& key, double fallback) const {
    if (has(key) && !(keys_.at(key).is_number() && keys_.at(key) >= 0)) {
      refuse("{} is {}, where a number from 0 on is expected", key, keys_.at(key).dump());
    }
    return has(key) ? keys_.at(key).get<double>() : fallback;
  }

  // The first of these that it has.
  std::optional<int64_t> find_size(const Names& keys) const {
    for (const std::string& key : keys) {
      if (has(key) && !(keys_.at(key).is_number_integer() && keys_.at(key) > 0)) {
        refuse("{} is {}, where a whole number above 0 is expected", key, keys_.at(key).dump());
      }
      if (has(key)) {
        return keys_.at(key).get<int64_t>();
      }
    }
    return std::nullopt;
  }

  int64_t size(const Names& keys) const {
    const auto found = find_size(keys);
    if (!found) {
      refuse("it has no {}", join(keys, " or "));
    }
    return *found;
  }

  Config part(const std::string& key) const {
    return Config(has(key) ? keys_.at(key) : nlohmann::json::object());
  }

  Names words(const std::string& key) const {
    return has(key) ? keys_.at(key).get<Names>() : Names();
  }

 private:
  static nlohmann::json merged(nlohmann::json defaults, const nlohmann::json& given) {
    defaults.update(given);
    return defaults;
  }

  static nlohmann::json defaults_of(const std::string& family) {
    nlohmann::json defaults = nlohmann::json::object();
    if (family == "gemma2" || family == "gemma3_text") {
      defaults = {{"num_attention_heads", 8},
                  {"num_key_value_heads", 4},
                  {"head_dim", 256},
                  {"query_pre_attn_scalar", 256},
                  {"sliding_window", 4096},
                  {"max_position_embeddings", family == "gemma2" ? 8192 : 131072}};
    }
    if (family == "gemma2") {
      defaults["attn_logit_softcapping"] = 50;
    }
    if (family == "llama4_text") {
      defaults["attention_chunk_size"] = 8192;
    }
    if (family == "falcon" || family == "gpt_bigcode") {
      defaults["multi_query"] = true;
    }
    return defaults;
  }

  nlohmann::json keys_;
};

const Names kHiddenSize = {"hidden_size", "n_embd", "n_embed", "d_model"};

int64_t query_heads(const Config& config) {
  return config.size({"num_attention_heads", "n_head", "n_heads", "num_heads",
                      "decoder_attention_heads", "encoder_attention_heads"});
}

int64_t key_heads(const Config& config) {
  if (config.flag("multi_query") && !config.flag("new_decoder_architecture")) {
    return 1;
  }
  return config.find_size({"num_key_value_heads", "num_kv_heads", "n_head_kv"})
      .value_or(query_heads(config));
}

int64_t head_size(const Config& config) {
  const auto named = config.find_size({"head_dim", "d_kv", "kv_channels"});
  return named ? *named : std::max<int64_t>(1, config.size(kHiddenSize) / query_heads(config));
}

Config rope_settings(const Config& config) {
  return config.part(config.has("rope_parameters") ? "rope_parameters" : "rope_scaling");
}

std::string as_value(double number) {
  return fmt::format("{}", number);
}

// Nothing where it is D^-1/2.
std::optional<double> own_scale(const Config& config) {
  if (config.has("query_pre_attn_scalar")) {
    const double scalar = config.number("query_pre_attn_scalar", 0);
    const bool is_usual = scalar == static_cast<double>(head_size(config));
    return is_usual ? std::nullopt : std::optional(1 / std::sqrt(scalar));
  }
  if (config.has("attention_multiplier")) {
    return config.number("attention_multiplier", 0);
  }
  const bool unscaled = config.has("d_kv") || config.family() == "gpt_neo" ||
                        !config.flag("scale_attn_weights", true);
  return unscaled ? std::optional(1.0) : std::nullopt;
}

void set_option(ModelLayer& layer, const std::string& param, const std::optional<double>& value,
                const std::string& otherwise) {
  layer.menus[param] = {value ? as_value(*value) : otherwise};
  if (value) {
    layer.needs.push_back(param);
  }
}

void set_tensor(ModelLayer& layer, const std::string& tensor, bool used) {
  (used ? layer.always : layer.without).push_back(tensor);
  if (used) {
    layer.needs.push_back(tensor);
  }
}

void set_window(ModelLayer& layer, const Config& config) {
  layer.menus["window_right"] = {"null"};
  Names& windows = layer.menus["window_left"] = {"null"};
  if (config.has("local_attention") && config.family().starts_with("modernbert")) {
    // It counts both sides.
    windows.push_back(std::to_string(config.size({"local_attention"}) / 2));
    layer.menus["window_right"] = windows;
    layer.needs.insert(layer.needs.end(), {"window_left", "window_right"});
    return;
  }
  const char* key = config.family() == "gpt_neo" ? "window_size" : "sliding_window";
  const Names types = config.words("layer_types");
  const bool slides = config.flag("use_sliding_window", true) &&
                      (types.empty() || contains(types, "sliding_attention"));
  if (slides && config.number(key, 0) > 0) {
    // It counts the query's own token. Any model also runs prompts that the window does not cut.
    windows.push_back(std::to_string(config.size({key}) - 1));
    layer.needs.emplace_back("window_left");
  }
}

// Llama 4 has chunks in three layers of four.
void set_chunk(ModelLayer& layer, const Config& config) {
  const auto chunk = config.find_size({"attention_chunk_size"});
  const Names types = config.words("layer_types");
  if (chunk && (types.empty() || contains(types, "chunked_attention"))) {
    layer.menus["attention_chunk"] = {"null", std::to_string(*chunk)};
    layer.needs.emplace_back("attention_chunk");
  } else if (config.keys_with({"attention_chunk"}).empty()) {
    layer.without.emplace_back("attention_chunk");
  }
}

// Families are many. Where a key that is not known here may set a parameter, all its values are
// tried.
void free_what_is_unread(ModelLayer& layer, const Config& config) {
  Names known = {"sliding_window",          "use_sliding_window",      "max_window_layers",
                 "sliding_window_pattern",  "_sliding_window_pattern", "attn_logit_softcapping",
                 "final_logit_softcapping", "scale_attn_weights",      "query_pre_attn_scalar",
                 "attention_chunk_size"};
  if (config.family() == "gpt_neo" || config.family().starts_with("modernbert")) {
    known.insert(known.end(), {"window_size", "local_attention"});
  }
  if (config.family() == "llama4_text") {
    // It scales the queries before attention is called.
    known.emplace_back("attn_scale");
  }
  const std::pair<Names, Names> hints[] = {
      {{"window", "local_att", "attention_chunk"}, {"window_left", "window_right"}},
      {{"softcap", "logit_cap"}, {"softcap"}},
      {{"attn_scal", "attention_scal", "softmax_scal", "scale_attn", "scale_qk"}, {"scale"}}};
  for (const auto& [words, params] : hints) {
    for (const std::string& key : config.keys_with(words)) {
      if (!contains(known, key)) {
        layer.unread.push_back(key);
        std::ranges::for_each(params, [&](const std::string& param) { layer.menus.erase(param); });
      }
    }
  }
}

ModelLayer attention_layer(const Config& config, int64_t hkv, Dims widths,
                           std::optional<double> scale) {
  if (query_heads(config) % hkv != 0) {
    refuse("its {} query heads are no multiple of its {} key heads", query_heads(config), hkv);
  }
  ModelLayer layer{"softmax", {{"Hq", {query_heads(config)}}, {"Hkv", {hkv}}}, std::move(widths)};
  layer.length = "Lk";
  set_option(layer, "scale", scale, "null");
  const double softcap = config.number("attn_logit_softcapping", 0);
  set_option(layer, "softcap", softcap > 0 ? std::optional(softcap) : std::nullopt, "0");
  set_window(layer, config);
  set_chunk(layer, config);
  set_tensor(layer, "sinks", config.family() == "gpt_oss");
  set_tensor(layer, "alibi_slopes",
             config.flag("alibi") || config.part("attn_config").flag("alibi") ||
                 config.family() == "bloom");
  if (config.has("relative_attention_num_buckets")) {
    set_tensor(layer, "bias", true);
  }
  free_what_is_unread(layer, config);
  return layer;
}

// As prefill runs it, and as decoding does, with the projections absorbed into q.
std::vector<ModelLayer> latent_layers(const Config& config) {
  const int64_t rotated = config.size({"qk_rope_head_dim"});
  const int64_t d = config.size({"qk_nope_head_dim"}) + rotated;
  const int64_t latent = config.size({"kv_lora_rank"});
  const Config rope = rope_settings(config);
  const double yarn = 1 + 0.1 * rope.number("mscale_all_dim", 0) *
                              std::log(std::max(1.0, rope.number("factor", 1)));
  const double scale = yarn * yarn / std::sqrt(static_cast<double>(d));
  const Dims plain = {{"D", d}, {"Dv", config.size({"v_head_dim"})}};
  return {attention_layer(config, query_heads(config), plain,
                          yarn == 1 ? std::nullopt : std::optional(scale)),
          attention_layer(config, 1, {{"D", latent + rotated}, {"Dv", latent}}, scale)};
}

ModelLayer delta_layer(const Config& config, int64_t key_heads) {
  ModelLayer layer{"gated_delta",
                   {{"Hq", {key_heads}}, {"H", {key_heads}}},
                   {{"D", config.size({"linear_key_head_dim"})},
                    {"Dv", config.size({"linear_value_head_dim"})}}};
  set_tensor(layer, "beta", true);
  set_tensor(layer, "log_decay", true);
  layer.without.push_back(name_of(Edge::channel_decay));
  return layer;
}

// With q and k repeated for each head of v, and as the model has them.
void add_delta_layers(const Config& config, Model& model) {
  const int64_t value_heads = config.size({"linear_num_value_heads"});
  const int64_t key_heads = config.find_size({"linear_num_key_heads"}).value_or(value_heads);
  model.layers.emplace_back(delta_layer(config, value_heads)).without.emplace_back("value_heads");
  if (key_heads < value_heads) {
    ModelLayer& grouped = model.layers.emplace_back(delta_layer(config, key_heads));
    grouped.heads["Hv"] = {value_heads};
    grouped.specialty = "value_heads";
  }
}

void add_rope_layer(const Config& config, Model& model) try {
  // Latent attention rotates a part of each query, and one key that all heads share.
  const bool is_latent = config.has("kv_lora_rank");
  const int64_t d = is_latent ? config.size({"qk_rope_head_dim"}) : head_size(config);
  Shape heads = {query_heads(config), is_latent ? 1 : key_heads(config)};
  heads.resize(heads[0] == heads[1] ? 1 : 2);
  if (auto layer = rope_layer(Params(config.keys()), heads, d)) {
    layer->is_dispensable = layer->is_dispensable || is_latent;
    model.layers.push_back(*layer);
  }
} catch (const InputError& error) {
  model.unstated["rope"] = error.what();
}

ModelLayer norm_layer(const Config& config) {
  ModelLayer layer{"rmsnorm", {}, {{"C", config.size(kHiddenSize)}}};
  const double epsilon = config.number("rms_norm_eps", 0);
  set_option(layer, "epsilon", epsilon == 1e-6 ? std::nullopt : std::optional(epsilon), "1e-6");
  return layer;
}

Model read_model(const std::string& name, const Config& config) {
  Model model{name};
  model.context = config
                      .find_size({"max_position_embeddings", "n_positions", "max_seq_len",
                                  "max_source_positions"})
                      .value_or(0);
  if (config.has("kv_lora_rank")) {
    model.layers = latent_layers(config);
  } else {
    const int64_t d = head_size(config);
    const Dims widths = {{"D", d}, {"Dv", config.find_size({"v_head_dim"}).value_or(d)}};
    model.layers = {attention_layer(config, key_heads(config), widths, own_scale(config))};
  }
  if (config.has("linear_num_value_heads")) {
    add_delta_layers(config, model);
  }
  add_rope_layer(config, model);
  if (config.has("rms_norm_eps")) {
    model.layers.push_back(norm_layer(config));
  }
  return model;
}

}  // namespace

Model model_from_config(const std::string& name, const Params& config) try {
  return read_model(name, Config(config.json()));
} catch (const nlohmann::json::exception& error) {
  refuse("a value has the wrong type: {}", error.what());
}

}  // namespace attncheck
