#include "properties/gate/gate.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <semaphore>

#include "core/error.h"
#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "core/stored/requests.h"
#include "properties/gate/coverage.h"
#include "properties/gate/explain.h"
#include "properties/gate/optional_outputs.h"
#include "reports/coverage.h"
#include "reports/text.h"

namespace attncheck {
namespace {

// Sums and maxima only, so the order in which threads deliver cases does not matter.
class Tally {
 public:
  explicit Tally(GateSummary& summary) : summary_(summary) {}

  void add_case(Subject& subject, const Examination& exam, const Recipe& recipe) {
    ++summary_.oracles[exam.own_pattern ? exam.own_pattern->oracle : subject.expectation.oracle()];
    summary_.budget_kinds[recipe.variant] = subject.expectation.budget_kind();
    auto& exercised = summary_.exercised[recipe.variant];
    ++exercised["probe: " + recipe.probe.name];
    for (const std::string& feature : features_of(as_read(subject.problem()))) {
      ++exercised[feature.substr(0, feature.find('='))];
    }
    for (const std::string& dim : subject.problem().variant->dim_names()) {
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
      failed_cases[group].insert({number, violation->message});
    }
  }

  void finish() {
    for (const auto& [key, cell] : cells_) {
      summary_.cells.push_back(cell);
    }
  }

  FailedCases failed_cases;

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
    if (!judgement.tightest_contract && judgement.outcome == Outcome::pass) {
      return;  // It was not looked for.
    }
    const std::string met = judgement.tightest_contract.value_or("none");
    if (!cell.tightest_contract || looseness(met) > looseness(*cell.tightest_contract)) {
      cell.tightest_contract = met;
    }
  }

  GateSummary& summary_;
  std::map<Key, Cell> cells_;
};

// For each candidate. They differ only in whether it gets the case in its presented form.
std::vector<CaseTopics> topics_for(const std::vector<const Candidate*>& candidates, int64_t number,
                                   const Problem& problem, const Recipe& recipe) {
  const Names edges = edges_of(recipe);
  std::map<bool, CaseTopics> by_form;
  std::vector<CaseTopics> topics;
  topics.reserve(candidates.size());
  for (const Candidate* candidate : candidates) {
    const Problem known = as_known_to(candidate->implementation->traits(), problem);
    const bool form = known.example != nullptr;
    by_form.try_emplace(form, number, known, recipe.probe.name, edges);
    topics.push_back(by_form.at(form));
  }
  return topics;
}

// So that memory does not grow with the number of threads: each may hold half a GiB.
constexpr int kBigCasesAtOnce = 2;
using BigCasePlaces = std::counting_semaphore<kBigCasesAtOnce>;

struct Release {
  void operator()(BigCasePlaces* places) const { places->release(); }
};

class Gate {
 public:
  Gate(const std::vector<Candidate>& candidates, const GateOptions& options)
      : candidates_(candidates), options_(options), plan_(candidates, options) {}

  GateSummary run() {
    summary_ = {.seed = options_.seed, .shard = options_.shard, .shards = options_.shards};
    summary_.limits = limits_in(options_);
    const int64_t whole_deals = plan_.size() / options_.shards;
    summary_.planned_cases = whole_deals + (dealt(whole_deals) < plan_.size() ? 1 : 0);
    expect_topics();
    parallel_for(summary_.planned_cases, [&](int64_t i) {
      if (!interrupted()) {
        unless_cancelled(options_.interrupted, [&] { run_case(in_order(dealt(i))); });
      }
    });
    tally_.finish();
    coverage_.finish(summary_);
    summary_.failures = explain(tally_.failed_cases, plan_, candidates_, options_);
    if (options_.untrusted) {
      fail_erratic_outputs(plan_, summary_);
    }
    summary_.interrupted = interrupted();
    return summary_;
  }

 private:
  bool interrupted() const { return options_.interrupted != nullptr && *options_.interrupted; }

  // Each shard gets one case of each deal. In a fixed order it would fall in step with the rounds,
  // and see only some of their probes.
  int64_t dealt(int64_t deal) const {
    const auto shards = static_cast<uint64_t>(options_.shards);
    const uint64_t place = (mix(0, deal) % shards + options_.shard) % shards;
    return deal * options_.shards + static_cast<int64_t>(place);
  }

