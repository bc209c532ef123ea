#include "properties/conventions/questions.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "properties/variants/decisions.h"

namespace attncheck::conventions {
namespace {

using Kind = Question::Kind;

Params assigned(const std::string& assignment) {
  return Params::from_assignments({assignment});
}

std::vector<Params> reals(const std::string& param, const std::set<double>& values) {
  std::vector<Params> answers;
  answers.reserve(values.size());
  for (const double value : values) {
    answers.push_back(Params().with_real(param, value));
  }
  return answers;
}

// Gemma's 144 and 168, DeepSeek's 192 and 0.135, what people type, and these head sizes.
std::vector<Params> built_in_scales(std::vector<double> sizes = {}) {
  std::set<double> scales = {1.0 / 128, 0.01, 1.0 / 64, 0.02, 1.0 / 32, 0.05, 0.1, 0.15,
                             0.2,       0.25, 0.3,      0.4,  0.5,      1,    2};
  sizes.insert(sizes.end(), {144, 168, 192});
  for (const double size : sizes) {
    scales.insert(1 / std::sqrt(size));
  }
  scales.insert(std::pow(1 + 0.1 * std::log(40), 2) / std::sqrt(192));
  return reals("scale", scales);
}

std::string meaning_of_scale(const Params& answer) {
  if (!answer.is_set("scale")) {
    return "1/√D";
  }
  const double scale = answer.real("scale");
  const double size = 1 / (scale * scale);
  const bool is_root = size > 1 && std::abs(size - std::round(size)) < 1e-6;
  return fmt::format("{:.6g}{} at every D. If you meant 1/√D, that is a bug", scale,
                     is_root ? fmt::format(", which is 1/√{:.0f},", size) : "");
}

std::vector<Telling> scale_tellings() {
  return {{.channels = 2}, {.channels = 0.5}, {.params = {"scale=0.3"}}};
}

// The root of a usual head size, at another size, comes from a padded or hard-coded head: a fault.
Question scale_of_root() {
  return {"scale", Kind::single,     built_in_scales(), assigned("scale=null"),
          "1/√D",  meaning_of_scale, scale_tellings()};
}

// A window of under four keys is more likely a slip than a design.
std::vector<Params> built_in_windows(const Names& sides) {
  std::set<int64_t> sizes = {199, 200, 249, 250, 499, 500, 999, 1000};
  for (int64_t size = 3; size <= 4096; ++size) {
    const int64_t step = size <= 128 ? 1 : size <= 512 ? 64 : 256;
    if (size % step == 0 || (size + 1) % step == 0) {
      sizes.insert(size);
    }
  }
  std::vector<Params> answers;
  for (const int64_t size : sizes) {
    Params answer;
    for (const std::string& side : sides) {
      answer = answer.with_integer(side, size);
    }
    answers.push_back(answer);
  }
  return answers;
}

std::string meaning_of_window(const Params& answer) {
  const int64_t left = answer.integer("window_left");
  if (answer.has("window_right")) {
    return fmt::format("built in: a query sees its own key and {} on each side", left);
  }
  return fmt::format(
      "built in: a query sees its own key and the {} before it, as under transformers' "
      "sliding_window={}",
      left, left + 1);
}

Question causality(bool usual) {
  const auto meaning = [](const Params& answer) -> std::string {
    return answer.flag("causal") ? "built in: no token sees a later one"
                                 : "none: a token sees later ones too";
  };
  const Params by_default = Params().with_flag("causal", usual);
  return {"causality", Kind::tangled,       {Params().with_flag("causal", !usual)},
          by_default,  meaning(by_default), meaning};
}

// Positions matter under each of these, and under causality that is built in.
std::vector<Telling> unequal_lengths() {
  std::vector<Telling> tellings;
  for (const Telling& option :
       {Telling{}, Telling{.params = {"causal=true"}}, Telling{.params = {"window_left=16"}},
        Telling{.always = {"alibi_slopes"}}}) {
    for (const auto& [queries, keys] : {std::pair(0.5, 1.0), {1, 2}, {2, 1}, {0, 1}}) {
      tellings.push_back(option);
      tellings.back().queries = queries;
      tellings.back().keys = keys;
    }
  }
  return tellings;
}

Question causal_corner() {
  const auto meaning = [](const Params& answer) -> std::string {
    return answer.word("align") == "top_left"
               ? "top left: query i stands at key i, as in PyTorch"
               : "bottom right: the last query stands at the last key, as in FlashAttention";
  };
  return {"causal corner",
          Kind::tangled,
          {assigned("align=top_left"), assigned("align=bottom_right")},
          {},
          "",
          meaning,
          unequal_lengths()};
}

std::vector<Telling> rows_without_keys() {
  return {{.always = {"mask"}, .preferred = {suites::prefer::empty_rows(true)}},
          {.always = {"kv_len"}, .gains = {{"kv_len", 0}}},
          {.params = {"causal=true", "align=bottom_right"}, .queries = 2},
          {.params = {"window_left=16"}, .queries = 2}};
}

std::vector<Question> lse_questions() {
  const auto base = [](const Params& answer) -> std::string {
    return answer.text("lse_base") == "2" ? "2, as in FlashInfer" : "e";
  };
  const auto empty = [](const Params& answer) -> std::string {
    return answer.text("lse_empty") == "inf" ? "+inf, as in FlashAttention" : "-inf";
  };
  // In one of the two, some sink outweighs all the keys.
  const std::vector<Telling> loud_sinks = {{.always = {"sinks"}, .gains = {{"sinks", 4}}},
                                           {.always = {"sinks"}, .gains = {{"sinks", -4}}}};
  const auto sinks = [](const Params&) -> std::string { return "left out, as in FlashMLA"; };
  return {{"lse base",
           Kind::single,
           {Params().with_word("lse_base", "2")},
           assigned("lse_base=e"),
           "e",
           base,
           {},
           "lse"},
          {"lse of empty rows",
           Kind::single,
           {Params().with_word("lse_empty", "inf")},
           Params().with_word("lse_empty", "-inf"),
           "-inf",
           empty,
           rows_without_keys(),
           "lse"},
          {"sinks in lse",
           Kind::single,
           {assigned("lse_sinks=false")},
           {},
           "counted",
           sinks,
           loud_sinks,
           "lse"}};
}

std::vector<Question> softmax_questions() {
  const auto softcap = [](const Params& answer) {
    return fmt::format("built in: {:g}", answer.real("softcap"));
  };
  const auto sigmoid = [](const Params&) -> std::string { return "sigmoid, with no sum"; };
  const auto any = [](const Params&) -> std::string {
    return "some finite numbers, or another lse. That is safe only if no caller reads them";
  };
  std::vector<Question> questions = {
      causal_corner(),
      causality(/*usual=*/false),
      scale_of_root(),
      {"window",
       Kind::single,
       built_in_windows({"window_left"}),
       {},
       "",
       meaning_of_window,
       {{.queries = 10, .keys = 10}}},
      {"window",
       Kind::single,
       built_in_windows({"window_left", "window_right"}),
       {},
       "",
       meaning_of_window},
      {"softcap",
       Kind::single,
       reals("softcap", {5, 10, 15, 20, 25, 30, 40, 50, 100}),
       {},
       "",
       softcap,
       {{.gains = {{"q", 8}}}}},
      {"weights", Kind::tangled, {assigned("weight=sigmoid")}, {}, "", sigmoid},
      {"empty rows",
       Kind::leniency,
       {assigned("empty_rows=any")},
       {},
       "zeros",
       any,
       rows_without_keys()}};
  std::ranges::move(lse_questions(), std::back_inserter(questions));
  return questions;
}

Question epsilon(const std::set<double>& others, std::vector<Telling> tellings) {
  const auto meaning = [](const Params& answer) {
    return fmt::format("{:g}", answer.real("epsilon"));
  };
  return {"epsilon", Kind::single, reals("epsilon", others), assigned("epsilon=1e-6"),
          "1e-06",   meaning,      std::move(tellings)};
}

std::vector<Question> linear_questions() {
  const auto features = [](const Params& answer) { return answer.word("feature_map"); };
  const auto normalizer = [](const Params& answer) -> std::string {
    const std::string kind = answer.word("normalize");
    return kind == "none"      ? "none"
           : kind == "epsilon" ? "by the sum of the weights plus epsilon"
                               : "by the sum of the weights, and 0 where that is within 1e-10 of 0";
  };
  const auto scale = [](const Params& answer) {
    return fmt::format("{:.6g} at every D", answer.real("scale"));
  };
  const Params guard = assigned("normalize=guard");
  return {causality(/*usual=*/true),
          {"feature map",
           Kind::tangled,
           {assigned("feature_map=identity")},
           assigned("feature_map=elu1"),
           "elu1",
           features},
          {"normalization",
           Kind::tangled,
           {assigned("normalize=epsilon"), assigned("normalize=none")},
           guard,
           normalizer(guard),
           normalizer,
           {{.probe = "tiny features"}, {.probe = "near the guard"}}},
          epsilon({1e-12, 1e-10, 1e-9, 1e-8, 1e-7, 1e-5, 1e-4, 1e-3},
                  {{.params = {"normalize=epsilon", "epsilon=100"}}}),
          {"scale", Kind::single, built_in_scales({32, 64, 80, 96, 128, 256, 512, 576}),
           assigned("scale=1"), "1", scale, scale_tellings()}};
}

std::vector<Question> delta_questions() {
  const auto norm = [](const Params&) -> std::string {
    return "built in, as under use_qk_l2norm_in_kernel";
  };
  return {{"norm of q and k", Kind::tangled, {assigned("qk_norm=true")}, {}, "none", norm},
          scale_of_root()};
}

// Those of known models.
const std::set<double> kOtherBases = {100, 1e3, 2.5e4, 5e4, 1e5, 1.5e5, 1.6e5, 5e5, 1e6, 5e6, 1e7};

std::vector<Question> rope_questions() {
  const auto pairing = [](const Params& answer) -> std::string {
    return answer.flag("interleaved") ? "neighbours, as in Meta's Llama code"
                                      : "halves, as in transformers";
  };
  const auto base = [](const Params& answer) { return fmt::format("{:.0f}", answer.real("base")); };
  const auto rotated = [](const Params& answer) {
    return fmt::format("the first {} at every D", answer.integer("rotary_dim"));
  };
  std::vector<Params> widths;
  for (const int64_t width : {8, 16, 32, 64}) {
    widths.push_back(Params().with_integer("rotary_dim", width));
  }
  const Params halves = assigned("interleaved=false");
  // The narrow head comes first. A kernel that rotates all of that has no fixed number.
  return {
      {"pairing", Kind::tangled, {assigned("interleaved=true")}, halves, pairing(halves), pairing},
      {"base", Kind::tangled, reals("base", kOtherBases), assigned("base=10000"), "10000", base},
      {"rotated channels",
       Kind::tangled,
       widths,
       {},
       "all",
       rotated,
       {{.channels = 0.5}, {.channels = 2}}}};
}

std::vector<Question> rmsnorm_questions() {
  // Mean squares of about 1e-12 and 4e-6. PyTorch's default is 2^-23.
  return {epsilon(
      {1e-12, 1e-8, 0x1p-23, 1e-5, 1e-4},
      {{.gains = {{"x", 0x1p-20}}}, {.gains = {{"x", 0x1p-9}}}, {.params = {"epsilon=1"}}})};
}

std::vector<Question> hybrid_questions() {
  const auto base = [](const Params& answer) {
    return fmt::format("{:.0f}", answer.real("rope_base"));
  };
  return {causality(/*usual=*/true),
          {"RoPE's base", Kind::single, reals("rope_base", kOtherBases),
           assigned("rope_base=10000"), "10000", base}};
}

}  // namespace

std::vector<Question> questions_about(const Variant& variant) {
  static const std::map<std::string, std::vector<Question> (*)()> kQuestions = {
      {"softmax", softmax_questions},         {"linear", linear_questions},
      {"gated_delta", delta_questions},       {"rope", rope_questions},
      {"rmsnorm", rmsnorm_questions},         {"hybrid", hybrid_questions},
      {"transformer_layer", hybrid_questions}};
  const auto found = kQuestions.find(variant.name);
  return found == kQuestions.end() ? std::vector<Question>() : found->second();
}

std::vector<Habit> habits_in(const Variant& variant) {
  if (!variant.has_param("window_left")) {
    return {};
  }
  return {{"head mapping",
           {.query_heads = 2},
           "each key head serves consecutive query heads",
           {{"h mod Hkv",
             "query head h reads key head h mod Hkv. No option states that, since models group "
             "consecutive heads. If it is meant, reorder the heads in your wrapper"}}},
          {"window's edge",
           {.params = {"window_left=16"}},
           "window_left counts the keys before the query's own, as in FlashAttention",
           {{"window_left one key narrower",
             "window_left counts the query's own key, as transformers' sliding_window does. No "
             "option states that. If it is meant, pass on window_left + 1 in your wrapper"},
            {"window_left one key wider", "one key further back than window_left says"}}}};
}

}  // namespace attncheck::conventions
