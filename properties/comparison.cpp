#include "properties/comparison.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/error.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "judge/floors.h"
#include "judge/score.h"
#include "properties/checks/dropout.h"
#include "properties/checks/execution.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/diagnosis/narrowed.h"
#include "properties/diagnosis/pictures.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

// Each attempt is a run of the oracle, and a diagnosis is worth only so much waiting.
constexpr std::chrono::seconds kDiagnosisTime(20);

class Comparer {
 public:
  Comparer(const Problem& problem, const Part& part, Figures figures, const Venue& venue = {})
      : problem_(problem),
        part_(part),
        expectation_(std::make_shared<Expectation>(oracle_part(problem, part),
                                                   reference::kDigits50WorkInVerdict)),
        gpu_(expectation_->problem(), venue),
        figures_(figures) {}

  // A kernel that draws a dropout pattern is judged under that, and so is near no other result.
  void add_run_under_own_pattern(const Candidate& candidate) {
    const PatternReading reading =
        test_pattern(*candidate.implementation, candidate.contract, problem_);
    if (reading.mishap) {
      add_mishap(candidate, *reading.mishap);
      return;
    }
    Comparer own(reading.problem, part_, figures_);
    own.add_run(candidate);
    ComparedResult& result = comparison_.results.emplace_back(own.comparison_.results.at(0));
    comparison_.verdict_seconds += own.comparison_.verdict_seconds;
    own_oracle_ = own.judged_.empty() ? own_oracle_ : own.expectation_->oracle();
    if (reading.fault) {
      result.judgement.outcome = Outcome::fail;
      result.judgement.reason = reading.fault->message;
    }
  }

  void add_run(const Candidate& candidate) {
    const Execution execution = execute(*candidate.implementation, problem_);
    if (!execution.done()) {
      add_mishap(candidate, execution.result);
      return;
    }
    ComparedResult& result = add({candidate.name(), execution.outputs, candidate.contract},
                                 candidate.implementation.get());
    result.seconds = execution.seconds;
    if (const auto fault = execution.bad_write ? execution.bad_write : execution.changed_input) {
      result.judgement.outcome = Outcome::fail;
      result.judgement.reason = *fault;
    }
  }

  ComparedResult& add(const SavedResult& saved, const Implementation* implementation = nullptr) {
    const auto start = Clock::now();
    const TensorMap outputs = result_part(expectation_->problem(), saved.outputs);
    const JudgeOptions options{.rows = part_.rows};
    const std::optional<GpuVerdict> on_gpu = gpu_.judge(outputs, saved.contract, options);
    ComparedResult result{
        saved.name, saved.contract.name(),
        on_gpu ? on_gpu->judgement
               : judge_quickly(*expectation_, outputs, saved.contract, options, figures_)};
    if (std::ranges::none_of(result.judgement.scores, &OutputScore::elements)) {
      result.judgement = {Outcome::uninformative, "the result has no elements to judge"};
    }
    comparison_.verdict_seconds += std::chrono::duration<double>(Clock::now() - start).count();
    if (problem_.variant->is_exact) {
      if (result.judgement.outcome == Outcome::fail) {
        result.diagnosis =
            diagnose_exact({.problem = problem_, .outputs = saved.outputs, .part = part_});
      }
      judged_.push_back({saved.name, outputs, saved.contract});
      return comparison_.results.emplace_back(result);
    }
    if (result.judgement.outcome == Outcome::fail || result.judgement.outcome == Outcome::suspect) {
      add_diagnosis(saved, implementation, on_gpu, result);
    }
    const Contract scored = scored_contract(result.judgement, saved.contract);
    result.shares = on_gpu ? on_gpu->shares
                           : count_shares(*expectation_, outputs.at("out"), scored, part_.rows);
    judged_.push_back({saved.name, outputs, saved.contract});
    return comparison_.results.emplace_back(result);
  }

  Comparison finish() {
    // A distance is a share of two budgets, which an exact variant lacks.
    for (size_t i = 0; i < judged_.size() && !problem_.variant->is_exact; ++i) {
      for (size_t j = i + 1; j < judged_.size(); ++j) {
        add_distances(judged_[i], judged_[j]);
      }
    }
    if (problem_.unquantized && !judged_.empty()) {
      comparison_.quantizing = quantizing_cost();
    }
    comparison_.variant = problem_.variant->name;
    comparison_.dtype = name_of(problem_.storage);
    comparison_.dims = as_read(problem_).describe_dims();
    comparison_.params = problem_.params.json_text();
    comparison_.part = part_.describe();
    comparison_.oracle = judged_.empty()
                             ? own_oracle_
                             : gpu_.describe_oracle([&] { return expectation_->oracle(); });
    comparison_.budget_kind = expectation_->budget_kind();
    return comparison_;
  }

 private:
  void add_mishap(const Candidate& candidate, const RunResult& result) {
    const bool skipped = result.status == RunResult::Status::unsupported;
    const Judgement judgement{skipped ? Outcome::skipped : Outcome::fail,
                              (skipped ? "" : "the kernel failed: ") + result.message};
    comparison_.results.push_back({candidate.name(), candidate.contract.name(), judgement});
  }

