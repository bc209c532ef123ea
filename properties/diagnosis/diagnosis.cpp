#include "properties/diagnosis/diagnosis.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/diagnosis/contents.h"
#include "properties/diagnosis/explanations.h"
#include "properties/diagnosis/hypotheses.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

Witness without_gradients(Witness witness) {
  witness.problem = witness.problem.forward();
  witness.expectation = nullptr;
  witness.copies = nullptr;
  std::erase_if(witness.outputs, [](const auto& output) { return is_gradient(output.first); });
  return witness;
}

// If any forward pass is wrong, the gradients are left aside.
std::vector<Evidence> gather_evidence(const std::vector<Witness>& witnesses,
                                      const Contract& contract, Deadline deadline) {
  std::vector<Evidence> forward;
  std::vector<Evidence> backward;
  for (const Witness& witness : witnesses) {
    if (is_past(deadline) || witness.problem.variant->is_exact) {
      break;
    }
    Evidence evidence(witness, contract);
    const Outcome outcome = evidence.judgement.outcome;
    if ((outcome != Outcome::fail && outcome != Outcome::suspect) ||
        evidence.errors.got().empty()) {
      continue;
    }
    if (is_gradient(evidence.output)) {
      backward.push_back(std::move(evidence));
    } else if (witness.problem.has_gradients()) {
      forward.emplace_back(without_gradients(witness), contract);
    } else {
      forward.push_back(std::move(evidence));
    }
  }
  return forward.empty() ? std::move(backward) : std::move(forward);
}

Names wrong_outputs(const std::vector<Evidence>& cases) {
  Names wrong;
  for (const Evidence& evidence : cases) {
    for (const OutputScore& score : evidence.judgement.scores) {
      const bool is_wrong = score.output == evidence.output || score.over_budget > 0 ||
                            (evidence.judgement.graded && score.grade_is_high());
      if (is_wrong && !contains(wrong, score.output)) {
        wrong.push_back(score.output);
      }
    }
  }
  return wrong;
}

// Where a fault shows in one generated case is mostly chance. What counts is an axis on which it
// starts at the same index in all of them, such as the second batch item or row 4,096.
std::string shared_place(const std::vector<Evidence>& cases, const std::vector<Place>& places) {
  if (std::ranges::count(cases, cases[0].output, &Evidence::output) < std::ssize(cases)) {
    return "";
  }
  Names parts;
  for (size_t axis = 0; axis < places[0].size(); ++axis) {
    const auto starts_alike = [&](const Place& place) {
      return axis < place.size() && place[axis].size() == 1 && place[axis][0].begin > 0 &&
             place[axis][0].begin == places[0][axis][0].begin;
    };
    if (std::ranges::all_of(places, starts_alike)) {
      const auto longest = std::ranges::max_element(
          places, {}, [&](const Place& place) { return place[axis][0].size(); });
      const Evidence& evidence = cases[longest - places.begin()];
      Place place = whole_of(evidence.spec());
      place[axis] = (*longest)[axis];
      parts.push_back(describe_place(evidence.witness.problem, evidence.spec(), place));
    }
  }
  return join(parts);
}

std::optional<std::string> describe_part(const std::vector<Evidence>& cases,
                                         const std::vector<Place>& places) {
  const Evidence& first = cases[0];
  const std::string text = first.witness.grading == Grading::given_inputs
                               ? describe_place(first.witness.problem, first.spec(), places[0])
                               : shared_place(cases, places);
  if (text.empty()) {
    return std::nullopt;
  }
  return fmt::format("{} is wrong in part: only {}", first.output, text);
}

class Diagnoser {
 public:
  Diagnoser(const std::vector<Evidence>& cases, const Contract& contract, Deadline deadline,
            const OtherFailures& others)
      : cases_(cases), contract_(contract), deadline_(deadline), others_(others) {
    for (const Evidence& evidence : cases) {
      places_.push_back(evidence.place);
    }
  }

  Diagnosis run() {
    if (const auto unwritten = of_all(looks_unwritten)) {
      diagnosis_.causes.push_back(*unwritten);
    }
    if (names_an_accumulator()) {
      advises(Suspicion::narrow_values);
    } else if (!explains() && diagnosis_.causes.empty() && !advises(Suspicion::any)) {
      name_the_contents();
    }
    say_where();
    return diagnosis_;
  }

 private:
  using Finding = std::optional<std::string> (*)(const Evidence&);

  std::optional<std::string> of_all(Finding finding) const {
    const auto text = finding(cases_[0]);
    const auto shares_it = [&](const Evidence& other) { return finding(other).has_value(); };
    return text && std::all_of(cases_.begin() + 1, cases_.end(), shares_it) ? text : std::nullopt;
  }

