#include "selftest/selftest.h"

#include <algorithm>

#include "core/error.h"
#include "properties/checks/properties.h"
#include "selftest/advice_check.h"
#include "selftest/faults/catalogue.h"
#include "selftest/usual_rules.h"

namespace attncheck {
namespace {

template <class Item>
bool is_selected(const std::vector<Item>& selection, const Item& item) {
  return selection.empty() || std::ranges::count(selection, item) > 0;
}

// These kernels' forward passes are those of other controls.
bool is_backward(const Implementation& kernel) {
  return !kernel.traits().differentiates.empty();
}

// So are these kernels' plain forms.
bool is_presented(const Implementation& kernel) {
  const auto is_form = [](const std::string& name) { return !contains(specialty_names(), name); };
  return std::ranges::any_of(kernel.traits().asks_for, is_form);
}

// And these kernels' cases without a specialty.
bool is_specialist(const Implementation& kernel) {
  const auto is_specialty = [](const std::string& name) {
    return contains(specialty_names(), name);
  };
  return std::ranges::any_of(kernel.traits().asks_for, is_specialty);
}

// The usual probes would only take their time over these kernels' faults.
bool quantizes(const Implementation& kernel) {
  return kernel.traits().contract.quantization().any();
}

// Their budgets take several times as long, so unless types are named, each quantizing control runs
// in the one that such kernels have.
std::vector<DType> types_of_control(const Implementation& control, const GateOptions& options) {
  if (!quantizes(control) || !options.dtypes.empty()) {
    return {DType::f32, DType::f16, DType::bf16};
  }
  return {control.traits().contract.quantization().weights.empty() ? DType::f32 : DType::bf16};
}

// Breaking one is a false alarm too. Shared scales leave only determinism.
Names promises_of(const Implementation& control) {
  Names promises = {"determinism"};
  for (const Property& property : all_properties()) {
    if (control.traits().keeps_promises && !contains(promises, property.name)) {
      promises.push_back(property.name);
    }
  }
  return promises;
}

struct Roster {
  std::vector<Candidate> candidates;  // the faults, then the controls
  std::vector<const FaultyKernel*> faults;
};

Roster select_kernels(const GateOptions& options, const Names& only) {
  Roster roster;
  Names known = {"faults", "controls"};
  const auto is_named = [&](const std::string& name, const char* kind) {
    return is_selected(only, name) || contains(only, kind);
  };
  for (const FaultyKernel& fault : faulty_kernels()) {
    known.push_back(fault.implementation->name());
    std::vector<DType> dtypes = fault.dtypes;
    std::erase_if(dtypes, [&](DType dtype) { return !is_selected(options.dtypes, dtype); });
    if (is_named(known.back(), "faults") && is_selected(options.variants, fault.variant) &&
        !dtypes.empty()) {
      roster.candidates.push_back(
          {fault.implementation, fault.implementation->traits().contract, dtypes, fault.required,
           is_backward(*fault.implementation), is_presented(*fault.implementation),
           is_specialist(*fault.implementation), quantizes(*fault.implementation)});
      roster.faults.push_back(&fault);
    }
  }
  for (const ImplementationPtr& control : control_kernels()) {
    known.push_back(control->name());
    if (is_named(control->name(), "controls")) {
      roster.candidates.push_back({control, control->traits().contract,
                                   types_of_control(*control, options), promises_of(*control),
                                   is_backward(*control), is_presented(*control),
                                   is_specialist(*control)});
    }
  }
  for (const std::string& name : only) {
    if (!contains(known, name)) {
      refuse_unknown("fault or control", name, known);
    }
  }
  return roster;
}

// The rules that reject a kernel in at least so many types.
Names rules_in(const Rejections& rejections, size_t types) {
  Names rules;
  for (const auto& [rule, dtypes] : rejections) {
    if (dtypes.size() >= types) {
      rules.push_back(rule);
    }
  }
  return rules;
}

// A looser contract than the default only makes a fault harder to catch.
Names options_past_defaults(const Candidate& candidate) {
  Names options;
  if (candidate.contract.name().starts_with("strict")) {
    options.push_back("--precision " + candidate.contract.name());
  }
  for (const std::string& promise : candidate.required) {
    options.push_back("--require " + promise);
  }
  return options;
}

FaultResult fault_result(const FaultyKernel& fault, const Candidate& candidate,
                         const GateSummary& gate, const Rejections& rejections) {
  FaultResult result{fault.name, fault.kind, fault.variant, fault.description};
  result.contract = candidate.contract.name();
  Names caught;
  for (const Failure& failure : gate.failures) {
    if (failure.implementation == candidate.name() && failure.fails_gate) {
      caught.insert(caught.end(), failure.all_dtypes.begin(), failure.all_dtypes.end());
      if (result.caught_by.empty()) {
        result.caught_by = failure.property + " on " + failure.probe;
      }
    }
  }
  for (const DType dtype : candidate.dtypes) {
    result.dtypes.push_back(name_of(dtype));
    if (!contains(caught, name_of(dtype))) {
      result.missed_dtypes.push_back(name_of(dtype));
    }
  }
  result.rules = rules_in(rejections, candidate.dtypes.size());
  result.needs = options_past_defaults(candidate);
  return result;
}

ControlResult control_result(const Candidate& candidate, const GateSummary& gate,
                             const Rejections& rejections) {
  ControlResult result{candidate.name(), candidate.contract.name()};
  for (const Cell& cell : gate.cells) {
    if (cell.implementation != candidate.name()) {
      continue;
    }
    result.false_alarms += cell.count(Outcome::fail);
    if (is_agreement(cell.property)) {
      result.uninformative += cell.count(Outcome::uninformative);
      for (const auto& [outcome, count] : cell.counts) {
        result.cases += outcome == Outcome::skipped ? 0 : count;
      }
      result.worst_share = std::max(result.worst_share, cell.worst_share);
      result.worst_grade = std::max(result.worst_grade, cell.worst_grade);
    }
  }
  result.rules = rules_in(rejections, 1);
  return result;
}

}  // namespace

ImplementationPtr find_selftest_kernel(std::string_view name) {
  for (const FaultyKernel& fault : faulty_kernels()) {
    if (fault.implementation->name() == name) {
      return fault.implementation;
    }
  }
  const auto control = std::ranges::find(control_kernels(), name, &Implementation::name);
  return control == control_kernels().end() ? nullptr : *control;
}

void run_selftest(GateOptions options, const Names& only, Report& report) {
  const Roster roster = select_kernels(options, only);
  const auto is_control = [&](const Candidate& candidate) {
    return &candidate - roster.candidates.data() >= std::ssize(roster.faults);
  };
  // Each kernel meets the gate as a user's would, alone. They only share the oracle's work.
  options.cross_check = false;
  options.stop_at_first_failure = true;
  options.explains = is_control;
  const GateSummary gate = run_gate(roster.candidates, options);
  const std::vector<Rejections> rejections =
      try_usual_rules(roster.candidates, options, Inputs::gaussian);
  // That takes as long again, and compares nothing unless both faults and controls run.
  const std::vector<Rejections> on_own_cases =
      only.empty() ? try_usual_rules(roster.candidates, options, Inputs::own_cases)
                   : std::vector<Rejections>();
  const auto own_case_rules = [&](size_t i, size_t types) {
    return only.empty() ? std::optional(rules_in(on_own_cases[i], types)) : std::nullopt;
  };

  SelftestSummary& summary =
      report.selftest.emplace(SelftestSummary{options.seed, gate.cases, usual_rule_names()});
  summary.oracles = gate.oracles;
  bool sound = true;
  for (size_t i = 0; i < roster.candidates.size(); ++i) {
    const Candidate& candidate = roster.candidates[i];
    if (!is_control(candidate)) {
      summary.faults.push_back(fault_result(*roster.faults[i], candidate, gate, rejections[i]));
      FaultResult& fault = summary.faults.back();
      fault.own_case_rules = own_case_rules(i, candidate.dtypes.size());
      fault.hidden_by_advice = advice_that_hides(*roster.faults[i], candidate, gate, options);
      sound = sound && fault.missed_dtypes.empty() && !fault.hidden_by_advice;
      continue;
    }
    summary.controls.push_back(control_result(candidate, gate, rejections[i]));
    summary.controls.back().own_case_rules = own_case_rules(i, 1);
    std::ranges::copy_if(gate.failures, std::back_inserter(summary.false_alarms),
                         [&](const Failure& failure) {
                           return failure.implementation == candidate.name() && failure.fails_gate;
                         });
  }
  if (gate.interrupted || gate.cases == 0) {
    report.reason = gate.interrupted ? "interrupted" : "nothing was selected";
  } else {
    report.verdict = sound && summary.false_alarms.empty() ? Verdict::pass : Verdict::fail;
  }
}

}  // namespace attncheck
