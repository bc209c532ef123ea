#include "golden/verify.h"

#include <algorithm>
#include <mutex>

#include "core/error.h"
#include "core/hash.h"
#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "golden/stored_vector.h"
#include "properties/checks/properties.h"
#include "properties/comparison.h"
#include "properties/gate/counterexample.h"
#include "properties/gate/coverage.h"
#include "properties/gate/gate.h"
#include "reports/coverage.h"
#include "reports/digest.h"
#include "reports/text.h"

namespace attncheck::golden {
namespace {

bool is_selected(const StoredVector& vector, const VerifyOptions& options) {
  const Selection& selection = options.selection;
  const Problem& problem = vector.problem;
  return selection.has_variant(problem.variant->name) &&
         (selection.dtypes.empty() || std::ranges::count(selection.dtypes, problem.storage) > 0) &&
         selection.has_types_of(problem) &&
         (options.ids.empty() || contains(options.ids, vector.entry.id)) &&
         selection.dims.allows_case(problem) &&
         selection.params_for(*problem.variant).conflicts(problem.params).empty();
}

// One implementation, or one folder of results, on one vector.
struct Attempt {
  Mark mark;
  TensorMap outputs = {};  // of a failure
  bool missing = false;
  bool declared = false;  // the skip follows from what the kernel has declared
};

Attempt declined(const std::string& reason) {
  return {.mark = {Outcome::skipped, reason}, .declared = true};
}

// Gives the vector the presentation that --always names. False if it lacks something else.
bool meet_needs(StoredVector& vector, const Selection& selection) try {
  vector.problem = selection.with_needs(vector.problem, mix(0, vector.entry.id));
  return true;
} catch (const InputError&) {
  return false;
}

// The types and sizes that were named. A suite need not reach the ends of a range.
std::vector<Topic> named_topics(const Selection& selection, const Problem& problem) {
  std::vector<Topic> topics;
  for (const DType dtype : problem.has_gradients() ? std::vector<DType>() : selection.dtypes) {
    topics.push_back({topic::kType, name_of(dtype), /*named=*/true});
  }
  for (const DimRules::Bound& bound : selection.dims.bounds()) {
    const bool is_listed = bound.inward == 0 && !problem.has_gradients();
    if (problem.dims.contains(bound.dim) && (is_listed || problem.dim(bound.dim) == bound.size)) {
      topics.push_back({topic::kSize, fmt::format("{}={}", bound.dim, bound.size), /*named=*/true});
    }
  }
  return topics;
}

Attempt judge_execution(const StoredVector& vector, const Execution& execution) {
  if (execution.result.status == RunResult::Status::unsupported) {
    return {.mark = {Outcome::skipped, execution.result.message},
            .declared = execution.result.declared};
  }
  if (!execution.done()) {
    return {{Outcome::fail, "the kernel failed: " + execution.result.message}};
  }
  Mark mark = mark_outputs(vector, execution.outputs);
  if (const auto fault = execution.bad_write ? execution.bad_write : execution.changed_input) {
    mark.outcome = Outcome::fail;
    mark.message = *fault;
  }
  return {mark, mark.outcome == Outcome::fail ? execution.outputs : TensorMap()};
}

class Verifier {
 public:
  Verifier(const VerifyOptions& options, Report& report)
      : options_(options), report_(report), summary_(report.golden.emplace()) {
    for (const Candidate& candidate : options.candidates) {
      names_.push_back(candidate.name());
    }
    for (const ResultSource& source : options.results) {
      names_.push_back(source.name);
    }
  }

  void run(const std::filesystem::path& folder) {
    load(folder);
    if (!names_.empty()) {
      attempt_all();
      tally();
      const Names& variants = options_.selection.variants;
      decide(report_, {.variants = variants}, names_);
    } else {
      report_.verdict = Verdict::pass;
    }
    if (report_.verdict != Verdict::fail && !summary_.damaged.empty()) {
      withhold_verdict("damaged: " + first_of(summary_.damaged));
    } else if (report_.verdict != Verdict::fail && !missing_.empty()) {
      withhold_verdict(first_of(missing_) + ". An empty file ID.skip skips a vector");
    }
  }

 private:
  static std::string first_of(const Names& lines) {
    return lines[0] + (lines.size() > 1 ? fmt::format(" (and {} more)", lines.size() - 1) : "");
  }

  void withhold_verdict(const std::string& reason) {
    report_.verdict = Verdict::inconclusive;
    report_.reason = reason;
  }

