#include "judge/judge.h"

#include <algorithm>

#include "core/error.h"
#include "judge/bits.h"
#include "judge/drift_fit.h"
#include "judge/host_measurer.h"
#include "judge/measurer.h"
#include "judge/reasons.h"

namespace attncheck {
namespace {

class Judge {
 public:
  Judge(Measurer& measurer, const JudgeOptions& options)
      : measurer_(measurer), problem_(measurer.problem()), options_(options) {
    if (options.grading == Grading::given_inputs) {
      repeated_queries_ = measurer.repeated_queries();
    }
  }

  // Looking for an excuse reads all inputs, and at best turns a failure into a suspicion.
  Judgement under(const Contract& contract, bool wants_excuse) {
    const std::optional<std::string> out_of_range = measurer_.out_of_range(contract);
    Judgement judgement{.graded = options_.grading != Grading::off};
    for (const TensorSpec& spec : problem_.output_specs) {
      if (measurer_.has(spec.name)) {
        judgement.scores.push_back(score(spec, contract));
      } else {
        judgement.not_judged.push_back(spec.name);
      }
    }
    // A plain miss of the budget gives the more useful message.
    const bool is_off = !out_of_range && fails_budget(judgement);
    if (is_off || (measurer_.has("out") && measurer_.fails_as_impossible(contract, judgement))) {
      return judgement;
    }
    if (out_of_range) {
      judgement.outcome = Outcome::out_of_range;
      judgement.reason = fmt::format("under {}, {}", contract.name(), *out_of_range);
    } else if (!fails_grade(judgement, contract, wants_excuse) &&
               !fails_scale(judgement, contract) && !fails_factor(judgement, contract)) {
      require_information(judgement);
      require_gradients(judgement);
    } else if (wants_excuse && judgement.outcome == Outcome::fail) {
      excuse_underflow(judgement);
    }
    return judgement;
  }

 private:
  std::optional<LocalGrade> grade_locally(const TensorSpec& spec, const ScoredOutput& scored,
                                          const Contract& contract) const {
    Independence independence = measurer_.independence(spec, contract);
    if (spec.name == "out" || spec.name == gradient_of("q")) {
      independence.repeated_rows = repeated_queries_;
    }
    const auto worst = worst_local_grade(problem_, spec, scored, independence);
    return worst ? std::optional(worst->grade) : std::nullopt;
  }

  OutputScore score(const TensorSpec& spec, const Contract& contract) const {
    const ScoredOutput scored = measurer_.score(spec, contract);
    OutputScore result = scored.score;
    if (options_.grading != Grading::off) {
      result.local = grade_locally(spec, scored, contract);
    }
    for (size_t axis = 0; axis < result.worst_index.size(); ++axis) {
      result.worst_index[axis] += problem_.first_along(spec.axes[axis]);
    }
    return result;
  }

  static bool fails_budget(Judgement& judgement) {
    for (const OutputScore& score : judgement.scores) {
      if (score.over_budget > 0) {
        judgement.outcome = Outcome::fail;
        judgement.symptom = std::isfinite(score.got) ? score.output : "not finite";
        judgement.reason = budget_reason(score);
        return true;
      }
    }
    return false;
  }

  bool fails_grade(Judgement& judgement, const Contract& contract, bool wants_excuse) const {
    if (options_.grading == Grading::off) {
      return false;
    }
    for (const OutputScore& score : judgement.scores) {
      if (!score.grade_is_high() && !leans(score)) {
        continue;
      }
      const auto input = wants_excuse ? excusing_input(score, contract) : std::nullopt;
      if (input && judgement.outcome == Outcome::suspect) {
        continue;
      }
      judgement.outcome = input ? Outcome::suspect : Outcome::fail;
      judgement.symptom = score.output;
      judgement.reason = grade_reason(score);
      if (!input) {
        return true;
      }
      judgement.reason += fmt::format(
          ". Input '{}' repeats itself, where a correct kernel's roundings can add up like this; "
          "try varied inputs",
          *input);
    }
    return judgement.outcome == Outcome::suspect;
  }

  // The gate has probes for the scale, and needs no second run of the oracle.
  bool fails_scale(Judgement& judgement, const Contract& contract) const {
    if (options_.grading != Grading::given_inputs) {
      return false;
    }
    const auto drifts = measurer_.scale_drifts(contract);
    if (drifts.empty()) {
      return false;
    }
    const ScaleDrift& drift = drifts.front();
    judgement.outcome = Outcome::fail;
    judgement.symptom = "out";
    judgement.reason = fmt::format(
        "out is inside its budget, but head {} follows a scale that is {:+.2g}% off (the limit is "
        "{:.2g}%)",
        problem_.origin("Hq").first + drift.head, 100 * (drift.factor - 1), 100 * drift.allowed);
    return true;
  }

