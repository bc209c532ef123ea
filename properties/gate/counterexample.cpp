#include "properties/gate/counterexample.h"

#include <rapidcheck/seq/Create.h>
#include <rapidcheck/shrink/Shrink.h>

#include <nlohmann/json.hpp>

#include <set>

#include "core/error.h"

namespace attncheck {
namespace {

// Simpler values for one choice: toward 0 by halving, and the edges of tiles on the way.
Shape simpler_values(int64_t value) {
  std::set<int64_t> values;
  auto toward_zero = rc::shrink::towards<int64_t>(value, 0);
  while (const auto next = toward_zero.next()) {
    values.insert(*next);
  }
  for (int64_t power = 1; power < value; power *= 2) {
    values.insert({power, power + 1});
  }
  values.erase(value);
  return {values.begin(), values.end()};
}

bool is_simpler(const Generated& a, const Generated& b) {
  const auto weight = [](const Generated& generated) {
    int64_t total = 0;
    for (const auto& [name, value] : generated.recipe.choices) {
      total += value;
    }
    return total;
  };
  return weight(a) < weight(b);
}

uint64_t fingerprint(const Case& stored) {
  uint64_t hash = mix(mix(0, stored.params.describe()), stored.annotations.describe());
  for (const auto& [name, tensor] : stored.inputs) {
    const Tensor packed = tensor.contiguous();
    hash = mix(hash, name + to_string(tensor.shape()));
    hash = mix(hash,
               std::string_view(reinterpret_cast<const char*>(packed.data()), packed.byte_count()));
  }
  return hash;
}

}  // namespace

std::vector<Examination> rerun(const Counterexample& example,
                               const std::vector<const Candidate*>& candidates) {
  Subject subject(example.problem, example.limits, example.seed, example.copies);
  return examine(subject, candidates,
                 {example.violated, example.graded, {example.violated}, /*find_tightest=*/false});
}

Generated shrink(Generated failing, const Limits& limits,
                 const std::function<bool(const Generated&)>& fails,
                 const std::function<bool()>& keep_going) {
  const auto improves = [&](size_t place, int64_t value) {
    Recipe recipe = failing.recipe;
    recipe.choices[place].second = value;
    try {
      Generated smaller = generate(recipe, limits);
      if (!is_simpler(smaller, failing) || !fails(smaller)) {
        return false;
      }
      failing = std::move(smaller);
      return true;
    } catch (const InputError&) {
      return false;
    }
  };
  for (bool progress = true; progress;) {
    progress = false;
    for (size_t place = 0; place < failing.recipe.choices.size(); ++place) {
      for (const int64_t value : simpler_values(failing.recipe.choices[place].second)) {
        if (!keep_going()) {
          return failing;
        }
        if (improves(place, value)) {
          progress = true;
          break;
        }
      }
    }
  }
  return failing;
}

std::filesystem::path save_counterexample(const std::filesystem::path& folder,
                                          const Counterexample& example) {
  Case stored = example.problem.to_case();
  const nlohmann::json replay = {{"property", example.violated},
                                 {"probe", example.probe},
                                 {"graded", example.graded},
                                 {"seed", std::to_string(example.seed)},
                                 {"dims", example.limits.dims.items()},
                                 {"fixed", example.limits.params.json()},
                                 {"layout", example.layout},
                                 {"device", example.device}};
  stored.annotations = Params()
                           .with_word("dtype", name_of(example.problem.storage))
                           .with_word("contract", example.contract)
                           .with_json("replay", replay);
  stored.expected =
      Expectation(example.problem, reference::kDigits50WorkForOneCase, example.copies).outputs();
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    refuse("cannot make the folder {}: {}", folder.string(), error.message());
  }
  auto file =
      folder / fmt::format("{}-{:08x}.safetensors", stored.variant, fingerprint(stored) >> 32);
  save_case(file, stored);
  return file;
}

Counterexample load_counterexample(const std::filesystem::path& file) {
  const Case stored = load_case(file);
  Counterexample example{validate(stored), kAgreement, "given"};
  example.violated = example.problem.has_gradients() ? kGradients : kAgreement;
  const Params& notes = stored.annotations;
  example.contract = notes.has("contract") ? notes.text("contract") : "";
  if (!notes.has("replay")) {
    return example;
  }
  try {
    const nlohmann::json& replay = notes.json().at("replay");
    example.violated = find_property(replay.at("property").get<std::string>()).name;
    example.probe = replay.at("probe").get<std::string>();
    example.graded = replay.at("graded").get<bool>();
    example.seed = std::stoull(replay.at("seed").get<std::string>());
    example.limits = {DimRules::parse(replay.at("dims").get<Names>()), Params(replay.at("fixed"))};
    example.layout = replay.at("layout").get<Names>();
    example.device = replay.at("device").get<std::string>();
  } catch (const std::exception& error) {
    refuse("{}: its replay record is damaged: {}", file.string(), error.what());
  }
  const Property& property = find_property(example.violated);
  example.limits.large = example.limits.large || property.large_cases > 0;
  if (!property.applies_to(*example.problem.variant) ||
      (!property.runs_with(example.problem.has_gradients()) && !is_agreement(property.name))) {
    refuse("{}: {} has no property {}", file.string(), stored.variant, example.violated);
  }
  return example;
}

std::string describe_case(const Problem& problem) {
  const Names features = features_of(problem);
  return problem.describe_dims() + (features.empty() ? "" : " " + join(features, " "));
}

}  // namespace attncheck