  void load(const std::filesystem::path& folder) {
    const std::vector<Entry> entries = read_manifest(folder);
    summary_ = {folder.string(), entries[0].description.text("contract"), std::ssize(entries)};
    report_.seed = std::strtoull(entries[0].description.text("seed").c_str(), nullptr, 10);
    Names ids;
    for (const Entry& entry : entries) {
      ids.push_back(entry.id);
      try {
        StoredVector vector = load_vector(folder, entry);
        if (is_selected(vector, options_) && meet_needs(vector, options_.selection)) {
          vectors_.push_back(std::move(vector));
        }
      } catch (const InputError& error) {
        summary_.damaged.emplace_back(error.what());
      }
    }
    for (const std::string& id : options_.ids) {
      if (!contains(ids, id)) {
        refuse("--vector: '{}' is not in {}", id, (folder / kManifestName).string());
      }
    }
    if (vectors_.empty() && summary_.damaged.empty()) {
      refuse("none of the {} vectors in {} fits the options", entries.size(), folder.string());
    }
    // The stored budgets decide, whatever an implementation claims.
    for (ImplementationInfo& info : report_.implementations) {
      info.contract = summary_.contract;
    }
  }

  const Candidate* candidate_at(size_t who) const {
    return who < options_.candidates.size() ? &options_.candidates[who] : nullptr;
  }

  Attempt attempt(size_t who, const StoredVector& vector) const {
    if (const Candidate* candidate = candidate_at(who)) {
      const Implementation& implementation = *candidate->implementation;
      const std::string& variant = vector.problem.variant->name;
      if (!contains(implementation.traits().variants, variant)) {
        return declined("it has no variant " + variant);
      }
      // As in the gate: a kernel that has only a forward pass is not wrong.
      if (vector.problem.has_gradients() &&
          !contains(implementation.traits().differentiates, variant)) {
        return declined("it claims no gradients of " + variant +
                        " (for your own kernel, see --gradients)");
      }
      if (draws_own_pattern(implementation.traits(), vector.problem)) {
        return declined("its answers hold for the vector's own 'keep', which it does not take");
      }
      return judge_execution(vector, execute(implementation, vector.problem));
    }
    const ResultSource& source = options_.results[who - options_.candidates.size()];
    const std::optional<Execution> saved = source.read(vector.entry.id, vector.problem);
    return saved ? judge_execution(vector, *saved)
                 : Attempt{{Outcome::skipped, "there is no result"}, {}, /*missing=*/true};
  }

  bool interrupted() const { return options_.interrupted != nullptr && *options_.interrupted; }

  void attempt_all() {
    attempts_.resize(vectors_.size());
    std::mutex mutex;
    int64_t done = 0;
    parallel_for(std::ssize(vectors_), [&](int64_t i) {
      std::vector<Attempt> attempts;
      for (size_t who = 0; who < names_.size() && !interrupted(); ++who) {
        attempts.push_back(attempt(who, vectors_[i]));
      }
      // Ctrl-C also reaches the kernel's process, whose death is then no failure.
      attempts_[i] = interrupted() ? std::vector<Attempt>() : attempts;
      const std::lock_guard lock(mutex);
      if (options_.progress) {
        options_.progress(++done, std::ssize(vectors_));
      }
    });
  }

  void tally() {
    GateSummary& gate = report_.gate.emplace(GateSummary{
        .seed = report_.seed, .planned_cases = std::ssize(vectors_), .interrupted = interrupted()});
    summary_.not_judged.emplace();
    std::vector<Cell> cells;
    for (size_t i = 0; i < vectors_.size(); ++i) {
      gate.cases += attempts_[i].empty() ? 0 : 1;
      for (size_t who = 0; who < attempts_[i].size(); ++who) {
        cells.push_back(cell_of(i, who));
        record(i, who);
        record_coverage(i, who);
      }
    }
    for (const auto& [whose, failed] : failed_) {
      gate.failures.push_back(explain_all(failed, whose.first));
    }
    gate.cells = totals_by(cells, {&Cell::variant, &Cell::implementation, &Cell::dtype});
    gate.oracles["50 digits"] = gate.cases;
    coverage_.finish(gate);
    const Selection& selection = options_.selection;
    gate.limits = limits_in({.dtypes = selection.dtypes,
                             .dims = selection.dims,
                             .params = selection.params,
                             .always = selection.always});
  }

