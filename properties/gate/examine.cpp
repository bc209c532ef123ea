#include "properties/gate/examine.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/weighting.h"
#include "judge/score.h"
#include "properties/checks/dropout.h"
#include "properties/checks/execution.h"
#include "properties/checks/properties.h"

namespace attncheck {
namespace {

// The kernel never gets the pattern that was read out of it, so it need not take one.
Limits accepting_pattern(Limits limits) {
  std::erase(limits.without, kKeep);
  if (limits.arguments) {
    limits.arguments->emplace_back(kKeep);
  }
  return limits;
}

class Examiner {
 public:
  Examiner(Subject& subject, const ExamineOptions& examine_options)
      : subject_(subject),
        examine_options_(examine_options),
        property_(find_property(examine_options.property)) {}

  Examination run(const Candidate& candidate) {
    Examination exam = first_run(candidate);
    check_own_property(candidate, exam);
    return exam;
  }

  Examination run_under_own_pattern(const Candidate& candidate) const {
    const auto read = wants(kDropout) ? test_pattern : read_pattern;
    const PatternReading reading =
        read(*candidate.implementation, candidate.contract, subject_.problem());
    if (reading.mishap) {
      return without_result(*reading.mishap);
    }
    if (reading.fault) {
      return {.checks = {{kDropout, Outcome::fail, reading.fault->symptom, reading.fault->message}},
              .judgement = {Outcome::fail, reading.fault->message}};
    }
    const Limits limits = accepting_pattern(subject_.limits);
    Subject own(reading.problem, limits, subject_.seed);
    Examination exam = Examiner(own, examine_options_).run(candidate);
    exam.own_pattern = {reading.problem, own.expectation.oracle()};
    if (reading.tested && wants(kDropout)) {
      exam.checks.push_back({kDropout, Outcome::pass});
    }
    return exam;
  }

  Examination first_run(const Candidate& candidate) {
    Execution execution = execute(*candidate.implementation, subject_.problem());
    fail_without_gradients(execution);
    const char* agreement = agreement_to_report();
    if (!execution.done()) {
      return without_result(execution.result);
    }
    Examination exam;
    exam.outputs = std::move(execution.outputs);
    const JudgeOptions options{examine_options_.graded ? Grading::random_inputs : Grading::off,
                               examine_options_.find_tightest && wants(agreement)};
    exam.judgement = judge(subject_.expectation, exam.outputs, candidate.contract, options);
    exam.clean = !execution.bad_write && !execution.changed_input;
    add_memory_check(exam, kOutputsWritten, execution.bad_write);
    add_memory_check(exam, kInputsUnchanged, execution.changed_input);
    agreement = wants(kAgreement) && fails_forward(exam.judgement) ? kAgreement : agreement;
    if (wants(agreement)) {
      exam.checks.push_back(
          {agreement, exam.judgement.outcome, exam.judgement.symptom, exam.judgement.reason});
    }
    Names constants = exam.judgement.not_judged;
    // Autograd does not reach an input that has no effect.
    std::erase_if(constants, [&](const std::string& name) {
      const Tensor& expected = subject_.expectation.outputs().at(name);
      return !is_gradient(name) || !find_element(expected, [](double x) { return x != 0; });
    });
    if (!constants.empty() && wants(kGradients)) {
      const std::string lack = "it gives no " + join(constants);
      exam.checks.push_back(is_untrusted(*candidate.implementation)
                                ? CheckResult{kGradients, Outcome::fail, "skip",
                                              lack + ", and under --untrusted any skip fails"}
                                : CheckResult{kGradients, Outcome::skipped, "", lack});
    }
    return exam;
  }

  void check_own_property(const Candidate& candidate, Examination& exam) {
    // On top of a wrong answer, a broken property would only be the same fault again.
    if (exam.outputs.empty() || exam.violation() != nullptr ||
        exam.judgement.outcome == Outcome::out_of_range) {
      return;
    }
    if (!check_) {
      check_ = prepare_check(property_, subject_);
    }
    if (!*check_) {
      return;
    }
    Trial trial(subject_, *candidate.implementation, candidate.contract,
                {exam.outputs, exam.judgement.outcome != Outcome::fail, exam.clean,
                 examine_options_.graded ? Grading::random_inputs : Grading::off});
    try {
      (*check_)(trial);
    } catch (const BadRerun& fault) {
      exam.checks.push_back({property_.name, Outcome::fail, "", fault.what()});
      return;
    } catch (const Violation& violation) {
      const bool optional = property_.is_promise &&
                            !candidate.implementation->traits().keeps_promises &&
                            !contains(candidate.required, property_.name);
      exam.checks.push_back(
          {property_.name, optional ? Outcome::finding : Outcome::fail, "", violation.what()});
      return;
    }
    if (trial.compared()) {
      exam.checks.push_back({property_.name, outcome_if_held(exam)});
    } else if (!trial.skip_reason().empty() && trial.left_out().empty()) {
      exam.checks.push_back({property_.name, Outcome::skipped, "", trial.skip_reason()});
    }
    for (const std::string& reason : trial.left_out()) {
      exam.checks.push_back({property_.name, Outcome::skipped, "", reason});
    }
  }

