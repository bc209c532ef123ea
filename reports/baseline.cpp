#include "reports/baseline.h"

#include <algorithm>

#include "core/error.h"
#include "reports/digest.h"

namespace attncheck {
namespace {

// Reordering a sum moves a worst case by less than this factor.
constexpr double kNotableFactor = 1.5;
// Below these a change is too far from its limit to matter.
constexpr double kNotableShare = 0.1;
constexpr double kNotableGrade = 0.5;
// Timings also have to differ by more than their two spreads.
constexpr double kNotableTimeChange = 0.1;

using Changes = std::vector<Change>;

// From best to worst.
enum class Standing { passes, has_finding, not_judged, fails };

Standing standing(const Cell& cell) {
  switch (outcome_of(cell)) {
    case Outcome::pass:
      return Standing::passes;
    case Outcome::finding:
      return Standing::has_finding;
    case Outcome::fail:
      return Standing::fails;
    default:
      return Standing::not_judged;
  }
}

void compare_figures(const std::string& subject, double before, double now, double notable,
                     Changes& changes) {
  if (std::max(before, now) >= notable &&
      std::max(before, now) > kNotableFactor * std::min(before, now)) {
    changes.push_back({now > before, subject, figure(before), figure(now)});
  }
}

void compare_cells(const std::string& subject, const Cell& before, const Cell& now, bool same_cases,
                   Changes& changes) {
  const Standing was = standing(before);
  const Standing is = standing(now);
  const auto add_counts = [&](bool worse) {
    changes.push_back({worse, subject, describe_counts(before), describe_counts(now)});
  };
  if (was != is) {
    // A failure that is no longer judged has not been mended.
    add_counts(is > was || is == Standing::not_judged);
    return;
  }
  const Outcome outcome = outcome_of(now);
  if (same_cases && is != Standing::not_judged && before.count(outcome) != now.count(outcome)) {
    add_counts((now.count(outcome) > before.count(outcome)) != (outcome == Outcome::pass));
  }
  if (outcome == Outcome::fail) {
    return;
  }
  if (before.tightest_contract && now.tightest_contract &&
      before.tightest_contract != now.tightest_contract) {
    changes.push_back({looseness(*now.tightest_contract) > looseness(*before.tightest_contract),
                       subject + ": tightest contract met", *before.tightest_contract,
                       *now.tightest_contract});
  }
  if (before.scored_under != now.scored_under) {
    return;
  }
  compare_figures(subject + ": error/budget", before.worst_share, now.worst_share, kNotableShare,
                  changes);
  compare_figures(subject + ": grade", before.worst_grade, now.worst_grade, kNotableGrade, changes);
}

// With one implementation on each side, the two are compared whatever their names.
std::vector<Cell> renamed(std::vector<Cell> before, const std::vector<Cell>& now) {
  if (totals_by(before, {&Cell::implementation}).size() == 1 &&
      totals_by(now, {&Cell::implementation}).size() == 1) {
    for (Cell& cell : before) {
      cell.implementation = now[0].implementation;
    }
  }
  return before;
}

void compare_checks(const Report& before, const Report& now, bool same_cases, Changes& changes) {
  const auto subject_of = [](const Cell& cell) {
    return join({cell.variant, cell.property, cell.implementation, cell.dtype}, " · ");
  };
  const std::vector<Cell> cells = cells_of(now);
  std::map<std::string, Cell> earlier;
  for (const Cell& cell : renamed(cells_of(before), cells)) {
    earlier[subject_of(cell)] = cell;
  }
  for (const Cell& cell : cells) {
    const auto partner = earlier.extract(subject_of(cell));
    if (partner || outcome_of(cell) == Outcome::fail) {
      compare_cells(subject_of(cell), partner ? partner.mapped() : Cell(), cell, same_cases,
                    changes);
    }
  }
  for (const auto& [subject, cell] : earlier) {
    compare_cells(subject, cell, Cell(), same_cases, changes);
  }
}

void compare_timings(const BenchSummary& before, const BenchSummary& now, Changes& changes) {
  const auto subject_of = [](const BenchResult& result) {
    return join({result.workload, result.implementation, result.dtype}, " · ") + ": time";
  };
  for (const BenchResult& result : now.results) {
    const auto earlier = std::ranges::find(before.results, subject_of(result), subject_of);
    if (earlier == before.results.end() || !earlier->median_seconds || !result.median_seconds) {
      continue;
    }
    const double change = *result.median_seconds / *earlier->median_seconds - 1;
    const double noise = earlier->spread.value_or(0) + result.spread.value_or(0);
    if (std::abs(change) > std::max(kNotableTimeChange, noise)) {
      changes.push_back({change > 0, subject_of(result),
                         figure(*earlier->median_seconds * 1e3) + " ms",
                         figure(*result.median_seconds * 1e3) + " ms"});
    }
  }
}

}  // namespace

Baseline compare_runs(const SavedReport& before, const Report& now) {
  const Report& earlier = before.report;
  if (earlier.command != now.command) {
    refuse("--baseline: {} is a report of `{}`, which cannot be compared with one of `{}`",
           before.file, earlier.command, now.command);
  }
  Baseline baseline{before.file, differing_options(earlier, now)};
  Changes& changes = baseline.changes;
  if (earlier.verdict != now.verdict) {
    changes.push_back(
        {now.verdict != Verdict::pass, "verdict", name_of(earlier.verdict), name_of(now.verdict)});
  }
  const bool same_cases = baseline.differing_options.empty() &&
                          (!now.gate || (earlier.gate && earlier.gate->cases == now.gate->cases));
  compare_checks(earlier, now, same_cases, changes);
  if (earlier.bench && now.bench) {
    compare_timings(*earlier.bench, *now.bench, changes);
  }
  std::ranges::stable_sort(changes, {}, [](const Change& change) { return !change.worse; });
  return baseline;
}

}  // namespace attncheck
