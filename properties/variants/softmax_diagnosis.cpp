#include "properties/variants/softmax_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <set>

#include "core/presentations/page_pools.h"
#include "properties/variants/packing.h"
#include "properties/variants/softmax_mods.h"
#include "properties/variants/softmax_specialties.h"
#include "properties/variants/softmax_storage.h"
#include "properties/variants/softmax_weighting.h"
#include "reference/selected_keys.h"

namespace attncheck {
namespace {

int64_t key_count(const Problem& problem, int64_t b) {
  const Tensor* kv_len = problem.find("kv_len");
  return kv_len ? static_cast<int64_t>(kv_len->at({b})) : problem.dim("Lk");
}

suites::OwnSequence extent_around(const Problem& problem, int64_t b, int64_t query) {
  const suites::OwnSequence whole = {{0, problem.dim("Lq")}, {0, key_count(problem, b)}};
  return suites::own_sequence(problem, query).value_or(whole);
}

// All of its sequence's keys, where there are no chunks.
Range keys_in_chunk(const Problem& problem, int64_t b, int64_t query) {
  const Range keys = extent_around(problem, b, query).keys;
  const auto chunk = problem.params.optional_integer("attention_chunk");
  if (!chunk) {
    return keys;
  }
  const Range own = reference::chunk_around(query_position(problem, b, query) - keys.begin, *chunk);
  return {keys.begin + std::clamp<int64_t>(own.begin, 0, keys.size()),
          keys.begin + std::clamp<int64_t>(own.end, 0, keys.size())};
}

// Changing a parameter may make positions matter, which needs a corner.
Case reading(const Problem& problem, Names assignments) {
  if (!assignments[0].starts_with("align=")) {
    assignments.push_back("align=" + problem.params.word("align"));
  }
  return with_params(problem, assignments);
}

void add_geometry(const Problem& problem, Conventions& found) {
  const Params& params = problem.params;
  const std::string other = params.word("align") == "top_left" ? "bottom_right" : "top_left";
  found.push_back({fmt::format("the other causal corner, align={}", other),
                   reading(problem, {"align=" + other})});
  if (params.flag("causal")) {
    found.push_back({"causal=false: it ignores causality", reading(problem, {"causal=false"})});
    found.push_back({"a causal mask that lets each query see one key of the future",
                     reading(problem, {"causal=false", "window_right=1"})});
  } else {
    found.push_back({"causal=true", reading(problem, {"causal=true"})});
    found.push_back(
        {"causal=true with align=" + other, reading(problem, {"align=" + other, "causal=true"})});
  }
  for (const std::string side : {"window_left", "window_right"}) {
    if (const auto window = params.optional_integer(side)) {
      found.push_back(
          {side + " one key wider", reading(problem, {fmt::format("{}={}", side, *window + 1)})});
      found.push_back({side + " one key narrower",
                       reading(problem, {fmt::format("{}={}", side, *window - 1)})});
      found.push_back(
          {"no " + side + ": it ignores that window", reading(problem, {side + "=null"})});
    }
  }
}

void add_scores(const Problem& problem, Conventions& found) {
  const Params& params = problem.params;
  if (params.real("softcap") > 0) {
    found.push_back({"softcap=0: it ignores the softcap", reading(problem, {"softcap=0"})});
  }
  found.push_back({"scale=1: it does not scale the scores", reading(problem, {"scale=1"})});
  found.push_back({"the default scale 1/√D: it ignores `scale`", reading(problem, {"scale=null"})});
  const int64_t d = problem.dim("D");
  const auto power_of_two = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(d)));
  for (const int64_t padded : std::set{power_of_two, (d + 31) / 32 * 32, (d + 7) / 8 * 8}) {
    found.push_back({"a scale of 1/√D with D padded",
                     reading(problem, {fmt::format("scale={}", 1 / std::sqrt(padded))})});
  }
  const std::string base = params.word("lse_base") == "e" ? "2" : "e";
  const std::string empty = params.word("lse_empty") == "inf" ? "-inf" : "inf";
  found.push_back({"lse_base=" + base, reading(problem, {"lse_base=" + base})});
  found.push_back({"lse_empty=" + empty, reading(problem, {"lse_empty=" + empty})});
}

void add_head_mapping(const Problem& problem, Conventions& found) {
  const int64_t group = problem.dim("Hq") / problem.dim("Hkv");
  const int64_t bytes = problem.input("k").byte_count() + problem.input("v").byte_count();
  if (problem.dim("Hkv") == 1 || group == 1 || bytes > kMostCopiedBytes / group) {
    return;
  }
  Case tiled = problem.to_case();
  for (const std::string& name : tensors_by_key(problem.inputs)) {
    tiled.inputs[name] = concatenate(std::vector(group, problem.input(name)), 1);
  }
  found.push_back({"the head mapping h mod Hkv, in place of h / (Hq/Hkv)", tiled});
}