  // Of two results that are too far apart, the one further from the reference is to blame.
  void cross_check(const std::vector<const Candidate*>& candidates,
                   std::vector<Examination>& exams) {
    std::vector<size_t> ran;
    for (size_t i = 0; i < exams.size() && examine_options_.cross_check && wants(kEquivalence);
         ++i) {
      if (!exams[i].outputs.empty() && !exams[i].own_pattern &&
          exams[i].judgement.outcome != Outcome::out_of_range) {
        ran.push_back(i);
      }
    }
    for (const size_t i : ran.size() > 1 ? ran : std::vector<size_t>()) {
      CheckResult result{kEquivalence, outcome_if_held(exams[i])};
      for (const size_t j : ran) {
        if (std::pair(worst_share(exams[j]), j) < std::pair(worst_share(exams[i]), i)) {
          compare(*candidates[i], exams[i], *candidates[j], exams[j], result);
        }
      }
      exams[i].checks.push_back(result);
    }
  }

 private:
  bool wants(std::string_view property) const {
    return examine_options_.named.empty() || contains(examine_options_.named, property);
  }

  const char* agreement_to_report() const {
    return subject_.problem().has_gradients() && wants(kGradients) ? kGradients : kAgreement;
  }

  // A crash fails whichever property was asked for.
  Examination without_result(const RunResult& result) const {
    const bool skipped = result.status == RunResult::Status::unsupported;
    const char* agreement = agreement_to_report();
    const std::string& property =
        wants(examine_options_.property) ? examine_options_.property : examine_options_.named[0];
    Examination exam;
    exam.declined = result.declared;
    exam.judgement.outcome = skipped ? Outcome::skipped : Outcome::fail;
    exam.checks.push_back({wants(agreement) ? agreement : property, exam.judgement.outcome,
                           "crash" + (result.kind.empty() ? "" : ": " + result.kind),
                           (skipped ? "" : "the kernel failed: ") + result.message});
    return exam;
  }

  // A kernel may treat weights and optional tensors as constants, but not q, k, v or x.
  void fail_without_gradients(Execution& execution) const {
    for (const TensorSpec& spec : subject_.problem().input_specs) {
      const bool needed = spec.role == TensorRole::activation && !spec.optional;
      if (needed && execution.done() &&
          contains(execution.result.omitted, gradient_of(spec.name))) {
        execution.result = {RunResult::Status::failed, "it returned no " + gradient_of(spec.name)};
      }
    }
  }

  static Outcome outcome_if_held(const Examination& exam) {
    return exam.judgement.outcome == Outcome::uninformative ? Outcome::uninformative
                                                            : Outcome::pass;
  }

  static double worst_share(const Examination& exam) {
    return std::ranges::max(exam.judgement.scores, {}, &OutputScore::worst_share).worst_share;
  }

  void add_memory_check(Examination& exam, const char* property,
                        const std::optional<std::string>& fault) const {
    if (wants(property)) {
      exam.checks.push_back(
          {property, fault ? Outcome::fail : Outcome::pass, "", fault.value_or("")});
    }
  }

  void compare(const Candidate& candidate, const Examination& own, const Candidate& partner,
               const Examination& other, CheckResult& result) {
    // There are no budgets then, and yet a quantized tie has two right answers.
    if (subject_.problem().variant->is_exact && own.judgement.outcome == Outcome::pass) {
      return;
    }
    for (const auto& [name, tensor] : own.outputs) {
      if (!other.outputs.contains(name) || same_bits(tensor, other.outputs.at(name))) {
        continue;
      }
      const std::vector<double> a = tensor.values();
      const std::vector<double> b = other.outputs.at(name).values();
      const Gap gap =
          gap_between(a, b, subject_.expectation.allowances(candidate.contract).outputs.at(name),
                      subject_.expectation.allowances(partner.contract).outputs.at(name));
      if (gap.share > 1) {
        result.outcome = Outcome::fail;
        result.message = fmt::format(
            "{}{} is {:.9g}, where {} gives {:.9g}: {:.3g} times their two budgets apart", name,
            to_string(unravel(gap.position, tensor.shape())), a[gap.position], partner.name(),
            b[gap.position], gap.share);
      }
    }
  }

  Subject& subject_;
  const ExamineOptions& examine_options_;
  const Property& property_;
  std::optional<Check> check_;
};

}  // namespace

const CheckResult* Examination::violation() const {
  const auto fails = std::ranges::find(checks, Outcome::fail, &CheckResult::outcome);
  const auto found =
      fails != checks.end() ? fails : std::ranges::find_if(checks, &CheckResult::violated);
  return found == checks.end() ? nullptr : &*found;
}

const CheckResult* Examination::violation_of(std::string_view property) const {
  const auto found = std::ranges::find_if(checks, [&](const CheckResult& check) {
    return check.property == property && check.violated();
  });
  return found == checks.end() ? nullptr : &*found;
}

std::vector<Examination> examine(Subject& subject, const std::vector<const Candidate*>& candidates,
                                 const ExamineOptions& examine_options) {
  Examiner examiner(subject, examine_options);
  std::vector<Examination> exams;
  for (const Candidate* candidate : candidates) {
    const bool draws = draws_own_pattern(candidate->implementation->traits(), subject.problem());
    exams.push_back(draws ? examiner.run_under_own_pattern(*candidate) : examiner.run(*candidate));
  }
  examiner.cross_check(candidates, exams);
  return exams;
}

}  // namespace attncheck
