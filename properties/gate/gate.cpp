#include "properties/gate/gate.h"

#include <algorithm>
#include <mutex>

#include "core/error.h"
#include "core/parallel.h"
#include "properties/gate/explain.h"
#include "properties/gate/optional_outputs.h"

namespace attncheck {
namespace {

// Sums and maxima only, so the order in which threads deliver cases does not matter.
class Tally {
 public:
  explicit Tally(GateSummary& summary) : summary_(summary) {}

  void add_case(Subject& subject, const Recipe& recipe) {
    ++summary_.oracles[subject.expectation.oracle()];
    summary_.budget_kinds[recipe.variant] = subject.expectation.budget_kind();
    auto& exercised = summary_.exercised[recipe.variant];
    ++exercised["probe: " + recipe.probe];
    for (const std::string& feature : features_of(subject.problem())) {
      ++exercised[feature.substr(0, feature.find('='))];
    }
    for (const std::string& dim : subject.problem().variant->dims) {
      const auto size = subject.problem().dims.find(dim);
      if (size != subject.problem().dims.end() && (size->second == 0 || size->second > 4096)) {
        ++exercised[dim + (size->second == 0 ? "=0" : ">4096")];
      }
    }
  }

  void add(int64_t number, const Batch& batch, size_t index, const Candidate& candidate,
           const Examination& exam, bool empty_case) {
    for (const CheckResult& check : exam.checks) {
      const auto key = std::tuple(batch.variant, index, batch.dtype, check.property);
      Cell& cell = cells_
                       .try_emplace(key, Cell{batch.variant->name, candidate.name(),
                                              name_of(batch.dtype), check.property})
                       .first->second;
      // An empty output can fail, by a crash or a stray write, but passing it proves nothing.
      if (!empty_case || check.outcome != Outcome::pass) {
        ++cell.counts[check.outcome];
      }
      if (check.outcome == Outcome::skipped && number < cell.first_skip.value_or(INT64_MAX)) {
        cell.first_skip = number;
        cell.skip_reason = check.message;
      }
      if (is_agreement(check.property)) {
        add_scores(exam.judgement, cell);
      }
    }
    if (const CheckResult* violation = exam.violation()) {
      const Group group{index, batch.variant->name, violation->property, violation->symptom,
                        violation->outcome == Outcome::fail};
      sightings[group].insert({number, violation->message});
    }
  }

  void finish() {
    for (const auto& [key, cell] : cells_) {
      summary_.cells.push_back(cell);
    }
  }

  Sightings sightings;

 private:
  using Key = std::tuple<const Variant*, size_t, DType, std::string>;

  static void add_scores(const Judgement& judgement, Cell& cell) {
    if (judgement.outcome != Outcome::pass && judgement.outcome != Outcome::fail) {
      return;
    }
    double worst_share = 0;
    for (const OutputScore& score : judgement.scores) {
      worst_share = std::max(worst_share, score.worst_share);
      if (judgement.graded && score.grade && score.grade_limit <= kGradeLimit) {
        cell.worst_grade = std::max(cell.worst_grade, *score.grade);
      }
    }
    cell.worst_share = std::max(cell.worst_share, worst_share);
    if (!judgement.scores.empty() && judgement.scores.front().elements > 0) {
      add_share(cell.shares, worst_share);
    }
    const std::string met = judgement.tightest_contract.value_or("none");
    if (!cell.tightest_contract || looseness(met) > looseness(*cell.tightest_contract)) {
      cell.tightest_contract = met;
    }
  }

  GateSummary& summary_;
  std::map<Key, Cell> cells_;
};

class Gate {
 public:
  Gate(const std::vector<Candidate>& candidates, const GateOptions& options)
      : candidates_(candidates), options_(options), plan_(candidates, options) {}

  GateSummary run() {
    summary_ = {.seed = options_.seed, .shard = options_.shard, .shards = options_.shards};
    summary_.planned_cases = (plan_.size() - options_.shard + options_.shards) / options_.shards;
    parallel_for(summary_.planned_cases, [&](int64_t i) {
      if (!interrupted()) {
        const int64_t number = i * options_.shards + options_.shard - 1;
        unless_cancelled(options_.interrupted, [&] { run_case(number); });
      }
    });
    tally_.finish();
    summary_.failures = explain(tally_.sightings, plan_, candidates_, options_);
    if (options_.untrusted) {
      fail_erratic_outputs(plan_, summary_);
    }
    summary_.interrupted = interrupted();
    return summary_;
  }

 private:
  bool interrupted() const { return options_.interrupted != nullptr && *options_.interrupted; }

