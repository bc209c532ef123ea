#include "properties/gate/counterexample.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/expressions/captured.h"
#include "core/presentations/presentation.h"
#include "core/stored/stored.h"
#include "core/weighting.h"
#include "reference/table.h"

namespace attncheck {
namespace {

// Multiply-adds that the oracle does in a second or two. A replay needs no stored answers.
constexpr double kMostWorkForAnswers = 2e9;

uint64_t fingerprint(const Case& stored) {
  uint64_t hash = mix(mix(0, stored.params.describe()), stored.annotations.describe());
  TensorMap tensors = stored.inputs;
  for (const auto& [name, captured] : stored.params.captured()) {
    tensors[std::string(kCapturedPrefix) + name] = captured->tensor;
  }
  for (const auto& [name, tensor] : tensors) {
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

std::filesystem::path save_counterexample(const std::filesystem::path& folder,
                                          const Counterexample& example) {
  Case stored = as_stored(as_read(example.problem)).to_case();
  // A pattern that was read out of the kernel is in the plain problem alone.
  if (const Tensor* keep = example.problem.find(kKeep)) {
    stored.inputs[kKeep] = *keep;
  }
  nlohmann::json replay = {{"property", example.violated},
                           {"probe", example.probe},
                           {"graded", example.graded},
                           {"seed", std::to_string(example.seed)},
                           {"dims", example.limits.dims.items()},
                           {"fixed", example.limits.params.json()},
                           {"layout", example.layout},
                           {"device", example.device}};
  if (!example.limits.needed.empty()) {
    replay["always"] = example.limits.needed;
  }
  stored.annotations = Params()
                           .with_word("dtype", name_of(example.problem.storage))
                           .with_word("contract", example.contract)
                           .with_json("replay", replay);
  if (!lacks_pattern(example.problem) &&
      reference::entry_for(stored.variant).work(example.problem) <= kMostWorkForAnswers) {
    Expectation expectation(example.problem, reference::kDigits50WorkForAnswers, example.copies);
    stored.expected =
        example.problem.variant->is_exact ? expectation.exact_outputs() : expectation.outputs();
  }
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
    example.limits.needed = replay.value("always", Names());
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
  Names features = features_of(as_read(problem));
  for (const TensorSpec& spec : problem.input_specs) {
    const DType type =
        spec.role == TensorRole::activation ? problem.stored_type(spec.name) : problem.storage;
    if (is_float(type) && type != problem.storage) {
      features.push_back(fmt::format("({} in {})", spec.name, name_of(type)));
    }
  }
  return as_read(problem).describe_dims() + (features.empty() ? "" : " " + join(features, " "));
}

}  // namespace attncheck