  void record_coverage(size_t i, size_t who) {
    const Problem& problem = vectors_[i].problem;
    const Attempt& attempt = attempts_[i][who];
    const Candidate* candidate = candidate_at(who);
    if (options_.ids.empty()) {
      coverage_.expect({.variant = problem.variant->name,
                        .implementation = names_[who],
                        .gradients = problem.has_gradients(),
                        .topics = named_topics(options_.selection, as_read(problem))});
    }
    const auto number = static_cast<int64_t>(i);
    coverage_.add({number, problem},
                  {names_[who], attempt.mark.outcome, attempt.declared,
                   candidate != nullptr && candidate->implementation->traits().arguments});
    const bool lacks_variant =
        candidate != nullptr &&
        !contains(candidate->implementation->traits().variants, problem.variant->name);
    if (attempt.mark.outcome == Outcome::skipped) {
      coverage_.add_skip(names_[who], number,
                         lacks_variant ? "it does not have the variant" : attempt.mark.message);
    }
  }

  Cell cell_of(size_t i, size_t who) const {
    const Mark& mark = attempts_[i][who].mark;
    const Problem& problem = vectors_[i].problem;
    Cell cell{problem.variant->name, names_[who],     name_of(problem.storage), kAgreement,
              {{mark.outcome, 1}},   mark.worst_share};
    if (mark.outcome == Outcome::skipped) {
      cell.skip_reason = mark.message;
      cell.first_skip = i;
    } else if (mark.elements > 0) {
      add_share(cell.shares, mark.worst_share);
    }
    return cell;
  }

  void record(size_t i, size_t who) {
    const Attempt& attempt = attempts_[i][who];
    const Entry& entry = vectors_[i].entry;
    if (attempt.mark.outcome != Outcome::pass) {
      summary_.not_passed.push_back({entry.id, entry.description.text("exposes"), names_[who],
                                     attempt.mark.outcome, attempt.mark.message});
    }
    for (const std::string& output : attempt.mark.absent) {
      Names& absent = (*summary_.not_judged)[names_[who]];
      if (!contains(absent, output)) {
        absent.push_back(output);
      }
    }
    if (attempt.missing) {
      missing_.push_back(fmt::format("{} has no result for {}", names_[who], entry.id));
    }
    if (attempt.mark.outcome == Outcome::fail) {
      failed_[{who, vectors_[i].problem.variant->name}].push_back(i);
    }
  }

  // The plainest of a variant's failing vectors speaks for them all.
  Failure explain_all(const std::vector<size_t>& failed, size_t who) const {
    const auto complexity = [&](size_t i) {
      const Problem& problem = vectors_[i].problem;
      return std::pair(features_of(problem).size(), element_count(problem.output_specs[0].shape));
    };
    Failure failure = explain(std::ranges::min(failed, {}, complexity), who);
    failure.count = std::ssize(failed);
    for (const size_t i : failed) {
      const std::string dtype = name_of(vectors_[i].problem.storage);
      if (!contains(failure.all_dtypes, dtype)) {
        failure.all_dtypes.push_back(dtype);
      }
    }
    return failure;
  }

  Failure explain(size_t i, size_t who) const {
    const StoredVector& vector = vectors_[i];
    const Attempt& attempt = attempts_[i][who];
    Names arguments = report_.arguments;
    if (options_.ids.empty()) {
      arguments.insert(arguments.end(), {"--vector", vector.entry.id});
    }
    Failure failure{.variant = vector.problem.variant->name,
                    .implementation = names_[who],
                    .property = kAgreement,
                    .probe = vector.entry.id,
                    .dtype = name_of(vector.problem.storage),
                    .first_case = static_cast<int64_t>(i),
                    .message = attempt.mark.message,
                    .smallest = describe_case(vector.problem),
                    .file = vector.file.string(),
                    .replay = replay_line(arguments)};
    if (attempt.outputs.empty() || interrupted()) {
      return failure;
    }
    const Contract contract = Contract::parse(vector.entry.description.text("contract"));
    const Candidate* candidate = candidate_at(who);
    const Comparison comparison =
        candidate != nullptr
            ? compare(vector.problem, {{candidate->implementation, contract}}, {}, {})
            : compare(vector.problem, {}, {{names_[who], attempt.outputs, contract}}, {});
    failure.diagnosis = comparison.results[0].diagnosis;
    failure.pictures = comparison.results[0].pictures;
    return failure;
  }

  const VerifyOptions& options_;
  Report& report_;
  GoldenSummary& summary_;
  Names names_;  // the candidates, then the sources of results
  std::vector<StoredVector> vectors_;
  std::vector<std::vector<Attempt>> attempts_;  // by vector, then as in names_
  Names missing_;
  CoverageRecorder coverage_;
  std::map<std::pair<size_t, std::string>, std::vector<size_t>> failed_;  // by who and variant
};

}  // namespace

void verify_suite(const std::filesystem::path& folder, const VerifyOptions& options,
                  Report& report) {
  options.selection.require_valid();
  Verifier(options, report).run(folder);
}

}  // namespace attncheck::golden
