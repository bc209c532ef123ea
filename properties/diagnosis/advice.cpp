#include "properties/diagnosis/advice.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "properties/diagnosis/quantizing_advice.h"
#include "properties/diagnosis/spread.h"

namespace attncheck {
namespace {

struct Change {
  Contract contract;
  std::string habit;  // follows "a kernel that"
  double misfit = 0;
};

// What the named contracts loosen, one role at a time.
std::vector<Relaxation> single_roles(DType storage) {
  const std::string type = storage == DType::f16 ? "f16" : "bf16";
  std::vector<Relaxation> roles = {
      {"tanh=4.9e-4", "uses an approximate tanh"},
      {"score=" + type, "rounds its scores to " + type + ", as eager code does"},
      {"state=" + type, "keeps its state in " + type + ", as eager code does"}};
  if (byte_size(storage) == 2) {
    roles.push_back({"query=" + type, "rounds q after scaling it"});
    roles.push_back({"summand=" + type, "rounds the terms of lse or of a state"});
    roles.push_back({"intermediate=" + type, "rounds between its steps, as eager code does"});
  }
  return roles;
}

// A named contract, with the relaxations and overrides of the claimed one.
Change named_change(const Contract& rung, const Contract& claimed) {
  static const std::map<std::string, std::string> kHabits = {
      {"fused", "rounds as fused 16-bit kernels do"},
      {"eager", "stores every step in 16 bits"},
      {"tf32", "multiplies in TF32"}};
  Contract contract = rung;
  for (const std::string& item : split(claimed.name(), ',')) {
    if (item != "strict" && !kHabits.contains(item) && !Quantization::has_item(item)) {
      contract = contract.with(item);
    }
  }
  return {contract.with(claimed.quantization()), kHabits.at(rung.name())};
}

bool is_looser_somewhere(const Precision& a, const Precision& b) {
  const auto is_no_looser = [](const Format& x, const Format& y) {
    return x.unit <= y.unit && x.tiny <= y.tiny;
  };
  return !std::ranges::equal(a.formats, b.formats, is_no_looser);
}

// Of the changes that fit equally well, the first is offered.
std::vector<Change> possible_changes(const Contract& claimed, DType storage, bool share_one_type) {
  std::vector<Change> changes;
  std::vector<Relaxation> items = Contract::hardware(storage);
  if (share_one_type && storage != DType::f64) {
    std::ranges::copy(single_roles(storage), std::back_inserter(items));
  }
  changes.reserve(items.size());
  for (const Relaxation& item : items) {
    changes.push_back({claimed.with(item.text), item.description});
  }
  for (const Contract& rung : Contract::ladder(storage)) {
    if (rung.name() != "strict") {
      changes.push_back(named_change(rung, claimed));
    }
  }
  std::erase_if(changes, [&](const Change& change) {
    return !is_looser_somewhere(change.contract.for_storage(storage), claimed.for_storage(storage));
  });
  return changes;
}

const Quantization kGgml = {.q_follows_k = true};

// Most failures are far past any rounding, which this one contract shows.
Contract loosest_contract(DType storage) {
  return Contract::parse(storage == DType::f32
                             ? "eager,bf16-products,score=bf16,state=bf16,intermediate=bf16,"
                               "tanh=bf16,values=bf16,truncated"
                             : "eager,values=bf16,polynomial-exp2,truncated,flush-f16");
}

bool rounds_q_in_ggml(const Problem& problem) {
  return problem.variant->name == "softmax" && problem.storage == DType::f32 &&
         problem.stored_type("k") == DType::f16;
}

// Sums over the graded elements.
struct Fit {
  double logarithms = 0;  // of the expected errors
  double squares = 0;     // of errors over expected errors
  double outward = 0;     // the same ratios, counted away from 0
  double count = 0;

