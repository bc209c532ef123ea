#include "properties/diagnosis/quantizing_advice.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/diagnosis/quantizing_habits.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

// Cases that are too small to show a habit wait for one that a later case shows.
constexpr size_t kMostWaitingCases = 24;

// Most failures are far past any quantizing, which this one shows.
const Quantization& loosest_quantization() {
  static const Quantization kLoosest = Quantization::parse(
      {"fp8", "int8", "q=e5m2", "k=e5m2", "v=e5m2", "weights=e5m2", "prescale=1", "block=tensor",
       "unsmoothed", "normalized-weights", "rounded-sum"});
  return kLoosest;
}

// What is too fine to show beside the roundings that were seen, and goes with them. Narrowest
// first.
std::vector<Quantization> finer_habits(const Quantization& seen) {
  std::vector<Quantization> habits;
  if (seen.has_int8()) {
    habits.push_back({.v = {DType::f16}, .weights = {DType::f16}});
  }
  if (has_fp8(seen.q) && has_fp8(seen.k) && has_fp8(seen.v)) {
    habits.push_back({.weights = {DType::e4m3}});
  }
  if (has_fp8(seen.weights) || (has_fp8(seen.q) && has_fp8(seen.k))) {
    habits.push_back({.sums = Fp8Sums::flushed});
    habits.push_back({.sums = Fp8Sums::unflushed});
  }
  return habits;
}

// "q and k to int8"
Names describe_grids(const Quantization& now, const Quantization& before) {
  std::map<DType, Names> tensors;
  const std::pair<const char*, Grids Quantization::*> all[] = {
      {"q", &Quantization::q},
      {"k", &Quantization::k},
      {"v", &Quantization::v},
      {"its weights", &Quantization::weights}};
  for (const auto& [name, grids] : all) {
    for (const DType grid : now.*grids) {
      if (!(before.*grids).contains(grid)) {
        tensors[grid].emplace_back(name);
      }
    }
  }
  Names phrases;
  for (const auto& [grid, names] : tensors) {
    phrases.push_back(fmt::format("rounds {} to {}", join(names, " and "), stored_name_of(grid)));
  }
  return phrases;
}

std::string describe_habits(const Quantization& now, const Quantization& before) {
  const std::pair<bool, const char*> details[] = {
      {now.q_follows_k != before.q_follows_k, "rounds q to suit its cache, as ggml does"},
      {now.unscaled != before.unscaled, "casts to fp8 without a scale"},
      {now.unsmoothed != before.unsmoothed, "leaves k its mean"},
      {now.block_rows != before.block_rows, "has one int8 scale for a whole head or more"},
      {now.prescale != before.prescale, "does not scale its weights up first"},
      {now.normalized != before.normalized, "divides its weights by their sum first"},
      {now.rounded_sum != before.rounded_sum, "divides by the sum of the rounded weights"},
      {now.sums != before.sums, now.sums == Fp8Sums::flushed
                                    ? "sums in Hopper's short accumulator"
                                    : "sums in Hopper's short accumulator without a flush"}};
  Names phrases = describe_grids(now, before);
  for (const auto& [is_new, phrase] : details) {
    if (is_new) {
      phrases.emplace_back(phrase);
    }
  }
  return join(phrases, ", and ");
}

bool rounds_to_fp8(const Quantization& habits) {
  return has_fp8(habits.q) || has_fp8(habits.k) || has_fp8(habits.v) || has_fp8(habits.weights);
}

// Widens a contract case by case. What passed before still does.
class Widening {
 public:
  Widening(const Contract& claimed, Deadline deadline)
      : claimed_(claimed), contract_(claimed), deadline_(deadline) {}

  const Contract& contract() const { return contract_; }

  // Whether its coarsest habit has shown on varied inputs. On patterned ones, such as constants, a
  // rounding to 16 bits can have the very errors of one to 8.
  bool is_shown() const {
    return adds_fp8() ? rounds_to_fp8(shown_) && exceeds_eager_ : shown_.any();
  }

  bool adds_fp8() const {
    return rounds_to_fp8(contract_.quantization()) && !rounds_to_fp8(claimed_.quantization());
  }