  // The gate has many cases in which to see such a factor, and `compare` only one.
  bool fails_factor(Judgement& judgement, const Contract& contract) const {
    const Precision precision = contract.for_storage(problem_.storage);
    if (options_.grading != Grading::given_inputs || !has_room_for_a_drift(precision) ||
        rounding_may_scale(precision)) {
      return false;
    }
    for (const OutputScore& score : judgement.scores) {
      if (const auto reason = factor_reason(problem_.output_spec(score.output), contract)) {
        judgement.outcome = Outcome::fail;
        judgement.symptom = score.output;
        judgement.reason = score.output + " is inside its budget, but " + *reason;
        return true;
      }
    }
    return false;
  }

  std::optional<std::string> factor_reason(const TensorSpec& spec, const Contract& contract) const {
    const auto how_far = [](double factor, double allowed) {
      return fmt::format("{:+.2g}% off (the limit is {:.2g}%)", 100 * (factor - 1), 100 * allowed);
    };
    if (const auto found = measurer_.common_factor(spec, contract)) {
      const std::string place = describe_place(problem_, spec, found->place);
      return fmt::format("{} is {}", place.empty() ? "all of it" : place,
                         how_far(found->factor, found->allowed));
    }
    if (spec.name == "grad.q" && measurer_.has("grad.v")) {
      if (const auto drift = measurer_.delta_drift(contract)) {
        return "it follows a Δ = grad_out·out that is " + how_far(drift->factor, drift->allowed);
      }
    }
    return std::nullopt;
  }

  // An input whose repeats could make a correct kernel's errors as large as these.
  std::optional<std::string> excusing_input(const OutputScore& score,
                                            const Contract& contract) const {
    if (options_.grading != Grading::given_inputs) {
      return std::nullopt;
    }
    const TensorSpec& spec = problem_.output_spec(score.output);
    const auto repeats = measurer_.repeats(spec, contract);
    if (!repeats) {
      return std::nullopt;
    }
    ScoredOutput scored = measurer_.score(spec, contract);
    discount(*repeats, scored);
    scored.score.local = grade_locally(spec, scored, contract);
    const bool still_fails = scored.score.grade_is_high() || leans(scored.score);
    return still_fails ? std::nullopt : std::optional(repeats->input);
  }

  // Budgets allow for a flush to zero in f32, but the expected errors leave it out.
  void excuse_underflow(Judgement& judgement) const {
    if (options_.grading != Grading::given_inputs || problem_.storage == DType::f64) {
      return;
    }
    // From here up, a flush of anything below 2⁻¹²⁶ is a quarter of one rounding in f32.
    constexpr double kLeastSafeSize = 0x1p-100;
    Names tensors = {judgement.symptom};
    for (const TensorSpec& spec : problem_.input_specs) {
      // A bias is only added.
      if (spec.role == TensorRole::activation && spec.name != "bias" &&
          problem_.find(spec.name) != nullptr) {
        tensors.push_back(spec.name);
      }
    }
    for (const std::string& tensor : tensors) {
      if (const double largest = measurer_.largest_in(tensor);
          largest > 0 && largest < kLeastSafeSize) {
        judgement.outcome = Outcome::suspect;
        judgement.may_be_underflow = true;
        judgement.reason += fmt::format(
            ". No value of '{}' is above {:.2g}, where a correct kernel that flushes subnormal "
            "numbers can err like this; try larger inputs",
            tensor, largest);
        return;
      }
    }
  }

  // Exact zeros and NaN prove little about the rest, so they count only if there is nothing else.
  void require_information(Judgement& judgement) const {
    const OutputScore& out = judgement.scores.front();
    const int64_t inexact = out.elements - out.exact;
    if (2 * out.uninformative > inexact) {
      judgement.outcome = Outcome::uninformative;
      judgement.reason = fmt::format(
          "for {} of {} elements of out, rounding alone could give an error of the size of the "
          "answer",
          out.uninformative, inexact);
      return;
    }
    if (measurer_.is_all_nan(out.output)) {
      judgement.outcome = Outcome::uninformative;
      judgement.reason = "the inputs make every element of out NaN";
    }
  }

  // Some gradients are 0 by symmetry, so all of them count together.
  void require_gradients(Judgement& judgement) const {
    int64_t returned = 0;
    int64_t inexact = 0;
    int64_t uninformative = 0;
    for (const OutputScore& score : judgement.scores) {
      if (is_gradient(score.output)) {
        ++returned;
        inexact += score.elements - score.exact;
        uninformative += score.uninformative;
      }
    }
    if (problem_.has_gradients() && returned == 0) {
      judgement.outcome = Outcome::uninformative;
      judgement.reason = "the case has grad_out, and the result has no gradient";
    } else if (2 * uninformative > inexact) {
      judgement.outcome = Outcome::uninformative;
      judgement.reason = fmt::format(
          "for {} of {} elements of the gradients, rounding alone could give an error of the size "
          "of the answer",
          uninformative, inexact);
    }
  }