  bool leans_toward_zero() const {
    constexpr double kLeastLean = 0.2;
    return outward < -kLeastLean * std::sqrt(squares * count);
  }
};

Fit fit_of(const Errors& errors) {
  Fit fit;
  for (size_t i = 0; i < errors.got().size(); ++i) {
    const double error = (errors.got()[i] - errors.expected()[i]) / errors.sigma()[i];
    if (std::isfinite(error) && std::isfinite(errors.sigma()[i])) {
      fit.logarithms += std::log(errors.sigma()[i]);
      fit.squares += error * error;
      fit.outward += std::copysign(1.0, errors.expected()[i]) * error;
      fit.count += 1;
    }
  }
  return fit;
}

// Some kernels round to TF32, and others truncate.
bool must_lean(const Precision& precision) {
  const Format& operand = precision[Role::operand];
  return operand.truncates && !operand.name.ends_with("tf32");
}

// A negative log-likelihood for each element: both wide expected errors and high grades cost. It
// is lowest at a grade of 0.7, which is usual for a kernel under the contract that describes it.
double misfit_of(const Fit& fit, const Precision& precision) {
  // Truncating predicts that errors lean toward zero. Missing that costs as much as expected errors
  // that are e times too wide.
  const bool is_surprise =
      fit.leans_toward_zero() ? !precision[Role::operand].truncates : must_lean(precision);
  const double surprise = is_surprise ? 1 : 0;
  // A narrow sum can pass for any noise, and its contract says little on long rows.
  const double reluctance =
      precision[Role::values].unit > precision[Role::accumulator].unit ? 0.5 : 0;
  return fit.count == 0 ? 0 : (fit.logarithms + fit.squares) / fit.count + surprise + reluctance;
}

bool fits(const Precision& precision, Suspicion suspicion) {
  switch (suspicion) {
    case Suspicion::truncation:
      return precision[Role::operand].truncates;
    case Suspicion::narrow_values:
      return precision[Role::values].unit > precision[Role::accumulator].unit;
    default:
      return true;
  }
}

class Adviser {
 public:
  Adviser(const std::vector<Evidence>& cases, const Contract& claimed, const OtherFailures& others,
          Deadline deadline)
      : cases_(cases), claimed_(claimed), others_(others), deadline_(deadline) {
    for (const Evidence& evidence : cases) {
      foci_.emplace_back(evidence.focused());
    }
  }

  std::optional<Advice> run(Suspicion suspicion) {
    const auto found = suspicion == Suspicion::any
                           ? find_quantizing_contract(cases_, claimed_, others_, deadline_)
                           : std::nullopt;
    // One that is shown rests on better evidence than the size of the errors.
    auto advice = found && found->is_shown ? std::nullopt : advise_rounding(suspicion);
    if (!advice && found) {
      return offer({found->contract, found->habit}, found->tried);
    }
    return advice;
  }

 private:
  std::optional<Advice> advise_rounding(Suspicion suspicion) {
    // Beneath roundings to 8 bits, one more to 16 cannot be told from a small bug.
    if (claimed_.quantization().may_scale()) {
      return std::nullopt;
    }
    const DType storage = cases_[0].witness.problem.storage;
    if (fails_a_focus(loosest_contract(storage).with(claimed_.quantization().joined(kGgml)))) {
      return std::nullopt;
    }
    const bool leans = std::ranges::any_of(cases_, [](const Evidence& evidence) {
      return fit_of(evidence.errors).leans_toward_zero();
    });
    std::vector<Change> changes = possible_changes(claimed_, storage, others_.share_one_type);
    if (rounds_q_in_ggml(cases_[0].witness.problem)) {
      changes.push_back({claimed_.with("values=f16,ggml"),
                         "rounds q to f16 and sums the weighted values in f16, as ggml does"});
    }
    std::erase_if(changes, [&](const Change& change) {
      const Precision offered = change.contract.for_storage(storage);
      const auto may_fit = [&](const Evidence& evidence) {
        return may_be_rounding(evidence, claimed_.for_storage(storage), offered);
      };
      const bool adds_truncation = must_lean(offered) && !must_lean(claimed_.for_storage(storage));
      return !fits(offered, suspicion) || (adds_truncation && !leans) ||
             !std::ranges::all_of(cases_, may_fit) || fails_a_focus(change.contract);
    });
    for (Change& change : changes) {
      for (size_t i = 0; i < cases_.size(); ++i) {
        change.misfit += misfit_of(fit_of(foci_[i].errors(cases_[i].output, change.contract)),
                                   change.contract.for_storage(storage));
      }
    }
    std::ranges::stable_sort(changes, {}, &Change::misfit);
    for (const Change& change : changes) {
      if (!fits_witnesses(change.contract)) {
        continue;
      }
      if (const auto tried = count_other_passes(change.contract)) {
        return offer(change, std::ssize(cases_) + *tried);
      }
    }
    return std::nullopt;
  }

