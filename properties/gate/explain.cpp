#include "properties/gate/explain.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "properties/checks/dropout.h"
#include "properties/checks/execution.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/diagnosis/pictures.h"
#include "properties/gate/counterexample.h"
#include "properties/gate/shrink.h"
#include "reports/text.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

// Shrinking one fault takes well under a second with a kernel in this process. A slow kernel, or
// one with many faults, gets larger cases and not a longer wait.
constexpr std::chrono::seconds kTimePerFault(20);
constexpr std::chrono::seconds kTimeForAll(60);
// The rest of a fault's time is kept for its diagnosis.
constexpr double kShareForShrinking = 0.6;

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

// A kernel that declines a run which, if it took as long as the last, would end past a deadline.
class Hurried : public Implementation {
 public:
  Hurried(ImplementationPtr kernel, const Deadline& deadline)
      : Implementation(kernel->traits()), kernel_(std::move(kernel)), deadline_(deadline) {}

  RunResult run(const Problem& problem, const TensorMap& outputs) const override {
    if (!has_time()) {
      return {RunResult::Status::unsupported, "the time for explaining is over"};
    }
    const auto start = Clock::now();
    RunResult result = kernel_->run(problem, outputs);
    last_run_ = Clock::now() - start;
    return result;
  }

  bool has_time() const { return Clock::now() + last_run_ < deadline_; }

 private:
  ImplementationPtr kernel_;
  const Deadline& deadline_;
  mutable Clock::duration last_run_ = {};
};

bool is_wrong_answer(const Group& group) {
  return is_agreement(group.property) && crash_in(group.symptom).empty();
}

// The cases that a looser contract would have to mend along with a group's. None mends a NaN.
std::set<int64_t> cases_like(const Group& group, const FailedCases& failed_cases) {
  std::set<int64_t> numbers;
  for (const auto& [other, seen] : failed_cases) {
    const bool is_alike = other.candidate == group.candidate && other.variant == group.variant &&
                          is_wrong_answer(other) && other.symptom != "not finite";
    for (const FailedCase& failed_case :
         is_alike || other == group ? seen : std::set<FailedCase>()) {
      numbers.insert(failed_case.number);
    }
  }
  return numbers;
}

class Explainer {
 public:
  Explainer(const Group& group, const Plan& plan, const std::vector<Candidate>& candidates,
            const GateOptions& options, Clock::time_point deadline)
      : group_(group),
        plan_(plan),
        options_(options),
        given_(candidates[group.candidate]),
        suspect_(given_),
        involved_({&suspect_}),
        end_(std::min(deadline, Clock::now() + kTimePerFault)),
        deadline_(end_),
        kernel_(std::make_shared<Hurried>(suspect_.implementation, deadline_)) {
    suspect_.implementation = kernel_;
    for (const Candidate& other : candidates) {
      if (group.property == kEquivalence && &other != &given_) {
        involved_.push_back(&other);
      }
    }
  }

  Failure run(const FailedCases& all) {
    const std::set<FailedCase>& failed_cases = all.at(group_);
    const FailedCase& first = *failed_cases.begin();
    const Generated original = plan_.generate(first.number);
    limits_ = plan_.batch_of(first.number).limits;
    Failure failure{.fails_gate = group_.fails_gate,
                    .variant = group_.variant,
                    .implementation = suspect_.name(),
                    .property = group_.property,
                    .probe = original.recipe.probe.name,
                    .dtype = name_of(original.recipe.dtype),
                    .count = std::ssize(failed_cases),
                    .first_case = first.number,
                    .message = first.message,
                    .smallest = describe_case(example_of(original).problem),
                    .symptom = group_.symptom};
    if (const Names edges = edges_of(original.recipe); !edges.empty()) {
      failure.probe += " (" + join(edges) + ")";
    }
    for (const FailedCase& failed_case : failed_cases) {
      const std::string dtype = name_of(plan_.batch_of(failed_case.number).dtype);
      if (!contains(failure.all_dtypes, dtype)) {
        failure.all_dtypes.push_back(dtype);
      }
    }
    if (options_.explains && !(options_.explains(given_) && group_.fails_gate)) {
      if (is_wrong_answer(group_)) {
        const Testimony testimony = gather_testimony(original, all);
        failure.advised_contract =
            contract_to_advise(testimony.witnesses, suspect_.contract, end_, testimony.others);
      }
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
      // What it remembers of the last attempt is not in this case, and would not replay.
      if (group_.property == "reuse" && exam.judgement.outcome == Outcome::fail) {
        return false;
      }
      failure.message = violation->message;
      return true;
    };
    deadline_ = Clock::now() + std::chrono::duration_cast<Clock::duration>(kShareForShrinking *
                                                                           (end_ - Clock::now()));
    const Generated smallest = shrink(original, limits_, fails, [&] { return keep_going(); });
    deadline_ = end_;
    failure.smallest = describe_case(example_of(smallest).problem);
    if (as_read(smallest.problem).dims != as_read(original.problem).dims) {
      failure.original = as_read(example_of(original).problem).describe_dims();
    }
    if (is_wrong_answer(group_) && keep_going()) {
      add_diagnosis(smallest, all, failure);
    }
    save(example_of(as_judged(smallest)), failure);
    return failure;
  }

