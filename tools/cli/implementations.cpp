#include "tools/cli/implementations.h"

#include <algorithm>

#include "core/error.h"
#include "optimized/builtins.h"
#include "properties/checks/properties.h"
#include "properties/selftest/selftest.h"

namespace attncheck::cli {

std::vector<ImplementationPtr> listed_implementations() {
  std::vector<ImplementationPtr> all = builtin_implementations();
  all.insert(all.begin(), reference::reference_implementation());
  return all;
}

ImplementationPtr open_implementation(const std::string& name) {
  Names known;
  for (const ImplementationPtr& implementation : listed_implementations()) {
    known.push_back(implementation->name());
    if (implementation->name() != name) {
      continue;
    }
    if (const auto& reason = implementation->traits().unavailable) {
      refuse("{} is unavailable: {}", name, *reason);
    }
    return implementation;
  }
  if (ImplementationPtr kernel = find_selftest_kernel(name)) {
    return kernel;
  }
  refuse_unknown("implementation", name, known);
}

std::vector<Candidate> select_candidates(const Options& options, Report& report) {
  for (const std::string& name : options.required) {
    find_property(name);
  }
  std::vector<ImplementationPtr> selected;
  for (const std::string& name : options.implementations) {
    if (std::ranges::find(selected, name, &Implementation::name) == selected.end()) {
      selected.push_back(open_implementation(name));
    }
  }
  std::vector<Candidate> candidates;
  for (const ImplementationPtr& implementation :
       selected.empty() ? builtin_implementations() : selected) {
    const Traits& traits = implementation->traits();
    const Contract contract =
        options.precision.empty() ? traits.contract : Contract::parse(options.precision);
    report.implementations.push_back(
        {traits.name, contract.name(), traits.device, traits.unavailable});
    if (!traits.unavailable) {
      candidates.push_back({implementation, contract, {}, options.required});
    }
  }
  return candidates;
}

}  // namespace attncheck::cli