void add_key_changes(const Problem& problem, Conventions& found) {
  const Tensor* mask = problem.find("mask");
  if (mask != nullptr && mask->size() * byte_size(DType::f64) <= kMostCopiedBytes) {
    std::vector<double> flags = mask->values();
    std::ranges::transform(flags, flags.begin(), [](double flag) { return 1 - flag; });
    Case inverted = problem.to_case();
    inverted.inputs["mask"] = Tensor::from_values(DType::boolean, mask->shape(), flags);
    found.push_back({"the mask inverted, so that true hides", inverted});
  }
  const int64_t keys = problem.dim("Lk");
  if (problem.find("kv_len") != nullptr || mask != nullptr) {
    return;
  }
  std::set<int64_t> counts = {1};
  for (int64_t tile = 16; tile <= 1024; tile *= 2) {
    counts.insert({tile, keys % tile});
  }
  for (const int64_t dropped : counts) {
    if (dropped > 0 && dropped < keys) {
      Case shorter = problem.to_case();
      shorter.inputs["mask"] = Tensor::zeros(DType::boolean, {keys});
      shorter.inputs["mask"].slice(0, 0, keys - dropped).fill(1);
      found.push_back({fmt::format("the last {} keys dropped", dropped), shorter});
    }
  }
}

}  // namespace

int64_t query_position(const Problem& problem, int64_t b, int64_t query) {
  const bool from_end = problem.params.word("align") == "bottom_right";
  const auto [queries, keys] = extent_around(problem, b, query);
  return query + (from_end ? keys.end - queries.end : keys.begin - queries.begin);
}

Range keys_in_reach(const Problem& problem, int64_t b, int64_t query) {
  const Params& params = problem.params;
  const Range keys = keys_in_chunk(problem, b, query);
  const int64_t position = query_position(problem, b, query);
  const auto left = params.optional_integer("window_left");
  const auto right = params.flag("causal") ? 0 : params.optional_integer("window_right");
  const int64_t begin = left ? std::clamp(position - *left, keys.begin, keys.end) : keys.begin;
  return {begin, right ? std::clamp(position + *right + 1, begin, keys.end) : keys.end};
}

Conventions softmax_conventions(const Problem& problem) {
  Conventions found;
  suites::add_storage_readings(problem, found);
  suites::add_weighting_readings(problem, found);
  suites::add_mod_readings(problem, found);
  add_geometry(problem, found);
  add_head_mapping(problem, found);
  add_scores(problem, found);
  suites::add_specialty_readings(problem, found);
  add_key_changes(problem, found);
  if (problem.find("cu_seqlens") != nullptr) {
    found.push_back({"one long sequence: it ignores cu_seqlens",
                     without_inputs(problem, {"cu_seqlens", "cu_seqlens_k"})});
  }
  return found;
}

std::optional<std::string> softmax_hidden_by(const Problem& problem, const Shape& row,
                                             int64_t key) {
  const int64_t b = row[0];
  const Range reach = keys_in_reach(problem, b, row[2]);
  const Shape scores = {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")};
  const auto holds = [&](const char* name, double value) {
    const Tensor* tensor = problem.find(name);
    return tensor && tensor->broadcast_to(scores).at({b, row[1], row[2], key}) == value;
  };
  if (key >= key_count(problem, b)) {
    return fmt::format("kv_len={}", key_count(problem, b));
  }
  if (!extent_around(problem, b, row[2]).holds_key(key)) {
    return "cu_seqlens";
  }
  if (const Range chunk = keys_in_chunk(problem, b, row[2]);
      key < chunk.begin || key >= chunk.end) {
    return "attention_chunk=" + problem.params.text("attention_chunk");
  }
  if (key < reach.begin) {
    return "window_left=" + problem.params.text("window_left");
  }
  if (key >= reach.end) {
    return problem.params.flag("causal") ? "causal=true"
                                         : "window_right=" + problem.params.text("window_right");
  }
  if (auto mod = suites::hidden_by_mods(problem, row, key)) {
    return mod;
  }
  if (holds("mask", 0)) {
    return "the mask";
  }
  return holds("bias", -INFINITY) ? std::optional<std::string>("a bias of -inf")
                                  : suites::unselected_by(problem, row, key);
}

}  // namespace attncheck
