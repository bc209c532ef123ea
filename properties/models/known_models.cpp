// The models that --model knows by name, each as the few keys of its config.json that matter.
#include <algorithm>
#include <cctype>
#include <filesystem>

#include "core/bytes.h"
#include "core/error.h"
#include "properties/models/config.h"

namespace attncheck {
namespace {

struct KnownModel {
  const char* name;
  int64_t query_heads;
  int64_t key_heads;
  int64_t head_size;
  int64_t context;
  const char* more = "{}";
};

constexpr const char* kDeepSeekV3 =
    R"({"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512,
        "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1,
                         "original_max_position_embeddings": 4096}})";

constexpr const char* kLlama31 =
    R"({"rope_theta": 500000,
        "rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                         "high_freq_factor": 4, "original_max_position_embeddings": 8192}})";

constexpr const char* kGptOss =
    R"({"model_type": "gpt_oss", "sliding_window": 128, "rope_theta": 150000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32, "truncate": false,
                         "original_max_position_embeddings": 4096}})";

constexpr KnownModel kKnownModels[] = {
    {"llama-3-8b", 32, 8, 128, 8192,
     R"({"rope_theta": 500000, "hidden_size": 4096, "rms_norm_eps": 1e-5})"},
    {"llama-3-70b", 64, 8, 128, 8192,
     R"({"rope_theta": 500000, "hidden_size": 8192, "rms_norm_eps": 1e-5})"},
    {"llama-3.1-8b", 32, 8, 128, 131072, kLlama31},
    {"llama-3.1-70b", 64, 8, 128, 131072, kLlama31},
    {"qwen2.5-7b", 28, 4, 128, 131072},
    {"qwen3-8b", 32, 8, 128, 131072},
    {"qwen3-32b", 64, 8, 128, 131072},
    {"qwen3-235b", 64, 4, 128, 131072},
    {"qwen3-next", 16, 2, 256, 262144,
     R"({"linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
         "linear_num_key_heads": 16, "rope_theta": 10000000, "partial_rotary_factor": 0.25})"},
    {"gemma-2-9b", 16, 8, 256, 8192, R"({"model_type": "gemma2"})"},
    {"gemma-2-27b", 32, 16, 128, 8192, R"({"model_type": "gemma2", "query_pre_attn_scalar": 144})"},
    {"gemma-3-27b", 32, 16, 128, 131072,
     R"({"sliding_window": 1024, "query_pre_attn_scalar": 168})"},
    {"gpt-oss", 64, 8, 64, 131072, kGptOss},
    {"deepseek-v3", 128, 128, 192, 131072, kDeepSeekV3},
    {"mistral-7b", 32, 8, 128, 32768, R"({"sliding_window": 4096})"},
    {"phi-3-mini", 32, 32, 96, 4096, R"({"sliding_window": 2047})"},
    {"falcon-7b", 71, 1, 64, 2048},
    {"whisper-tiny", 6, 6, 64, 1500},
    {"whisper-large", 20, 20, 64, 1500},
    {"flux.1", 24, 24, 128, 0},
    {"wan2.1-14b", 40, 40, 128, 0},
};

std::vector<Model> make_known_models() {
  std::vector<Model> models;
  for (const KnownModel& known : kKnownModels) {
    const auto context = known.context > 0 ? std::optional(known.context) : std::nullopt;
    const Params config = Params::parse(known.more)
                              .with_integer("num_attention_heads", known.query_heads)
                              .with_integer("num_key_value_heads", known.key_heads)
                              .with_integer("head_dim", known.head_size)
                              .with_integer("max_position_embeddings", context);
    models.push_back(model_from_config(known.name, config));
  }
  Model absorbed = *std::ranges::find(models, "deepseek-v3", &Model::name);
  absorbed.name += "-absorbed";
  absorbed.layers.erase(absorbed.layers.begin());
  models.push_back(absorbed);
  return models;
}

// So that Llama-3-8B, llama3-8b and llama_3_8b are one name.
std::string letters_and_digits(const std::string& name) {
  std::string kept;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) {
      kept += static_cast<char>(std::tolower(letter));
    }
  }
  return kept;
}

}  // namespace

const std::vector<Model>& known_models() {
  static const std::vector<Model> kModels = make_known_models();
  return kModels;
}

Model find_model(const std::string& name) {
  std::error_code absent;
  const bool is_folder = std::filesystem::is_directory(name, absent);
  const auto file = is_folder ? std::filesystem::path(name) / "config.json" : name.c_str();
  Names names;
  for (const Model& model : known_models()) {
    names.push_back(model.name);
    if (letters_and_digits(model.name) == letters_and_digits(name) &&
        !std::filesystem::exists(file, absent)) {
      return model;
    }
  }
  if (!is_folder && !name.ends_with(".json") && !std::filesystem::exists(file, absent)) {
    refuse_unknown("model", name, names);
  }
  try {
    return model_from_config(name, Params::parse(Bytes::map(file).text()));
  } catch (const InputError& error) {
    refuse("--model {}: {}", file.string(), error.what());
  }
}

}  // namespace attncheck
