#include "reports/terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "core/params.h"
#include "reports/table.h"

namespace attncheck {
namespace {

std::string label(std::string name) {
  for (char& letter : name) {
    letter = letter == '_' ? ' ' : static_cast<char>(std::toupper(letter));
  }
  return name;
}

std::string figure(double value) {
  return fmt::format("{:.3g}", value);
}

std::string count(int64_t value) {
  return std::to_string(value);
}

void add_result_rows(const ComparedResult& result, std::vector<Names>& rows) {
  const Judgement& judgement = result.judgement;
  const size_t first = rows.size();
  for (const OutputScore& score : judgement.scores) {
    rows.push_back({"", score.output, figure(score.worst_share),
                    score.worst_index.empty() ? "-" : to_string(score.worst_index),
                    figure(score.max_error), figure(score.max_ulps),
                    score.grade ? fmt::format("{:.2f}", *score.grade) : "-"});
  }
  if (judgement.scores.empty()) {
    rows.emplace_back(7, "-");
  }
  Names& row = rows[first];
  row[0] = result.name;
  row.push_back(result.seconds ? figure(*result.seconds * 1e3) + " ms" : "-");
  row.push_back(result.contract);
  row.push_back(judgement.tightest_contract.value_or("none"));
  row.push_back(label(name_of(judgement.outcome)));
}

std::string result_notes(const ComparedResult& result) {
  const Judgement& judgement = result.judgement;
  std::string text;
  if (judgement.outcome != Outcome::pass) {
    text += fmt::format("{}  {}\n  {}\n", label(name_of(judgement.outcome)), result.name,
                        judgement.reason);
  }
  for (const std::string& line : result.diagnosis) {
    text += fmt::format("  {}\n", line);
  }
  for (const OutputScore& score : judgement.scores) {
    if (score.uninformative > 0 && judgement.outcome == Outcome::pass) {
      text += fmt::format("{}: the budget says little about {} of {} elements of {}\n", result.name,
                          score.uninformative, score.elements, score.output);
    }
  }
  if (!judgement.not_judged.empty()) {
    text += fmt::format("{}: not judged, because absent: {}\n", result.name,
                        join(judgement.not_judged));
  }
  return text;
}

std::string comparison_text(const Comparison& comparison) {
  std::string text =
      fmt::format("{} · {} · {}\n", comparison.variant, comparison.dtype, comparison.dims);
  text += fmt::format("parameters: {}\n", Params::parse(comparison.params).describe());
  text += fmt::format("oracle: {}; budget: {}{}\n\n", comparison.oracle, comparison.budget_kind,
                      comparison.part.empty() ? "" : "; judged only " + comparison.part);
  std::vector<Names> rows = {{"result", "output", "error/budget", "at", "max error", "ULPs",
                              "grade", "time", "contract", "tightest met", "outcome"}};
  std::string notes;
  for (const ComparedResult& result : comparison.results) {
    add_result_rows(result, rows);
    notes += result_notes(result);
  }
  for (const Distance& distance : comparison.distances) {
    rows.push_back({distance.first + " vs " + distance.second, distance.output,
                    figure(distance.share), "", figure(distance.max_difference)});
  }
  return text + format_table(rows) + "\n" + (notes.empty() ? "" : notes + "\n");
}

std::string failure_text(const Failure& failure) {
  const std::string what =
      failure.probe == "random" ? failure.property : failure.property + " on " + failure.probe;
  std::string text = fmt::format("{}  {} · {} · {} · {}\n", failure.fails_gate ? "FAIL" : "FINDING",
                                 failure.variant, what, failure.implementation, failure.dtype);
  for (const std::string& line : failure.diagnosis) {
    text += fmt::format("  {}\n", line);
  }
  text += fmt::format("  {}\n", failure.message);
  if (!failure.fails_gate) {
    text += fmt::format("  an optional promise: --require {} makes it fail the gate\n",
                        failure.property);
  }
  text += fmt::format("  smallest case: {}", failure.smallest);
  text += failure.original.empty() ? "\n" : fmt::format(" (from {})\n", failure.original);
  if (failure.count > 1) {
    text += fmt::format("  seen in {} cases, in {}\n", failure.count, join(failure.all_dtypes));
  }
  if (!failure.replay.empty()) {
    text += fmt::format("  replay: {}\n", failure.replay);
  }
  return text + "\n";
}

// The cells of one variant and implementation, together.
struct Line {
  Cell total;
  Names dtypes;
  Names contracts;
};

void add_once(Names& names, const std::string& name) {
  if (!contains(names, name)) {
    names.push_back(name);
  }
}

std::vector<Line> lines_of(const std::vector<Cell>& cells) {
  std::vector<Line> lines;
  for (const Cell& cell : cells) {
    auto line = std::find_if(lines.begin(), lines.end(), [&](const Line& other) {
      return other.total.variant == cell.variant &&
             other.total.implementation == cell.implementation;
    });
    if (line == lines.end()) {
      line = lines.insert(line, {{cell.variant, cell.implementation}});
    }
    Cell& total = line->total;
    for (const auto& [outcome, number] : cell.counts) {
      total.counts[outcome] += number;
      if (outcome != Outcome::skipped) {
        add_once(line->dtypes, cell.dtype);
      }
    }
    total.worst_share = std::max(total.worst_share, cell.worst_share);
    total.worst_grade = std::max(total.worst_grade, cell.worst_grade);
    total.skip_reason = total.skip_reason.empty() ? cell.skip_reason : total.skip_reason;
    if (cell.tightest_contract) {
      add_once(line->contracts, *cell.tightest_contract);
    }
  }
  return lines;
}

std::string gate_text(const GateSummary& gate) {
  std::vector<Names> rows = {{"variant", "implementation", "dtypes", "passed", "failed", "findings",
                              "skipped", "uninformative", "out of range", "error/budget", "grade",
                              "tightest met"}};
  std::map<std::string, std::string> skips;
  for (const Line& line : lines_of(gate.cells)) {
    const Cell& total = line.total;
    rows.push_back({total.variant, total.implementation, join(line.dtypes, ","),
                    count(total.count(Outcome::pass)), count(total.count(Outcome::fail)),
                    count(total.count(Outcome::finding)), count(total.count(Outcome::skipped)),
                    count(total.count(Outcome::uninformative) + total.count(Outcome::suspect)),
                    count(total.count(Outcome::out_of_range)), figure(total.worst_share),
                    figure(total.worst_grade), join(line.contracts, ",")});
    if (!total.skip_reason.empty()) {
      skips.emplace(total.implementation, total.skip_reason);
    }
  }
  std::string text = format_table(rows) + "\n";
  for (const auto& [implementation, reason] : skips) {
    text += fmt::format("{} skipped checks, the first because: {}\n", implementation, reason);
  }
  Names oracles;
  for (const auto& [oracle, cases] : gate.oracles) {
    oracles.push_back(fmt::format("{} by {}", cases, oracle));
  }
  text += fmt::format("{} of {} cases, seed {}, shard {}/{}; judged {}\n\n", gate.cases,
                      gate.planned_cases, gate.seed, gate.shard, gate.shards, join(oracles));
  for (const Failure& failure : gate.failures) {
    text += failure_text(failure);
  }
  return text;
}

std::string selftest_text(const SelftestSummary& selftest) {
  std::vector<Names> faults = {{"fault", "variant", "caught by", "usual rules that catch it"}};
  int64_t caught = 0;
  for (const FaultResult& fault : selftest.faults) {
    const bool missed = !fault.missed_dtypes.empty();
    caught += missed ? 0 : 1;
    faults.push_back({fault.name, fault.variant,
                      missed ? "MISSED in " + join(fault.missed_dtypes) : fault.caught_by,
                      fmt::format("{} of {}", fault.rules.size(), selftest.rules.size())});
  }
  std::vector<Names> controls = {
      {"control", "contract", "cases", "false alarms", "uninformative", "error/budget", "grade"}};
  int64_t rejected = 0;
  for (const ControlResult& control : selftest.controls) {
    rejected += control.false_alarms > 0 ? 1 : 0;
    controls.push_back({control.name, control.contract, count(control.cases),
                        count(control.false_alarms), count(control.uninformative),
                        figure(control.worst_share), figure(control.worst_grade)});
  }
  std::vector<Names> rules = {{"rule", "faults caught", "controls rejected"}};
  const auto add_rule = [&](const std::string& rule, int64_t found, int64_t alarms) {
    rules.push_back({rule, fmt::format("{} of {}", found, selftest.faults.size()),
                     fmt::format("{} of {}", alarms, selftest.controls.size())});
  };
  for (const std::string& rule : selftest.rules) {
    const auto flagged = [&](const auto& kernel) { return contains(kernel.rules, rule); };
    add_rule(rule + ", Gaussian inputs", std::ranges::count_if(selftest.faults, flagged),
             std::ranges::count_if(selftest.controls, flagged));
  }
  add_rule("attncheck", caught, rejected);
  std::string text = format_table(faults) + "\n" + format_table(controls) + "\n";
  for (const Failure& failure : selftest.false_alarms) {
    text += failure_text(failure);
  }
  return text + format_table(rules) + "\n";
}

}  // namespace

std::string to_terminal_text(const Report& report) {
  std::string text;
  for (const ImplementationInfo& info : report.implementations) {
    if (info.unavailable) {
      text += fmt::format("{} is unavailable: {}\n\n", info.name, *info.unavailable);
    }
  }
  for (const Comparison& comparison : report.comparisons) {
    text += comparison_text(comparison);
  }
  text += report.gate ? gate_text(*report.gate) : "";
  text += report.selftest ? selftest_text(*report.selftest) : "";
  return text + fmt::format("{}{} ({:.1f} s)\n", label(name_of(report.verdict)),
                            report.reason.empty() ? "" : ": " + report.reason, report.seconds);
}

}  // namespace attncheck
