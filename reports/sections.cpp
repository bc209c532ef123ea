// Each command's findings as tables and notes.
#include <fmt/core.h>

#include <algorithm>

#include "core/params.h"
#include "reports/coverage.h"
#include "reports/digest.h"
#include "reports/output_use.h"
#include "reports/text.h"
#include "reports/watch.h"

namespace attncheck {
namespace {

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

void add_result_notes(const ComparedResult& result, Names& notes) {
  const Judgement& judgement = result.judgement;
  for (const OutputScore& score : judgement.scores) {
    if (score.uninformative > 0 && judgement.outcome == Outcome::pass) {
      notes.push_back(fmt::format("{}: the budget says little about {} of {} elements of {}",
                                  result.name, score.uninformative, score.elements, score.output));
    }
  }
  if (judgement.scored_under) {
    notes.push_back(fmt::format("{}: it passes {} too, and the figures are against that",
                                result.name, *judgement.scored_under));
  }
  if (!judgement.not_judged.empty()) {
    notes.push_back(
        fmt::format("{}: not judged, because absent: {}", result.name, join(judgement.not_judged)));
  }
}

Section comparison_section(const Report& report, const Comparison& comparison) {
  Section section{"Comparison"};
  section.intro = {
      fmt::format("{} · {} · {}", comparison.variant, comparison.dtype, comparison.dims),
      "parameters: " + Params::parse(comparison.params).describe(),
      fmt::format("oracle: {}; budget: {}{}", comparison.oracle, comparison.budget_kind,
                  comparison.part.empty() ? "" : "; judged only " + comparison.part)};
  section.table = {{"result", "output", "error/budget", "at", "max error", "ULPs", "grade", "time",
                    "contract", "tightest met", "outcome"}};
  for (const ComparedResult& result : comparison.results) {
    add_result_rows(result, section.table);
    add_result_notes(result, section.notes);
    if (result.judgement.outcome != Outcome::pass) {
      Names lines = result.diagnosis;
      lines.push_back(result.judgement.reason);
      section.incidents.push_back(
          {result.judgement.outcome, comparison.variant, result.name, "agreement",
           fmt::format("{} · {} · {}", result.name, comparison.variant, comparison.dtype), lines,
           replay_line(report.arguments), result.pictures});
    }
  }
  if (const auto& cost = comparison.quantizing) {
    section.notes.push_back(fmt::format(
        "quantizing the inputs itself moves out by {}% (RMS) and by {} at most. No result is "
        "charged for that",
        figure(100 * cost->relative_rms), figure(cost->max_error)));
  }
  for (const Distance& distance : comparison.distances) {
    section.table.push_back({distance.first + " vs " + distance.second, distance.output,
                             figure(distance.share), "", figure(distance.max_difference)});
  }
  return section;
}

Incident incident_of(const Failure& failure) {
  const std::string what =
      failure.probe == "random" ? failure.property : failure.property + " on " + failure.probe;
  Names lines = failure.diagnosis;
  lines.push_back(failure.message);
  if (!failure.fails_gate) {
    lines.push_back(
        fmt::format("an optional promise: --require {} makes it fail the gate", failure.property));
  }
  lines.push_back("smallest case: " + failure.smallest +
                  (failure.original.empty() ? "" : " (from " + failure.original + ")"));
  if (failure.warning) {
    lines.push_back("warning: " + *failure.warning);
  }
  if (failure.count > 1) {
    lines.push_back(
        fmt::format("seen in {} cases, in {}", failure.count, join(failure.all_dtypes)));
  }
  return {failure.fails_gate ? Outcome::fail : Outcome::finding,
          failure.variant,
          failure.implementation,
          failure.property,
          join({failure.variant, what, failure.implementation, failure.dtype}, " · "),
          lines,
          failure.replay,
          failure.pictures};
}

Names gate_row(const GateSummary& gate, const Cell& total) {
  Names dtypes;
  for (const Cell& cell : gate.cells) {
    if (cell.variant != total.variant || cell.implementation != total.implementation) {
      continue;
    }
    if (outcome_of(cell) != Outcome::skipped && !contains(dtypes, cell.dtype)) {
      dtypes.push_back(cell.dtype);
    }
  }
  return {total.variant,
          total.implementation,
          join(dtypes, ","),
          count(total.count(Outcome::pass)),
          count(total.count(Outcome::fail)),
          count(total.count(Outcome::finding)),
          count(total.count(Outcome::skipped)),
          count(total.count(Outcome::uninformative) + total.count(Outcome::suspect)),
          count(total.count(Outcome::out_of_range)),
          figure(total.worst_share),
          total.worst_grade > 0 ? figure(total.worst_grade) : "-",
          total.tightest_contract.value_or("-")};
}

std::string run_note(const GateSummary& gate) {
  Names oracles;
  for (const auto& [oracle, cases] : gate.oracles) {
    oracles.push_back(fmt::format("{} by {}", cases, oracle));
  }
  const char* cases = gate.cases == 1 ? "case" : "cases with several checks each";
  std::string note = fmt::format("{} {}, seed {}", gate.cases, cases, gate.seed);
  if (gate.shards > 1) {
    note += fmt::format(", {}/{}", gate.shard == 0 ? "some shards I" : "shard " + count(gate.shard),
                        gate.shards);
  }
  if (gate.planned_cases > gate.cases) {
    note += fmt::format("; {} more were planned, but {}", gate.planned_cases - gate.cases,
                        gate.interrupted ? "the run was interrupted" : "did not fit the limits");
  }
  return note + (oracles.empty() ? "" : "; answers: " + join(oracles));
}

Section gate_section(const GateSummary& gate) {
  Section section{"Checks"};
  section.table = {{"variant", "implementation", "dtypes", "checks passed", "failed", "findings",
                    "skipped", "uninformative", "out of range", "error/budget", "grade",
                    "tightest met"}};
  for (const Cell& total : totals_by(gate.cells, {&Cell::variant, &Cell::implementation})) {
    section.table.push_back(gate_row(gate, total));
  }
  for (const Cell& total : totals_by(gate.cells, {&Cell::implementation})) {
    // A report of format 1 may hold no more than that.
    if (!total.skip_reason.empty() && !gate.skips) {
      section.notes.push_back(fmt::format("{} skipped checks, the first because: {}",
                                          total.implementation, total.skip_reason));
    }
  }
  std::ranges::copy(coverage_notes(gate), std::back_inserter(section.notes));
  std::ranges::copy(output_use_notes(gate), std::back_inserter(section.notes));
  std::ranges::copy(gate.notes.value_or(Names()), std::back_inserter(section.notes));
  section.notes.push_back(run_note(gate));
  for (const Failure& failure : gate.failures) {
    section.incidents.push_back(incident_of(failure));
  }
  return section;
}

Section rules_section(const SelftestSummary& selftest) {
  Section section{"Against the usual rules", {}, {{"rule", "faults caught", "controls rejected"}}};
  const auto add_row = [&](const std::string& rule, const auto& catches, const auto& rejects) {
    const int64_t found = std::ranges::count_if(selftest.faults, catches);
    const int64_t alarms = std::ranges::count_if(selftest.controls, rejects);
    section.table.push_back({rule, fmt::format("{} of {}", found, selftest.faults.size()),
                             fmt::format("{} of {}", alarms, selftest.controls.size())});
  };
  for (const std::string& rule : selftest.rules) {
    const auto flagged = [&](const auto& kernel) { return contains(kernel.rules, rule); };
    add_row(rule + ", Gaussian inputs", flagged, flagged);
  }
  const auto has_own_cases = [](const auto& kernel) { return kernel.own_case_rules.has_value(); };
  if (std::ranges::any_of(selftest.faults, has_own_cases) ||
      std::ranges::any_of(selftest.controls, has_own_cases)) {
    for (const std::string& rule : selftest.rules) {
      const auto flagged = [&](const auto& kernel) {
        return contains(kernel.own_case_rules.value_or(Names()), rule);
      };
      add_row(rule + ", the gate's cases", flagged, flagged);
    }
  }
  const auto is_caught = [](const FaultResult& fault) { return fault.missed_dtypes.empty(); };
  const auto is_caught_plainly = [&](const FaultResult& fault) {
    return is_caught(fault) && fault.needs && fault.needs->empty();
  };
  const auto is_rejected = [](const ControlResult& control) { return control.false_alarms > 0; };
  if (std::ranges::all_of(selftest.faults,
                          [](const auto& fault) { return fault.needs.has_value(); })) {
    add_row("attncheck, default settings", is_caught_plainly, is_rejected);
  }
  add_row("attncheck, with strict or --require where needed", is_caught, is_rejected);
  return section;
}

void add_selftest_sections(const SelftestSummary& selftest, std::vector<Section>& sections) {
  Section faults{"Faults", {}, {{"fault", "variant", "caught by", "usual rules that catch it"}}};
  for (const FaultResult& fault : selftest.faults) {
    const bool missed = !fault.missed_dtypes.empty();
    const Names needs = fault.needs.value_or(Names());
    const std::string how = fault.caught_by + (needs.empty() ? "" : ", under " + join(needs, " "));
    faults.table.push_back({fault.name, fault.variant,
                            missed ? "MISSED in " + join(fault.missed_dtypes) : how,
                            fmt::format("{} of {}", fault.rules.size(), selftest.rules.size())});
    if (missed) {
      faults.incidents.push_back({Outcome::fail,
                                  fault.variant,
                                  fault.name,
                                  "is caught",
                                  fault.name + " was not caught in " + join(fault.missed_dtypes),
                                  {fault.description}});
    } else if (fault.hidden_by_advice) {
      faults.incidents.push_back({Outcome::fail,
                                  fault.variant,
                                  fault.name,
                                  "is caught",
                                  fmt::format("{} is advised --precision {}, under which it passes",
                                              fault.name, *fault.hidden_by_advice),
                                  {fault.description}});
    }
  }
  Section controls{"Controls"};
  controls.table = {
      {"control", "contract", "cases", "false alarms", "uninformative", "error/budget", "grade"}};
  for (const ControlResult& control : selftest.controls) {
    controls.table.push_back({control.name, control.contract, count(control.cases),
                              count(control.false_alarms), count(control.uninformative),
                              figure(control.worst_share), figure(control.worst_grade)});
  }
  for (const Failure& failure : selftest.false_alarms) {
    controls.incidents.push_back(incident_of(failure));
  }
  sections.insert(sections.end(), {faults, controls, rules_section(selftest)});
}

Section golden_section(const GoldenSummary& golden) {
  // A kernel that fails hundreds has one fault. The JSON report lists them all.
  constexpr size_t kMostVectorRows = 30;
  Section section{"Golden vectors"};
  section.intro = {fmt::format("{}: {} of {} vectors are intact; contract {}", golden.folder,
                               golden.vectors - std::ssize(golden.damaged), golden.vectors,
                               golden.contract)};
  section.notes = golden.damaged;
  for (const auto& [name, outputs] : golden.not_judged.value_or(std::map<std::string, Names>())) {
    section.notes.push_back(fmt::format("{}: not judged where absent: {}", name, join(outputs)));
  }
  std::vector<Names> failed;
  for (const VectorResult& result : golden.not_passed) {
    if (result.outcome == Outcome::fail) {
      failed.push_back({result.id, result.implementation, result.exposes});
    }
  }
  if (failed.size() > kMostVectorRows) {
    section.notes.push_back(fmt::format("{} more vectors failed", failed.size() - kMostVectorRows));
    failed.resize(kMostVectorRows);
  }
  if (!failed.empty()) {
    section.table = failed;
    section.table.insert(section.table.begin(), {"failed vector", "implementation", "exposes"});
  }
  return section;
}

Section bench_section(const BenchSummary& bench) {
  Section section{"Timings"};
  section.intro = {fmt::format("threads: {}; instruction set: {}; peak in f32: {:.0f} GFLOP/s",
                               bench.threads, bench.instruction_set, bench.peak_gflops)};
  section.table = {
      {"workload", "dtype", "implementation", "outcome", "median", "spread", "GFLOP/s", "of peak"}};
  for (const BenchResult& result : bench.results) {
    const bool timed = result.median_seconds.has_value();
    section.table.push_back(
        {result.workload, result.dtype, result.implementation, result.outcome,
         timed ? fmt::format("{:.4g} ms", *result.median_seconds * 1e3) : "-",
         result.spread ? fmt::format("{:.0f}%", *result.spread * 100) : "-",
         result.gflops > 0 ? fmt::format("{:.1f}", *result.gflops) : "-",
         result.share_of_peak > 0 ? fmt::format("{:.0f}%", *result.share_of_peak * 100) : "-"});
  }
  return section;
}

Section baseline_section(const Baseline& baseline) {
  const int64_t worse = std::ranges::count(baseline.changes, true, &Change::worse);
  Section section{"Against the baseline"};
  section.intro = {fmt::format("against {}: {} worse, {} better", baseline.file,
                               worse == 0 ? "nothing" : count(worse),
                               std::ssize(baseline.changes) - worse)};
  if (!baseline.differing_options.empty()) {
    section.intro.push_back("the two runs differ in " + join(baseline.differing_options));
  }
  if (!baseline.changes.empty()) {
    section.table = {{"change", "what", "before", "now"}};
  }
  for (const Change& change : baseline.changes) {
    section.table.push_back(
        {change.worse ? "WORSE" : "better", change.subject, change.before, change.after});
  }
  return section;
}

}  // namespace

std::vector<Section> sections_of(const Report& report) {
  std::vector<Section> sections;
  Section unavailable{"Unavailable"};
  for (const ImplementationInfo& info : report.implementations) {
    if (info.unavailable) {
      unavailable.notes.push_back(info.name + " is unavailable: " + *info.unavailable);
    }
  }
  if (!unavailable.notes.empty()) {
    sections.push_back(unavailable);
  }
  if (report.bench) {
    sections.push_back(bench_section(*report.bench));
  }
  for (const Comparison& comparison : report.comparisons) {
    const Section section = comparison_section(report, comparison);
    if (!report.bench || !section.incidents.empty()) {
      sections.push_back(section);
    }
  }
  if (report.golden) {
    sections.push_back(golden_section(*report.golden));
  }
  if (report.gate) {
    sections.push_back(gate_section(*report.gate));
  }
  if (report.selftest) {
    add_selftest_sections(*report.selftest, sections);
  }
  if (report.watch) {
    sections.push_back(watch_section(*report.watch));
  }
  if (report.baseline) {
    sections.push_back(baseline_section(*report.baseline));
  }
  return sections;
}

}  // namespace attncheck
