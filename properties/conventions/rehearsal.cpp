#include "properties/conventions/rehearsal.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "properties/conventions/arguments.h"

namespace attncheck::conventions {
namespace {

// In each type. The first is a round of softmax's probes and properties. A program starts anew for
// each call.
constexpr int64_t kRehearsedCases = 64;
constexpr int64_t kRehearsedCasesOfPrograms = 24;
// The survey of sizes has had the larger ones.
constexpr int64_t kLongestRehearsed = 300;
constexpr int64_t kMostRehearsedRepeats = 4;
// Each piece of advice may loosen just one role.
constexpr int kMostLoosenings = 3;
// Correct kernels grade up to about 1.3. Nearer to the limit, a longer run might pass it.
constexpr double kSafeGrade = 1.5;

std::vector<Failure> failures_in(const GateSummary& summary) {
  std::vector<Failure> failures = summary.failures;
  std::erase_if(failures, [](const Failure& failure) { return !failure.fails_gate; });
  return failures;
}

// A small error that has a name would fit inside a contract that other cases were advised.
bool has_another_cause(const Failure& failure) {
  const auto names_one = [](const std::string& line) {
    return line.find("the output matches") != std::string::npos ||
           line.find("the right one times") != std::string::npos;
  };
  return !failure.advised_contract && std::ranges::any_of(failure.diagnosis, names_one);
}

std::optional<Contract> advised_in(std::vector<Failure> failures) {
  if (std::ranges::any_of(failures, has_another_cause)) {
    return std::nullopt;
  }
  std::erase_if(failures, [](const Failure& failure) { return !failure.advised_contract; });
  if (failures.empty()) {
    return std::nullopt;
  }
  return Contract::parse(*std::ranges::max(failures, {}, &Failure::count).advised_contract);
}

std::optional<std::string> tightest_in(const GateSummary& summary) {
  std::optional<std::string> tightest;
  for (const Cell& cell : summary.cells) {
    if (cell.tightest_contract &&
        (!tightest || looseness(*cell.tightest_contract) > looseness(*tightest))) {
      tightest = cell.tightest_contract;
    }
  }
  return tightest;
}

class Rehearser {
 public:
  Rehearser(const Sampler& sampler, const Dims& first, const OptionList& options)
      : opened_(options.empty() ? sampler.access().opened : sampler.access().reopen(options)),
        contract_is_open_(sampler.access().contract_is_open),
        usual_cases_(sampler.is_program() ? kRehearsedCasesOfPrograms : kRehearsedCases),
        types_(opened_.gate.dtypes.empty() ? sampler.types() : opened_.gate.dtypes) {
    GateOptions& gate = opened_.gate;
    gate.cases = gate.cases.value_or(usual_cases_);
    gate.failure_folder = std::nullopt;
    for (const auto& [name, size] : first) {
      const Dimension& dim = *sampler.variant().find_dim(name);
      if (dim.is_length() || dim.repeats()) {
        const int64_t usual = dim.repeats() ? kMostRehearsedRepeats : kLongestRehearsed;
        gate.dims.set_ceiling(name, std::max(usual, 2 * size));
      }
    }
  }

  Rehearsal run() {
    Rehearsal rehearsal{opened_.candidate.contract};
    GateSummary summary = run_under(rehearsal.contract, opened_.gate);
    for (int round = 0; contract_is_open_ && round < kMostLoosenings; ++round) {
      const std::optional<Contract> advised = advised_in(failures_in(summary));
      if (!advised) {
        break;
      }
      rehearsal.contract = *advised;
      rehearsal.is_looser = true;
      summary = run_under(rehearsal.contract, opened_.gate);
    }
    rehearsal.failures = failures_in(summary);
    rehearsal.tightest = tightest_in(summary);
    if (rehearsal.failures.empty()) {
      Report report{.gate = summary};
      decide(report, opened_.gate, {opened_.candidate.name()});
      rehearsal.obstacle = report.reason;
      if (contract_is_open_ && !rehearsal.is_looser && rehearsal.tightest == "strict") {
        tighten(rehearsal);
      }
    }
    rehearsal.cases = cases_;
    return rehearsal;
  }

 private:
  GateSummary run_under(const Contract& contract, const GateOptions& gate) {
    Candidate candidate = opened_.candidate;
    candidate.contract = contract;
    GateSummary summary = run_gate({candidate}, gate);
    if (summary.interrupted) {
      throw Cancelled();
    }
    cases_ += summary.cases;
    return summary;
  }

  // On other cases, and with the properties held to it too.
  void tighten(Rehearsal& rehearsal) {
    const Contract strict = Contract::strict();
    GateOptions gate = opened_.gate;
    gate.dtypes = types_;
    std::erase_if(gate.dtypes, [&](DType dtype) {
      return strict.for_storage(dtype) == rehearsal.contract.for_storage(dtype);
    });
    if (gate.dtypes.empty()) {
      return;
    }
    ++gate.seed;
    // A wrong claim here would be a false alarm, so a small --cases does not shorten this.
    gate.cases = std::max(*gate.cases, usual_cases_);
    gate.explains = [](const Candidate&) { return false; };
    const GateSummary summary = run_under(strict, gate);
    const auto is_safe = [](const Cell& cell) { return cell.worst_grade <= kSafeGrade; };
    if (failures_in(summary).empty() && std::ranges::all_of(summary.cells, is_safe)) {
      rehearsal.contract = strict;
      rehearsal.is_tighter = true;
    } else {
      rehearsal.tightest = rehearsal.contract.name();
    }
  }

  Opened opened_;
  bool contract_is_open_;
  int64_t usual_cases_;
  std::vector<DType> types_;
  int64_t cases_ = 0;
};

double sum_of_budgets(Expectation& expectation, const Contract& contract,
                      const std::string& output) {
  double sum = 0;
  for (const double budget : expectation.allowances(contract).outputs.at(output).budget) {
    sum += std::isfinite(budget) ? budget : 0;
  }
  return sum;
}

}  // namespace

Rehearsal rehearse(const Sampler& sampler, const Dims& first, const OptionList& options) {
  return Rehearser(sampler, first, options).run();
}

std::string cost_of(const Contract& looser, const Sampler& sampler, const Params& conventions) {
  const Contract& usual = sampler.access().opened.candidate.contract;
  double most = 1;
  std::string where;
  for (const Sample& sample : sampler.samples()) {
    const bool counts = sample.topic == kTypes && !sample.outputs.empty();
    const auto problem = counts ? sample.read_with(conventions) : std::nullopt;
    if (!problem) {
      continue;
    }
    Expectation expectation(*problem, /*digits50_work=*/0);
    for (const auto& [name, tensor] : sample.outputs) {
      const double ratio =
          sum_of_budgets(expectation, looser, name) / sum_of_budgets(expectation, usual, name);
      if (ratio > most) {
        most = ratio;
        where = fmt::format("{} in {}", name, sample.label);
      }
    }
  }
  // A flush, for one, widens only the budgets of tiny values.
  constexpr double kNoticeable = 1.05;
  const std::string width =
      most < kNoticeable
          ? fmt::format("budgets are wider than under {} wherever that rounding shows",
                        usual.name())
          : fmt::format("on a plain case the budgets of {} are {:.1f} times those of {}", where,
                        most, usual.name());
  return fmt::format("The cost: {}, and a bug that stays inside them goes unseen", width);
}

}  // namespace attncheck::conventions
