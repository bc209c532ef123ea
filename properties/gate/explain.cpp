#include "properties/gate/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "core/parallel.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/diagnosis/pictures.h"
#include "properties/gate/counterexample.h"
#include "reports/text.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

// Shrinking one fault takes well under a second with a kernel in this process. A slow kernel, or
// one with many faults, gets larger cases and not a longer wait.
constexpr std::chrono::seconds kTimePerFault(10);
constexpr std::chrono::seconds kTimeForAll(60);

// One small case fits many explanations by chance, so one has to fit this many.
constexpr size_t kWitnesses = 4;

// The kind of crash, or nothing for a wrong answer.
std::string crash_in(const std::string& symptom) {
  return symptom.starts_with("crash") ? symptom : "";
}

int64_t empty_inputs(const Problem& problem) {
  return std::ranges::count_if(problem.inputs,
                               [](const auto& input) { return input.second.size() == 0; });
}

class Explainer {
 public:
  Explainer(const Group& group, const Plan& plan, const std::vector<Candidate>& candidates,
            const GateOptions& options, Clock::time_point deadline)
      : group_(group),
        plan_(plan),
        options_(options),
        suspect_(candidates[group.candidate]),
        involved_({&suspect_}),
        deadline_(std::min(deadline, Clock::now() + kTimePerFault)) {
    for (const Candidate& other : candidates) {
      if (group.property == kEquivalence && &other != &suspect_) {
        involved_.push_back(&other);
      }
    }
  }

  Failure run(const std::set<Sighting>& sightings) {
    const Sighting& first = *sightings.begin();
    const Generated original = plan_.generate(first.number);
    limits_ = plan_.batch_of(first.number).limits;
    Failure failure{.fails_gate = group_.fails_gate,
                    .variant = group_.variant,
                    .implementation = suspect_.name(),
                    .property = group_.property,
                    .probe = original.recipe.probe,
                    .dtype = name_of(original.recipe.dtype),
                    .count = std::ssize(sightings),
                    .first_case = first.number,
                    .message = first.message,
                    .smallest = describe_case(original.problem),
                    .symptom = group_.symptom};
    if (const Names edges = edges_of(original.recipe); !edges.empty()) {
      failure.probe += " (" + join(edges) + ")";
    }
    for (const Sighting& sighting : sightings) {
      const std::string dtype = name_of(plan_.batch_of(sighting.number).dtype);
      if (!contains(failure.all_dtypes, dtype)) {
        failure.all_dtypes.push_back(dtype);
      }
    }
    if (options_.explains && !options_.explains(suspect_)) {
      return failure;
    }
    const auto fails = [&](const Generated& smaller) {
      // A crash that comes on every case would look like one that only empty cases cause.
      if (!crash_in(group_.symptom).empty() &&
          empty_inputs(smaller.problem) > empty_inputs(original.problem)) {
        return false;
      }
      const Examination exam = rerun(example_of(smaller), involved_).front();
      const CheckResult* violation = exam.violation_of(group_.property);
      // Stay with this fault, and do not slip into a crash on an empty case.
      if (violation == nullptr || crash_in(violation->symptom) != crash_in(group_.symptom)) {
        return false;
      }
      failure.message = violation->message;
      return true;
    };
    const Generated smallest = shrink(original, limits_, fails, [&] { return keep_going(); });
    failure.smallest = describe_case(smallest.problem);
    if (smallest.problem.dims != original.problem.dims) {
      failure.original = original.problem.describe_dims();
    }
    if (is_agreement(group_.property) && crash_in(group_.symptom).empty() && !interrupted()) {
      failure.diagnosis = diagnose_group(smallest, sightings);
      failure.pictures =
          picture_failure(smallest.problem, *suspect_.implementation, suspect_.contract, limits_);
    }
    save(example_of(smallest), failure);
    return failure;
  }

 private:
  bool interrupted() const { return options_.interrupted != nullptr && *options_.interrupted; }
  bool keep_going() const { return Clock::now() < deadline_ && !interrupted(); }

  Counterexample example_of(const Generated& generated) const {
    return {.problem = generated.problem,
            .violated = group_.property,
            .probe = generated.recipe.probe,
            .graded = generated.recipe.graded,
            .seed = generated.recipe.seed,
            .contract = suspect_.contract.name(),
            .limits = limits_,
            .layout = options_.layout,
            .device = suspect_.implementation->traits().device,
            .copies = generated.copies};
  }

  Names diagnose_group(const Generated& smallest, const std::set<Sighting>& sightings) const {
    std::vector<Witness> witnesses;
    for (auto it = sightings.begin(); it != sightings.end() && witnesses.size() < kWitnesses;
         ++it) {
      const Generated generated = plan_.generate(it->number);
      const Examination exam = rerun(example_of(generated), involved_).front();
      if (exam.judgement.outcome == Outcome::fail && !exam.outputs.empty()) {
        witnesses.push_back({generated.problem, exam.outputs,
                             generated.recipe.graded ? Grading::random_inputs : Grading::off});
      }
    }
    Names lines;
    if (const auto reading = read_out_weights(smallest.problem, *suspect_.implementation,
                                              suspect_.contract, limits_)) {
      lines.push_back(*reading);
    }
    if (const auto explanation = find_explanation(witnesses, suspect_.contract)) {
      lines.push_back(*explanation);
    }
    return lines;
  }

  void save(const Counterexample& example, Failure& failure) const {
    if (!options_.failure_folder) {
      return;
    }
    try {
      failure.file = save_counterexample(*options_.failure_folder, example).string();
    } catch (const std::runtime_error& error) {
      failure.warning = fmt::format("the case was not saved: {}", error.what());
      return;
    }
    const Traits& traits = suspect_.implementation->traits();
    if (!traits.replay_function.empty()) {
      failure.replay =
          fmt::format("attncheck.replay({:?}, {})", failure.file, traits.replay_function);
      return;
    }
    failure.replay = "attncheck replay " + shell_word(failure.file);
    for (const Candidate* candidate : involved_) {
      failure.replay += " --impl " + shell_word(candidate->name());
    }
    for (const std::string& word : traits.replay_options) {
      failure.replay += " " + shell_word(word);
    }
  }

  const Group& group_;
  const Plan& plan_;
  const GateOptions& options_;
  const Candidate& suspect_;
  std::vector<const Candidate*> involved_;
  Clock::time_point deadline_;
  Limits limits_;
};

}  // namespace

std::vector<Failure> explain(const Sightings& sightings, const Plan& plan,
                             const std::vector<Candidate>& candidates, const GateOptions& options) {
  const std::vector<std::pair<Group, std::set<Sighting>>> groups(sightings.begin(),
                                                                 sightings.end());
  const auto deadline = Clock::now() + kTimeForAll;
  std::vector<Failure> all(groups.size());
  parallel_for(std::ssize(groups), [&](int64_t i) {
    all[i] = Explainer(groups[i].first, plan, candidates, options, deadline).run(groups[i].second);
  });
  // Shards keep their symptoms apart, so that merging them joins the same ones as a whole run.
  return options.shards > 1 ? all : distinct_faults(all);
}

}  // namespace attncheck
