#include "selftest/advice_check.h"

#include <algorithm>

namespace attncheck {
namespace {

// The faults of backward passes are all of one kind, so the roundings among them are known by name.
bool is_a_rounding(const FaultyKernel& fault) {
  return fault.kind == "precision" || fault.name.ends_with("-rounded") ||
         fault.name.ends_with("-in-16-bits") || fault.name.ends_with("-in-storage-type");
}

}  // namespace

std::optional<std::string> advice_that_hides(const FaultyKernel& fault, const Candidate& candidate,
                                             const GateSummary& gate, GateOptions options) {
  if (is_a_rounding(fault)) {
    return std::nullopt;
  }
  options.progress = {};
  options.variants = {fault.variant};
  for (const Failure& failure : gate.failures) {
    if (failure.implementation != candidate.name() || !failure.advised_contract) {
      continue;
    }
    Candidate excused = candidate;
    excused.contract = Contract::parse(*failure.advised_contract);
    excused.dtypes = {parse_float_type(failure.dtype)};
    const GateSummary again = run_gate({excused}, options);
    if (!again.interrupted && std::ranges::none_of(again.failures, &Failure::fails_gate)) {
      return failure.advised_contract;
    }
  }
  return std::nullopt;
}

}  // namespace attncheck