  std::vector<const Candidate*> candidates_for(const Batch& batch) {
    const std::lock_guard lock(mutex_);
    std::vector<const Candidate*> active;
    for (const Candidate& candidate : candidates_) {
      if (takes(candidate, batch) && !retired_.contains({&candidate, &batch})) {
        active.push_back(&candidate);
      }
    }
    return active;
  }

  std::optional<Generated> try_generate(int64_t number) const {
    try {
      return plan_.generate(number);
    } catch (const InputError&) {
      return std::nullopt;
    }
  }

  void run_case(int64_t number) {
    const Batch& batch = plan_.batch_of(number);
    const std::vector<const Candidate*> active = candidates_for(batch);
    const auto generated = active.empty() ? std::nullopt : try_generate(number);
    if (!generated) {
      const std::lock_guard lock(mutex_);
      advance();
      return;
    }
    const Recipe& recipe = generated->recipe;
    Subject subject(generated->problem, batch.limits, recipe.seed);
    const Agenda agenda{recipe.property, recipe.graded, options_.properties,
                        /*find_tightest=*/!options_.stop_at_first_failure, options_.cross_check};
    const std::vector<Examination> exams = examine(subject, active, agenda);
    const bool judged =
        std::ranges::any_of(exams, [](const Examination& exam) { return !exam.outputs.empty(); });
    const bool empty_case = element_count(subject.problem().output_specs[0].shape) == 0;

    const std::lock_guard lock(mutex_);
    ++summary_.cases;
    if (judged) {
      tally_.add_case(subject, recipe);
    }
    for (size_t i = 0; i < active.size(); ++i) {
      tally_.add(number, batch, active[i] - candidates_.data(), *active[i], exams[i], empty_case);
      count_optional_outputs(number, subject.problem(), *active[i], exams[i], summary_);
      const CheckResult* violation = exams[i].violation();
      if (options_.stop_at_first_failure && violation != nullptr &&
          violation->outcome == Outcome::fail) {
        retired_.insert({active[i], &batch});
      }
    }
    advance();
  }

  void advance() {
    ++done_;
    if (options_.progress) {
      options_.progress(done_, summary_.planned_cases);
    }
  }

  const std::vector<Candidate>& candidates_;
  const GateOptions& options_;
  Plan plan_;
  std::mutex mutex_;
  GateSummary summary_;
  Tally tally_{summary_};
  std::set<std::pair<const Candidate*, const Batch*>> retired_;
  int64_t done_ = 0;
};

// The first of `names` for which no cell has judged anything.
std::optional<std::string> unjudged(const std::vector<Cell>& cells, const Names& names,
                                    std::string Cell::*field, const Names& properties) {
  for (const std::string& name : names) {
    const auto judged = [&](const Cell& cell) {
      // Watching memory says nothing about the answers, unless that was the question.
      const bool about_memory =
          cell.property == kInputsUnchanged || cell.property == kOutputsWritten;
      return cell.*field == name && (!about_memory || !properties.empty()) &&
             cell.count(Outcome::pass) + cell.count(Outcome::finding) > 0;
    };
    if (std::ranges::none_of(cells, judged)) {
      return name;
    }
  }
  return std::nullopt;
}

}  // namespace

GateSummary run_gate(const std::vector<Candidate>& candidates, const GateOptions& options) {
  return Gate(candidates, options).run();
}

void decide(Report& report, const GateOptions& options, const Names& named_implementations) {
  const GateSummary& gate = report.gate.value();
  if (std::ranges::any_of(gate.failures, &Failure::fails_gate)) {
    report.verdict = Verdict::fail;
    return;
  }
  report.verdict = Verdict::inconclusive;
  if (gate.interrupted) {
    report.reason = "interrupted";
    return;
  }
  const std::pair<const Names&, std::string Cell::*> asked[] = {
      {named_implementations, &Cell::implementation},
      {options.variants, &Cell::variant},
      {options.properties, &Cell::property}};
  for (const auto& [names, field] : asked) {
    if (const auto name = unjudged(gate.cells, names, field, options.properties)) {
      report.reason = fmt::format("nothing could be judged of '{}'", *name);
      if (std::ranges::count(gate.cells, *name, field) == 0) {
        report.reason +=
            ", because no case applied. A kernel gets none for a variant, a backward pass or an "
            "argument such as cu_seqlens that it does not declare";
      }
      return;
    }
  }
  const auto is_judged = [&](const Cell& cell) {
    return !unjudged({cell}, {cell.variant}, &Cell::variant, options.properties);
  };
  if (std::ranges::none_of(gate.cells, is_judged)) {
    report.reason = "nothing could be judged";
    return;
  }
  report.verdict = Verdict::pass;
}

}  // namespace attncheck