  // False once it is clear that quantizing does not explain the failures.
  bool take(Witness witness) {
    // Each expectation keeps the allowances of all contracts that it has met.
    witness.expectation = nullptr;
    const bool is_varied = witness.grading != Grading::off;
    // One flipped pair of top scores can match some habit by chance.
    exceeds_eager_ = exceeds_eager_ || (is_varied && fails(witness, eager_));
    const bool is_mended = is_widened() && !fails(witness, contract_);
    if (is_mended && (is_shown() || !is_varied)) {
      return true;
    }
    const Evidence evidence(witness, claimed_);
    if (is_mended) {
      if (!evidence.errors.got().empty()) {
        shown_ = shown_.joined(find_quantizing_habits(evidence, claimed_, deadline_).quantization);
      }
      return true;
    }
    if (evidence.errors.got().empty() ||
        fails(evidence.focused(), claimed_.with(loosest_quantization()))) {
      return false;
    }
    const FoundHabits found = find_quantizing_habits(evidence, claimed_, deadline_);
    shown_ = is_varied ? shown_.joined(found.quantization) : shown_;
    const Quantization before = contract_.quantization();
    contract_ = claimed_.with(before.joined(found.quantization));
    waiting_.push_back(witness);
    if (contract_.quantization() != before) {
      std::erase_if(waiting_, [&](const Witness& one) { return !fails(one, contract_); });
    }
    if (!is_widened()) {
      return !found.is_conclusive && waiting_.size() <= kMostWaitingCases;
    }
    return waiting_.size() <= kMostWaitingCases || mends_the_rest();
  }

  bool mends_the_rest() {
    if (!is_widened()) {
      return false;
    }
    return std::ranges::all_of(std::exchange(waiting_, {}), [&](const Witness& witness) {
      return !fails(witness, contract_) || adds_a_finer_habit(witness);
    });
  }

 private:
  bool is_widened() const { return contract_.quantization() != claimed_.quantization(); }

  static bool fails(const Witness& witness, const Contract& contract) {
    const Outcome outcome = JudgedResult(witness).under(contract).outcome;
    return outcome == Outcome::fail || outcome == Outcome::suspect;
  }

  bool adds_a_finer_habit(const Witness& witness) {
    const Quantization& seen = contract_.quantization();
    for (const Quantization& habit : finer_habits(seen)) {
      const Contract wider = claimed_.with(seen.joined(habit));
      if (wider.quantization() != seen && !fails(witness, wider)) {
        contract_ = wider;
        return true;
      }
    }
    return false;
  }

  const Contract& claimed_;
  Contract contract_;
  Deadline deadline_;
  Contract eager_ = Contract::parse("eager").with(claimed_.quantization());
  Quantization shown_;
  bool exceeds_eager_ = false;
  std::vector<Witness> waiting_;  // they fail under `contract_`
};

}  // namespace

std::optional<QuantizingContract> find_quantizing_contract(const std::vector<Evidence>& cases,
                                                           const Contract& claimed,
                                                           const OtherFailures& others,
                                                           Deadline deadline) {
  const Problem& first = cases[0].witness.problem;
  if (suite_for(first.variant->name).for_quantizers.empty() || first.has_gradients()) {
    return std::nullopt;
  }
  Widening widening(claimed, deadline);
  for (const Evidence& evidence : cases) {
    if (is_past(deadline) || !widening.take(evidence.witness)) {
      return std::nullopt;
    }
  }
  int64_t tried = 0;
  for (; tried < others.count && !is_past(deadline); ++tried) {
    const std::optional<Witness> witness = others.make(tried);
    if (!witness) {
      break;
    }
    if (witness->problem.has_gradients() || !widening.take(*witness)) {
      return std::nullopt;
    }
  }
  if ((tried == 0 && others.count > 0) || !widening.mends_the_rest()) {
    return std::nullopt;
  }
  // fp8 is so coarse that varied inputs would fail too, also under `eager`, and show it.
  if (widening.adds_fp8() && !widening.is_shown()) {
    return std::nullopt;
  }
  const Contract& contract = widening.contract();
  // A contract that only puts the failing cases out of range explains none of them.
  const auto is_out_of_range = [&](const Evidence& evidence) {
    return evidence.judged_result.under(contract).outcome == Outcome::out_of_range;
  };
  if (std::ranges::all_of(cases, is_out_of_range)) {
    return std::nullopt;
  }
  // One saved result has to pass, since advice that leaves it without a verdict is of no use.
  if (others.count == 0 && cases[0].judged_result.under(contract).outcome != Outcome::pass) {
    return std::nullopt;
  }
  return QuantizingContract{contract,
                            describe_habits(contract.quantization(), claimed.quantization()),
                            std::ssize(cases) + tried, widening.is_shown()};
}

}  // namespace attncheck