  int64_t in_order(int64_t number) const {
    const Batch& batch = plan_.batch_of(number);
    return options_.stop_at_first_failure
               ? batch.first + batch.cases.most_telling(number - batch.first)
               : number;
  }

  void expect_topics() {
    for (const Batch& batch : plan_.batches()) {
      for (const Candidate* candidate : candidates_for(batch)) {
        Coverage expected{batch.variant->name, candidate->name(), batch.gradients};
        expected.topics = batch.topics;
        for (const std::string& promise : batch.gradients ? Names() : candidate->required) {
          expected.topics.push_back({topic::kPromise, promise, /*named=*/true});
        }
        coverage_.expect(expected);
      }
    }
  }

  void record_coverage(const CaseTopics& case_topics, const Candidate& candidate,
                       const Examination& exam) {
    KernelOutcome kernel{candidate.name(), exam.judgement.outcome, exam.declined,
                         candidate.implementation->traits().arguments.has_value()};
    coverage_.add(case_topics, kernel);
    for (const CheckResult& check : exam.checks) {
      if (check.outcome == Outcome::skipped) {
        coverage_.add_skip(candidate.name(), case_topics.number, check.message);
      }
      if (contains(candidate.required, check.property) && !case_topics.is_empty) {
        kernel.outcome = check.outcome;
        coverage_.add_promise(case_topics, kernel, check.property);
      }
    }
  }

  std::unique_ptr<BigCasePlaces, Release> wait_for_room(const Recipe& recipe) {
    if (!recipe.real && !recipe.named_size) {
      return nullptr;
    }
    big_case_places_.acquire();
    return std::unique_ptr<BigCasePlaces, Release>(&big_case_places_);
  }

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
    const auto place = wait_for_room(plan_.recipe(number));
    const auto generated = active.empty() ? std::nullopt : try_generate(number);
    if (!generated) {
      const std::lock_guard lock(mutex_);
      advance();
      return;
    }
    const Recipe& recipe = generated->recipe;
    Subject subject(generated->problem, batch.limits, recipe.seed, generated->copies);
    subject.expectation.delegate_to(options_.oracle);
    // A second budget would double the cost of a big case.
    const bool find_tightest = !options_.stop_at_first_failure && !recipe.real;
    const ExamineOptions examine_options{recipe.property, recipe.probe.graded, options_.properties,
                                         find_tightest, options_.cross_check};
    const std::vector<Examination> exams = examine(subject, active, examine_options);
    const auto judged =
        std::ranges::find_if(exams, [](const Examination& exam) { return !exam.outputs.empty(); });

    const std::vector<CaseTopics> topics = topics_for(active, number, subject.problem(), recipe);

    const std::lock_guard lock(mutex_);
    ++summary_.cases;
    if (judged != exams.end()) {
      tally_.add_case(subject, *judged, recipe);
    }
    for (size_t i = 0; i < active.size(); ++i) {
      const CaseTopics& case_topics = topics[i];
      tally_.add(number, batch, active[i] - candidates_.data(), *active[i], exams[i],
                 case_topics.is_empty);
      record_coverage(case_topics, *active[i], exams[i]);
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
  CoverageRecorder coverage_;
  BigCasePlaces big_case_places_{kBigCasesAtOnce};
  std::set<std::pair<const Candidate*, const Batch*>> retired_;
  int64_t done_ = 0;
};

}  // namespace

GateSummary run_gate(const std::vector<Candidate>& candidates, const GateOptions& options) {
  return Gate(candidates, options).run();
}

Names limits_in(const GateOptions& options) {
  Names words;
  const auto add = [&](const char* option, const std::string& value) {
    words.push_back(fmt::format("--{} {}", option, shell_word(value)));
  };
  if (options.model) {
    add("model", options.model->name);
  }
  for (const DType dtype : kFloatTypes) {
    if (std::ranges::count(options.dtypes, dtype) > 0) {
      add("dtype", name_of(dtype));
    }
  }
  for (const std::string& item : items_of(options.types)) {
    add("dtype", item);
  }
  for (const std::string& rule : options.dims.items()) {
    add("dim", rule);
  }
  for (const std::string& name : options.params.names()) {
    add("param", name + "=" + options.params.text(name));
  }
  for (const std::string& name : options.without) {
    add("without", name);
  }
  for (const std::string& name : options.always) {
    add("always", name);
  }
  return words;
}

}  // namespace attncheck