  Measurer& measurer_;
  const Problem& problem_;
  JudgeOptions options_;
  std::vector<bool> repeated_queries_;
};

bool meets(const Judgement& judgement) {
  return judgement.outcome == Outcome::pass || judgement.outcome == Outcome::uninformative;
}

}  // namespace

bool is_no_looser(const Precision& a, const Precision& b) {
  return std::equal(a.formats.begin(), a.formats.end(), b.formats.begin(),
                    [](const Format& x, const Format& y) { return x.unit <= y.unit; });
}

Judgement judge(Expectation& expectation, const TensorMap& got, const Contract& contract,
                const JudgeOptions& options) {
  const DType storage = expectation.problem().storage;
  if (expectation.problem().variant->is_exact) {
    Judgement verdict = judge_bits(expectation.problem(), got, expectation.exact_outputs());
    if (verdict.outcome == Outcome::pass) {
      verdict.tightest_contract = Contract::ladder(storage).front().name();
    }
    return verdict;
  }
  HostMeasurer measurer(expectation, got, options.rows);
  return judge(measurer, contract, options);
}

Judgement judge(Measurer& measurer, const Contract& contract, const JudgeOptions& options) {
  const DType storage = measurer.problem().storage;
  const Precision claimed = contract.for_storage(storage);
  Judge judge(measurer, options);
  Judgement verdict = judge.under(contract, /*wants_excuse=*/true);
  const bool undecided =
      verdict.outcome == Outcome::uninformative || verdict.outcome == Outcome::out_of_range;
  if (!options.find_tightest && !undecided) {
    return verdict;
  }
  for (const Contract& rung : Contract::ladder(storage)) {
    const Precision precision = rung.for_storage(storage);
    const Judgement other =
        precision == claimed ? verdict : judge.under(rung, /*wants_excuse=*/false);
    // A looser contract whose budget says nothing is not one that a failed result has met.
    if (other.outcome == Outcome::pass || (meets(other) && verdict.outcome != Outcome::fail)) {
      // Passing a tighter contract settles what the claimed one could not.
      if (undecided && other.outcome == Outcome::pass && is_no_looser(precision, claimed)) {
        verdict = other;
        verdict.scored_under = rung.name();
      }
      verdict.tightest_contract = rung.name();
      return verdict;
    }
  }
  if (verdict.outcome == Outcome::pass) {
    verdict.tightest_contract = contract.name();
  }
  return verdict;
}

Contract scored_contract(const Judgement& judgement, const Contract& claimed) {
  return judgement.scored_under ? Contract::parse(*judgement.scored_under) : claimed;
}

bool fails_forward(const Judgement& judgement) {
  const auto over = std::ranges::find_if(
      judgement.scores, [](const OutputScore& score) { return score.over_budget > 0; });
  return judgement.outcome == Outcome::fail &&
         !is_gradient(over != judgement.scores.end() ? over->output : judgement.symptom);
}

void require_result_fits(const Problem& problem, const TensorMap& result) {
  Names known;
  for (const TensorSpec& spec : problem.output_specs) {
    known.push_back(spec.name);
  }
  for (const auto& [name, tensor] : result) {
    if (!contains(known, name)) {
      refuse_unknown("output", name, known);
    }
    const TensorSpec& spec = problem.output_spec(name);
    if (!is_float(tensor.dtype()) && tensor.dtype() != spec.dtype) {
      refuse("output '{}': expected {}f64, f32, f16 or bf16, found {}", name,
             is_quantized(spec.dtype) ? stored_name_of(spec.dtype) + ", " : "",
             name_of(tensor.dtype()));
    }
    if (tensor.shape() != spec.shape) {
      const bool swapped = tensor.rank() >= 3 && tensor.swap_axes(1, 2).shape() == spec.shape;
      refuse("output '{}': expected shape [{}] = {}, found {}{}", name, join(spec.axes, ","),
             to_string(spec.shape), to_string(tensor.shape()),
             swapped ? fmt::format(". If sequence comes before heads, pass --layout {0}=bshd, and "
                                   "if not, --layout {0}=bhsd",
                                   name)
                     : "");
    }
  }
  for (const std::string& name : known) {
    if (problem.variant->requires_output(name) && !result.contains(name)) {
      refuse("the result has no tensor '{}'", name);
    }
    // A stray write would then be in the answer too, and pass.
    if (problem.variant->updates_in_place(name) && result.at(name).size() > 0 &&
        result.at(name).data() == problem.input(name).data()) {
      refuse(
          "output '{}' is the memory of the input. Pass a copy from before the call as the input",
          name);
    }
  }
}

}  // namespace attncheck
