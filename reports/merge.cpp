#include "reports/merge.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/variant.h"
#include "reports/coverage.h"
#include "reports/digest.h"
#include "reports/output_use.h"
#include "reports/text.h"

namespace attncheck {
namespace {

// In the order in which a run takes them.
const Names kTypes = {"f64", "f32", "f16", "bf16"};

int64_t place_in(const Names& names, const std::string& name) {
  return std::ranges::find(names, name) - names.begin();
}

Names judged_implementations(const Report& report) {
  Names names;
  for (const ImplementationInfo& info : report.implementations) {
    if (!info.unavailable) {
      names.push_back(info.name + " under " + info.contract);
    }
  }
  std::ranges::sort(names);
  return names;
}

void require_one_run(const SavedReport& first, const SavedReport& other) {
  const Report& report = other.report;
  if (report.command != "check" || !report.gate || report.gate->shard == 0 ||
      report.gate->shard > report.gate->shards) {
    refuse(
        "{} is not a shard of `check`, so it cannot be merged. To compare two runs, pass the "
        "earlier one as --baseline",
        other.file);
  }
  Names differing = differing_options(first.report, report);
  if (report.gate->shards != first.report.gate->shards) {
    differing.emplace_back("the number of shards");
  }
  if (differing.empty() && judged_implementations(report) != judged_implementations(first.report)) {
    differing.emplace_back("the implementations that were available");
  }
  if (!differing.empty()) {
    refuse(
        "{} and {} are not shards of one run: they differ in {}. To compare two runs, pass the "
        "earlier one as --baseline",
        first.file, other.file, join(differing));
  }
}

// Drops the repeats, which are sorted by shard.
Names find_flaws(std::vector<SavedReport>& saved) {
  constexpr size_t kMostNamed = 8;
  const int64_t shards = saved[0].report.gate->shards;
  Names flaws;
  std::map<int64_t, std::string> files;
  std::erase_if(saved, [&](const SavedReport& one) {
    const auto [first, is_new] = files.emplace(one.report.gate->shard, one.file);
    if (!is_new) {
      flaws.push_back(fmt::format("shard {}/{} is repeated, in {} and {}", first->first, shards,
                                  first->second, one.file));
    }
    return !is_new;
  });
  Names missing;
  for (int64_t shard = 1; shard <= shards && missing.size() < kMostNamed; ++shard) {
    if (!files.contains(shard)) {
      missing.push_back(fmt::format("{}/{}", shard, shards));
    }
  }
  const int64_t unnamed = shards - std::ssize(files) - std::ssize(missing);
  if (!missing.empty()) {
    flaws.push_back(fmt::format("missing shard{}: {}{}", missing.size() > 1 ? "s" : "",
                                join(missing),
                                unnamed > 0 ? fmt::format(" and {} more", unnamed) : ""));
  }
  return flaws;
}

// The earliest failure speaks for all that look alike, as in a whole run.
std::vector<Failure> join_alike(std::vector<Failure> failures, const Names& implementations) {
  std::ranges::stable_sort(failures, {}, [&](const Failure& f) {
    return std::pair(f.first_case, place_in(implementations, f.implementation));
  });
  const auto group = [](const Failure& f) {
    return std::tie(f.implementation, f.variant, f.property, f.symptom, f.fails_gate);
  };
  std::vector<Failure> joined;
  for (const Failure& failure : failures) {
    const auto same = std::ranges::find(joined, group(failure), group);
    if (same == joined.end()) {
      joined.push_back(failure);
      continue;
    }
    same->count += failure.count;
    Names dtypes;
    std::ranges::copy_if(kTypes, std::back_inserter(dtypes), [&](const std::string& dtype) {
      return contains(same->all_dtypes, dtype) || contains(failure.all_dtypes, dtype);
    });
    same->all_dtypes = dtypes;
  }
  return joined;
}

void add_counts(std::map<std::string, int64_t>& sums, const std::map<std::string, int64_t>& more) {
  for (const auto& [name, count] : more) {
    sums[name] += count;
  }
}

void merge_coverage(const GateSummary& part, GateSummary& whole) {
  if (!part.coverage || !part.skips) {
    return;
  }
  if (!whole.coverage) {
    whole.coverage.emplace();
    whole.skips.emplace();
    whole.limits = part.limits;
  }
  for (const Coverage& coverage : *part.coverage) {
    add_coverage(*whole.coverage, coverage);
  }
  for (const SkipReason& skip : *part.skips) {
    add_skip_reason(*whole.skips, skip);
  }
}

GateSummary merge_gates(const std::vector<SavedReport>& saved) {
  GateSummary whole{.seed = saved[0].report.gate->seed};
  for (const SavedReport& one : saved) {
    const GateSummary& gate = *one.report.gate;
    whole.planned_cases += gate.planned_cases;
    whole.cases += gate.cases;
    whole.interrupted = whole.interrupted || gate.interrupted;
    whole.cells.insert(whole.cells.end(), gate.cells.begin(), gate.cells.end());
    whole.failures.insert(whole.failures.end(), gate.failures.begin(), gate.failures.end());
    whole.budget_kinds.insert(gate.budget_kinds.begin(), gate.budget_kinds.end());
    add_counts(whole.oracles, gate.oracles);
    merge_coverage(gate, whole);
    for (const OutputUse& use : gate.outputs.value_or(std::vector<OutputUse>())) {
      add_output_use(whole, use);
    }
    for (const auto& [variant, features] : gate.exercised) {
      add_counts(whole.exercised[variant], features);
    }
  }
  const Names variants = variant_names();
  Names implementations;
  for (const ImplementationInfo& info : saved[0].report.implementations) {
    implementations.push_back(info.name);
  }
  whole.cells = totals_by(whole.cells,
                          {&Cell::variant, &Cell::implementation, &Cell::dtype, &Cell::property});
  std::ranges::stable_sort(whole.cells, {}, [&](const Cell& cell) {
    return std::tuple(place_in(variants, cell.variant),
                      place_in(implementations, cell.implementation), place_in(kTypes, cell.dtype),
                      cell.property);
  });
  whole.failures = distinct_faults(join_alike(whole.failures, implementations));
  return whole;
}

// The first report, with the time and the machines of all.
Report common_part(const std::vector<SavedReport>& saved) {
  Report whole = saved[0].report;
  whole.verdict = Verdict::inconclusive;
  whole.reason.clear();
  whole.baseline.reset();
  whole.seconds = 0;
  Names cpus;
  for (const SavedReport& one : saved) {
    whole.seconds += one.report.seconds;
    if (!contains(cpus, one.report.cpu)) {
      cpus.push_back(one.report.cpu);
    }
  }
  whole.cpu = join(cpus, "; ");
  return whole;
}

Report merge_comparisons(const std::vector<SavedReport>& saved) {
  Report whole = common_part(saved);
  whole.arguments = {"report", saved[0].file};
  whole.selection.clear();
  for (auto one = saved.begin() + 1; one != saved.end(); ++one) {
    const Report& report = one->report;
    whole.arguments.push_back(one->file);
    whole.comparisons.insert(whole.comparisons.end(), report.comparisons.begin(),
                             report.comparisons.end());
    for (const ImplementationInfo& info : report.implementations) {
      if (std::ranges::count(whole.implementations, info.name, &ImplementationInfo::name) == 0) {
        whole.implementations.push_back(info);
      }
    }
  }
  return whole;
}

}  // namespace

Names differing_options(const Report& a, const Report& b) {
  std::set<std::string> differing;
  for (const auto& [one, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    for (const auto& [option, values] : one->selection) {
      if (!other->selection.contains(option) || other->selection.at(option) != values) {
        differing.insert("--" + option);
      }
    }
  }
  if (a.seed != b.seed) {
    differing.insert("--seed");
  }
  if (a.version != b.version) {
    differing.insert("the version of attncheck");
  }
  return {differing.begin(), differing.end()};
}

Merged merge_reports(std::vector<SavedReport> saved) {
  const auto is_comparison = [](const SavedReport& one) {
    return one.report.command == "compare" && !one.report.comparisons.empty();
  };
  if (std::ranges::all_of(saved, is_comparison)) {
    return {merge_comparisons(saved)};
  }
  for (const SavedReport& one : saved) {
    require_one_run(saved[0], one);
  }
  // Of two reports of one shard, a failing one is kept.
  std::ranges::stable_sort(saved, {}, [](const SavedReport& one) {
    return std::pair(one.report.gate->shard, one.report.verdict != Verdict::fail);
  });
  const Names flaws = find_flaws(saved);
  Report whole = common_part(saved);
  whole.arguments = without_options(whole.arguments, {"--shard"});
  whole.gate = merge_gates(saved);
  if (!flaws.empty()) {
    whole.gate->shard = 0;
    whole.gate->shards = saved[0].report.gate->shards;
  }
  return {whole, flaws};
}

}  // namespace attncheck