  // A bit-for-bit match on one long row is no accident, so one witness is enough.
  bool names_an_accumulator() {
    for (const Evidence& evidence : cases_) {
      if (const auto dtype = narrow_accumulator(evidence)) {
        diagnosis_.causes.push_back(fmt::format(
            "the worst row matches a 16-bit accumulator: the weighted values summed key by key in "
            "{}{}",
            name_of(*dtype), dtype == DType::f16 ? ", as ggml does on an f16 cache" : ""));
        return true;
      }
    }
    return false;
  }

  bool explains() {
    const auto explain = is_gradient(cases_[0].output) ? explain_gradients : explain_outputs;
    std::optional<Explanation> explanation = explain_by_common_factor(cases_, contract_);
    if (!explanation) {
      explanation = explain(cases_, contract_, deadline_);
    }
    if (!explanation) {
      return false;
    }
    if (!explanation->places.empty()) {
      places_ = explanation->places;
      diagnosis_.moves_all_weights = true;
    } else if (!explanation->is_partial && cases_[0].witness.grading != Grading::given_inputs) {
      // Where a convention happens to matter in one generated case is of no interest.
      places_.clear();
    }
    is_explained_ = true;
    diagnosis_.causes.push_back(explanation->text);
    if (explanation->within_truncation) {
      advises(Suspicion::truncation);
    }
    return true;
  }

  void name_the_contents() {
    for (const Finding finding : {holds_zeros, looks_misplaced, has_scaled_rows}) {
      if (const auto text = of_all(finding)) {
        diagnosis_.causes.push_back(*text);
        return;
      }
    }
  }

  bool advises(Suspicion suspicion) {
    // A looser contract would cover a flush too, and real faults with it.
    if (cases_[0].judgement.may_be_underflow) {
      return false;
    }
    const auto advice = advise_contract(cases_, contract_, others_, deadline_, suspicion);
    if (advice) {
      diagnosis_.causes.push_back(advice->text);
      diagnosis_.advised_contract = advice->contract.name();
      diagnosis_.moves_all_weights = true;
    }
    return advice.has_value();
  }

  void say_where() {
    // A rounding is everywhere, though it fails only where it matters most.
    if (!places_.empty() && !diagnosis_.advised_contract) {
      diagnosis_.where = describe_part(cases_, places_);
    }
    const Names wrong = wrong_outputs(cases_);
    const bool is_backward = is_gradient(cases_[0].output);
    if (is_backward && !is_explained_) {
      diagnosis_.causes.insert(diagnosis_.causes.begin(),
                               "the forward pass is right, and the error is in " + join(wrong));
    } else if (!is_backward && !contains(wrong, "out")) {
      diagnosis_.where = fmt::format("out is right, and the error is in {}{}", join(wrong),
                                     diagnosis_.where ? "; " + *diagnosis_.where : "");
    }
  }

  const std::vector<Evidence>& cases_;
  const Contract& contract_;
  Deadline deadline_;
  const OtherFailures& others_;
  std::vector<Place> places_;
  bool is_explained_ = false;
  Diagnosis diagnosis_;
};

}  // namespace

Names Diagnosis::lines(const std::optional<std::string>& wrong_weight) const {
  Names all;
  for (const auto& line : {where, moves_all_weights ? std::nullopt : wrong_weight}) {
    if (line) {
      all.push_back(*line);
    }
  }
  all.insert(all.end(), causes.begin(), causes.end());
  return all;
}

Diagnosis diagnose(const std::vector<Witness>& witnesses, const Contract& contract,
                   Deadline deadline, const OtherFailures& others) {
  const std::vector<Evidence> cases = gather_evidence(witnesses, contract, deadline);
  return cases.empty() ? Diagnosis() : Diagnoser(cases, contract, deadline, others).run();
}

Names diagnose_exact(const Witness& witness) {
  const auto explain = suite_for(witness.problem.variant->name).explain_exact;
  const Problem part = oracle_part(witness.problem, witness.part);
  return explain != nullptr ? explain(part, result_part(part, witness.outputs)) : Names();
}

std::optional<std::string> contract_to_advise(const std::vector<Witness>& witnesses,
                                              const Contract& contract, Deadline deadline,
                                              const OtherFailures& others) {
  const std::vector<Evidence> cases = gather_evidence(witnesses, contract, deadline);
  if (cases.empty() || !advise_contract(cases, contract, others, deadline)) {
    return std::nullopt;
  }
  return Diagnoser(cases, contract, deadline, others).run().advised_contract;
}

}  // namespace attncheck