  bool fails_a_focus(const Contract& contract) const {
    return std::ranges::any_of(foci_, [&](const JudgedResult& focus) {
      return is_past(deadline_) || focus.under(contract).outcome == Outcome::fail;
    });
  }

  bool fits_witnesses(const Contract& contract) const {
    for (const Witness& refuter : refuters_) {
      if (JudgedResult(refuter).under(contract).outcome == Outcome::fail) {
        return false;
      }
    }
    bool some_pass = false;
    for (const Evidence& evidence : cases_) {
      if (is_past(deadline_)) {
        return false;
      }
      // A new expectation, since each keeps the allowances of all contracts that it has met.
      Witness afresh = evidence.witness;
      afresh.expectation = nullptr;
      const JudgedResult judged_result(afresh);
      const Outcome outcome = judged_result.under(contract).outcome;
      const DType storage = afresh.problem.storage;
      if (outcome == Outcome::fail || outcome == Outcome::suspect ||
          !is_spread_as_predicted(evidence, judged_result.errors(evidence.output, contract),
                                  claimed_.for_storage(storage), contract.for_storage(storage))) {
        return false;
      }
      some_pass = some_pass || outcome == Outcome::pass;
    }
    return some_pass;
  }

  // Nothing if one fails, or if the first, which is the one to replay, does not pass.
  std::optional<int64_t> count_other_passes(const Contract& contract) {
    int64_t tried = 0;
    for (; tried < others_.count && !is_past(deadline_); ++tried) {
      const std::optional<Witness> witness = others_.make(tried);
      if (!witness) {
        break;
      }
      const Outcome outcome = JudgedResult(*witness).under(contract).outcome;
      if (outcome == Outcome::fail || (tried == 0 && outcome != Outcome::pass)) {
        refuters_.push_back(*witness);
        return std::nullopt;
      }
    }
    return tried == 0 && others_.count > 0 ? std::nullopt : std::optional(tried);
  }

  Advice offer(const Change& change, int64_t tried) const {
    // The first of the others is one of the same cases again, shrunk.
    const int64_t repeated = others_.count > 0 ? 1 : 0;
    const int64_t all = std::ssize(cases_) + others_.count - repeated;
    tried -= repeated;
    const std::string proof =
        all == 1       ? "it passes"
        : tried == all ? fmt::format("none of the {} failing cases fails", all)
                       : fmt::format("none of the {} failing cases that were tried fails", tried);
    return {change.contract,
            fmt::format("{} rounds more than {} allows, like a kernel that {}. If that is "
                        "intended, {} with --precision {}",
                        is_gradient(cases_[0].output) ? "the backward pass" : "it", claimed_.name(),
                        change.habit, proof, change.contract.name())};
  }

  const std::vector<Evidence>& cases_;
  const Contract& claimed_;
  const OtherFailures& others_;
  Deadline deadline_;
  std::vector<JudgedResult> foci_;
  std::vector<Witness> refuters_;  // of earlier changes, and so the likeliest to refute the next
};

}  // namespace

std::optional<Advice> advise_contract(const std::vector<Evidence>& cases, const Contract& claimed,
                                      const OtherFailures& others, Deadline deadline,
                                      Suspicion suspicion) {
  return Adviser(cases, claimed, others, deadline).run(suspicion);
}

}  // namespace attncheck