  void add_diagnosis(const SavedResult& saved, const Implementation* implementation,
                     const std::optional<GpuVerdict>& on_gpu, ComparedResult& result) const {
    gpu_.bring_to_host();
    expectation_->drop_floors();
    Witness witness{problem_, saved.outputs, Grading::given_inputs, part_, expectation_};
    if (const auto narrowed = on_gpu ? narrow_to_head(witness, on_gpu->worst_head) : std::nullopt) {
      witness = narrowed->witness;
      result.diagnosis = {narrowed->note};
      // Reading its weights out would take the whole case.
      implementation = nullptr;
    }
    std::ranges::copy(explain(witness, saved.contract, implementation),
                      std::back_inserter(result.diagnosis));
    Expectation& judged = *witness.expectation;
    result.pictures =
        picture_result(witness.problem, judged, result_part(judged.problem(), witness.outputs),
                       saved.contract, {part_.rows, implementation});
  }

  Names explain(const Witness& witness, const Contract& contract,
                const Implementation* implementation) const {
    const Diagnosis diagnosis = diagnose({witness}, contract, Clock::now() + kDiagnosisTime);
    if (diagnosis.moves_all_weights) {
      return diagnosis.lines(std::nullopt);
    }
    auto key = infer_wrong_key(witness, contract);
    if (!key && implementation != nullptr && part_.describe().empty()) {
      key = read_out_weights(problem_, *implementation, contract);
    }
    return diagnosis.lines(key ? key : locate_worst_row(witness, contract));
  }

  QuantizingCost quantizing_cost() const {
    Expectation original(oracle_part(*problem_.unquantized, part_), /*digits50_work=*/0);
    const std::vector<double> before = original.outputs().at("out").values();
    const std::vector<double> after = expectation_->outputs().at("out").values();
    QuantizingCost cost;
    double squared_errors = 0;
    double squares = 0;
    for (size_t i = 0; i < before.size(); ++i) {
      const double error = after[i] - before[i];
      cost.max_error = std::max(cost.max_error, std::abs(error));
      squared_errors += error * error;
      squares += before[i] * before[i];
    }
    cost.relative_rms = squares > 0 ? std::sqrt(squared_errors / squares) : 0;
    return cost;
  }

  // With zeros in the rows that are not judged.
  std::vector<double> judged_values(const TensorSpec& spec, const SavedResult& result) const {
    const Tensor& output = result.outputs.at(spec.name);
    const auto filter = row_filter(expectation_->problem(), spec, part_.rows);
    if (!filter) {
      return output.values();
    }
    const auto [begin, end] = filter->range;
    const Tensor kept = Tensor::zeros(DType::f64, output.shape());
    kept.slice(filter->axis, begin, end).assign(output.slice(filter->axis, begin, end).values());
    return kept.values();
  }

  Gap gap_in(const TensorSpec& spec, const SavedResult& a, const SavedResult& b) {
    const std::string& name = spec.name;
    if (const auto gap =
            gpu_.gap(name, a.outputs.at(name), a.contract, b.outputs.at(name), b.contract)) {
      return *gap;
    }
    return gap_between(judged_values(spec, a), judged_values(spec, b),
                       expectation_->allowances(a.contract).outputs.at(name),
                       expectation_->allowances(b.contract).outputs.at(name));
  }

  void add_distances(const SavedResult& a, const SavedResult& b) {
    for (const TensorSpec& spec : expectation_->problem().output_specs) {
      if (a.outputs.contains(spec.name) && b.outputs.contains(spec.name)) {
        const Gap gap = gap_in(spec, a, b);
        comparison_.distances.push_back({a.name, b.name, spec.name, gap.max_difference, gap.share});
      }
    }
  }

  const Problem& problem_;
  const Part& part_;
  std::shared_ptr<Expectation> expectation_;
  GpuJudge gpu_;
  Figures figures_;
  std::vector<SavedResult> judged_;
  std::string own_oracle_ = "not needed";
  Comparison comparison_;
};

}  // namespace

Comparison compare(const Problem& problem, const std::vector<Candidate>& candidates,
                   const std::vector<SavedResult>& saved, const Part& part, const Venue& venue) {
  for (const SavedResult& result : saved) {
    try {
      require_result_fits(problem, result.outputs);
    } catch (const InputError& error) {
      refuse("{}: {}", result.name, error.what());
    }
  }
  if (!saved.empty()) {
    require_pattern(problem);
  }
  // The figures of several results stand side by side.
  const bool is_alone = candidates.size() + saved.size() == 1;
  Comparer comparer(problem, part, is_alone ? Figures::of_any_contract : Figures::of_own_contract,
                    venue);
  for (const Candidate& candidate : candidates) {
    if (draws_own_pattern(candidate.implementation->traits(), problem)) {
      comparer.add_run_under_own_pattern(candidate);
    } else {
      comparer.add_run(candidate);
    }
  }
  for (const SavedResult& result : saved) {
    comparer.add(result);
  }
  return comparer.finish();
}

void decide_comparisons(Report& report) {
  report.verdict = Verdict::pass;
  for (const Comparison& comparison : report.comparisons) {
    for (const ComparedResult& result : comparison.results) {
      if (result.judgement.outcome == Outcome::fail) {
        report.verdict = Verdict::fail;
        report.reason.clear();
        return;
      }
      if (result.judgement.outcome != Outcome::pass) {
        report.verdict = Verdict::inconclusive;
        report.reason = fmt::format("no verdict on '{}': {}", result.name, result.judgement.reason);
      }
    }
  }
}

}  // namespace attncheck