 private:
  struct Testimony {
    std::vector<Witness> witnesses;
    OtherFailures others;
  };

  bool interrupted() const { return options_.interrupted != nullptr && *options_.interrupted; }
  bool keep_going() const { return kernel_->has_time() && !interrupted(); }

  Counterexample example_of(const Generated& generated) const {
    return {.problem = as_known_to(kernel_->traits(), generated.problem),
            .violated = group_.property,
            .probe = generated.recipe.probe.name,
            .graded = generated.recipe.probe.graded,
            .seed = generated.recipe.seed,
            .contract = suspect_.contract.name(),
            .limits = limits_,
            .layout = options_.layout,
            .device = suspect_.implementation->traits().device,
            .copies = generated.copies};
  }

  Generated as_judged(Generated generated) const {
    if (lacks_pattern(generated.problem)) {
      generated.problem = under_own_pattern(*kernel_, suspect_.contract, generated.problem);
      generated.copies = nullptr;
    }
    return generated;
  }

  std::optional<Witness> witness_of(const Generated& drawn) const {
    const Generated generated = as_judged(drawn);
    const Execution execution = keep_going() ? execute(*kernel_, generated.problem) : Execution();
    if (!execution.done() || execution.outputs.empty() || lacks_pattern(generated.problem)) {
      return std::nullopt;
    }
    return Witness{.problem = example_of(generated).problem,
                   .outputs = execution.outputs,
                   .grading = generated.recipe.probe.graded ? Grading::random_inputs : Grading::off,
                   .copies = generated.copies};
  }

  // The first cases of the group are the witnesses. The others start with the one to replay.
  Testimony gather_testimony(const Generated& replayed, const FailedCases& all) const {
    Testimony testimony;
    std::set<int64_t> rest = cases_like(group_, all);
    testimony.others.share_one_type = std::ranges::all_of(rest, [&](int64_t number) {
      return plan_.batch_of(number).dtype == replayed.recipe.dtype;
    });
    for (const FailedCase& failed_case : all.at(group_)) {
      if (testimony.witnesses.size() == kWitnesses || !keep_going()) {
        break;
      }
      if (const auto witness = witness_of(plan_.generate(failed_case.number))) {
        testimony.witnesses.push_back(*witness);
        rest.erase(failed_case.number);
      }
    }
    testimony.others.count = 1 + std::ssize(rest);
    testimony.others.make = [this, replayed, numbers = Shape(rest.begin(), rest.end())](int64_t i) {
      return witness_of(i == 0 ? replayed : plan_.generate(numbers[i - 1]));
    };
    return testimony;
  }

  void add_diagnosis(const Generated& smallest, const FailedCases& all, Failure& failure) {
    if (smallest.problem.variant->is_exact) {
      const auto witness = witness_of(smallest);
      failure.diagnosis = witness ? diagnose_exact(*witness) : Names();
      return;
    }
    const Problem problem = example_of(as_judged(smallest)).problem;
    if (lacks_pattern(problem)) {
      return;
    }
    // Reading the weights out and drawing them take one run for each few keys.
    const auto third = (end_ - Clock::now()) / 3;
    deadline_ = Clock::now() + third;
    const auto weight = read_out_weights(problem, *kernel_, suspect_.contract, limits_);
    deadline_ = end_;
    const Testimony testimony = gather_testimony(smallest, all);
    const Diagnosis diagnosis =
        diagnose(testimony.witnesses, suspect_.contract, end_ - third / 2, testimony.others);
    failure.diagnosis = diagnosis.lines(weight);
    failure.advised_contract = diagnosis.advised_contract;
    failure.pictures = picture_failure(problem, *kernel_, suspect_.contract, limits_);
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
      const auto arrays = std::ranges::find(traits.replay_options, "--arrays");
      const bool has_arrays = arrays != traits.replay_options.end();
      failure.replay =
          fmt::format("attncheck.replay({:?}, {}{})", failure.file, traits.replay_function,
                      has_arrays ? fmt::format(", arrays={:?}", arrays[1]) : "");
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
  const Candidate& given_;
  Candidate suspect_;  // with `kernel_` as its implementation
  std::vector<const Candidate*> involved_;
  Deadline end_;
  Deadline deadline_;  // of the present step
  std::shared_ptr<const Hurried> kernel_;
  Limits limits_;
};

}  // namespace

std::vector<Failure> explain(const FailedCases& failed_cases, const Plan& plan,
                             const std::vector<Candidate>& candidates, const GateOptions& options) {
  const std::vector<std::pair<Group, std::set<FailedCase>>> groups(failed_cases.begin(),
                                                                   failed_cases.end());
  // The self-test needs the advice for each of its faults, however many there are.
  const auto deadline = options.explains ? Deadline::max() : Clock::now() + kTimeForAll;
  std::vector<Failure> all(groups.size());
  parallel_for(std::ssize(groups), [&](int64_t i) {
    all[i] = Explainer(groups[i].first, plan, candidates, options, deadline).run(failed_cases);
  });
  // Shards keep their symptoms apart, so that merging them joins the same ones as a whole run.
  return options.shards > 1 ? all : distinct_faults(all);
}

}  // namespace attncheck
