#include "reports/digest.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "reports/text.h"
#include "reports/watch.h"

namespace attncheck {
namespace {

// The most telling first.
constexpr Outcome kPrecedence[] = {Outcome::fail,    Outcome::finding,       Outcome::pass,
                                   Outcome::suspect, Outcome::uninformative, Outcome::out_of_range,
                                   Outcome::skipped};

void add_once(Names& names, const std::string& name) {
  if (!contains(names, name)) {
    names.push_back(name);
  }
}

Cell cell_of(const Comparison& comparison, const ComparedResult& result) {
  const Judgement& judgement = result.judgement;
  Cell cell{
      comparison.variant, result.name, comparison.dtype, "agreement", {{judgement.outcome, 1}}};
  for (const OutputScore& score : judgement.scores) {
    cell.worst_share = std::max(cell.worst_share, score.worst_share);
    cell.worst_grade = std::max(cell.worst_grade, score.grade.value_or(0));
  }
  cell.tightest_contract = judgement.tightest_contract;
  cell.scored_under = judgement.scored_under;
  cell.skip_reason = judgement.outcome == Outcome::skipped ? judgement.reason : "";
  cell.shares = result.shares;
  return cell;
}

void add_selftest_cells(const SelftestSummary& selftest, std::vector<Cell>& cells) {
  for (const FaultResult& fault : selftest.faults) {
    for (const std::string& dtype : fault.dtypes) {
      const bool escapes = contains(fault.missed_dtypes, dtype) || fault.hidden_by_advice;
      const Outcome outcome = escapes ? Outcome::fail : Outcome::pass;
      cells.push_back({fault.variant, fault.name, dtype, "is caught", {{outcome, 1}}});
    }
  }
  for (const ControlResult& control : selftest.controls) {
    const int64_t passed = control.cases - control.uninformative - control.false_alarms;
    cells.push_back({"controls",
                     control.name,
                     control.contract,
                     "raises no false alarm",
                     {{Outcome::pass, std::max<int64_t>(passed, 0)},
                      {Outcome::fail, control.false_alarms},
                      {Outcome::uninformative, control.uninformative}},
                     control.worst_share,
                     control.worst_grade});
  }
}

}  // namespace

std::vector<Incident> incidents_of(const Report& report) {
  std::vector<Incident> incidents;
  for (const Section& section : sections_of(report)) {
    incidents.insert(incidents.end(), section.incidents.begin(), section.incidents.end());
  }
  std::ranges::stable_sort(incidents, {},
                           [](const Incident& one) { return one.outcome != Outcome::fail; });
  return incidents;
}

std::vector<Cell> cells_of(const Report& report) {
  std::vector<Cell> cells = report.gate ? report.gate->cells : std::vector<Cell>();
  for (const Comparison& comparison : report.comparisons) {
    for (const ComparedResult& result : comparison.results) {
      cells.push_back(cell_of(comparison, result));
    }
  }
  if (report.selftest) {
    add_selftest_cells(*report.selftest, cells);
  }
  if (report.watch) {
    std::ranges::transform(report.watch->layers, std::back_inserter(cells), cell_of_layer);
  }
  return totals_by(cells, {&Cell::variant, &Cell::implementation, &Cell::dtype, &Cell::property});
}

std::vector<Cell> totals_by(const std::vector<Cell>& cells,
                            const std::vector<std::string Cell::*>& fields) {
  std::vector<Cell> totals;
  std::map<Names, size_t> places;
  for (const Cell& cell : cells) {
    Names key;
    for (const auto field : fields) {
      key.push_back(cell.*field);
    }
    const auto [place, is_new] = places.emplace(key, totals.size());
    if (is_new) {
      totals.push_back(cell);
    } else {
      totals[place->second].add(cell);
    }
  }
  return totals;
}

Outcome outcome_of(const Cell& cell) {
  for (const Outcome outcome : kPrecedence) {
    if (cell.count(outcome) > 0) {
      return outcome;
    }
  }
  return Outcome::skipped;
}

std::string describe_counts(const Cell& cell) {
  Names parts;
  for (const Outcome outcome : kPrecedence) {
    if (cell.count(outcome) > 0) {
      parts.push_back(
          fmt::format("{} {}", cell.count(outcome), join(split(name_of(outcome), '_'), " ")));
    }
  }
  return parts.empty() ? "not judged" : join(parts);
}

Provenance provenance_of(const Report& report) {
  Provenance provenance;
  Names gpus;
  for (const ImplementationInfo& info : report.implementations) {
    if (!info.unavailable) {
      add_once(provenance.contracts, info.contract);
      if (info.device != "cpu" && !info.device.empty()) {
        add_once(gpus, info.device);
      }
    }
  }
  provenance.gpu = gpus.empty() ? std::nullopt : std::optional(join(gpus));
  for (const Comparison& comparison : report.comparisons) {
    add_once(provenance.oracles, comparison.oracle);
    for (const ComparedResult& result : comparison.results) {
      add_once(provenance.contracts, result.contract);
    }
  }
  const auto add_oracles = [&](const std::map<std::string, int64_t>& oracles) {
    for (const auto& [oracle, cases] : oracles) {
      add_once(provenance.oracles, oracle);
    }
  };
  if (report.gate) {
    add_oracles(report.gate->oracles);
  }
  if (report.selftest) {
    add_oracles(report.selftest->oracles);
    for (const FaultResult& fault : report.selftest->faults) {
      add_once(provenance.contracts, fault.contract);
    }
    for (const ControlResult& control : report.selftest->controls) {
      add_once(provenance.contracts, control.contract);
    }
  }
  if (report.watch) {
    provenance.oracles = report.watch->oracles;
    for (const WatchedLayer& layer : report.watch->layers) {
      if (!layer.contract.empty()) {
        add_once(provenance.contracts, layer.contract);
      }
    }
  }
  if (report.golden) {
    add_once(provenance.oracles, "50 digits");
    add_once(provenance.contracts, report.golden->contract);
  }
  return provenance;
}

std::vector<Names> circumstances_of(const Report& report) {
  const Provenance provenance = provenance_of(report);
  std::vector<Names> facts = {{"command", command_line(report.arguments)},
                              {"version", report.version},
                              {"seed", std::to_string(report.seed)},
                              {"CPU", report.cpu},
                              {"GPU", provenance.gpu.value_or("")},
                              {"oracle", join(provenance.oracles)},
                              {"contract", join(provenance.contracts, "; ")},
                              {"time", fmt::format("{:.1f} s", report.seconds)}};
  std::erase_if(facts, [](const Names& fact) { return fact[1].empty(); });
  return facts;
}

std::string label(std::string name) {
  for (char& letter : name) {
    letter = letter == '_' ? ' ' : static_cast<char>(std::toupper(letter));
  }
  return name;
}

std::string figure(double value) {
  return fmt::format("{:.3g}", value);
}

}  // namespace attncheck
