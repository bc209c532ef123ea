#include "golden/stored_vector.h"

#include <algorithm>
#include <cmath>

#include "core/bytes.h"
#include "core/error.h"
#include "judge/bits.h"
#include "judge/score.h"

namespace attncheck::golden {
namespace {

// A vector spells out every parameter, but a kernel need not take one that has its default value.
Problem with_defaults_unstated(Problem problem) {
  for (const std::string& name : problem.given.names()) {
    // These have no default to conflict with.
    if (name == kScoreMod || name == kMaskMod) {
      continue;
    }
    Case shorter = problem.to_case();
    shorter.params = shorter.params.without(name);
    try {
      Problem candidate = validate(shorter);
      if (candidate.params.conflicts(problem.params).empty()) {
        problem = std::move(candidate);
      }
    } catch (const InputError&) {
      // The case needs this one.
    }
  }
  return problem;
}

// A later release, or the user's own tools, may add others.
Params known_keys(const Params& description) {
  Params known;
  for (const char* key :
       {"id", "variant", "params", "dims", "dtype", "contract", "seed", "exposes"}) {
    known = description.has(key) ? known.with_value_of(key, description) : known;
  }
  return known;
}

void require_answers(const Problem& problem, const Case& stored) {
  for (const TensorSpec& spec : problem.output_specs) {
    if (!problem.variant->requires_output(spec.name) && !stored.expected.contains(spec.name)) {
      continue;
    }
    for (const TensorMap* tensors : {&stored.expected, &stored.budgets}) {
      if (!tensors->contains(spec.name) || tensors->at(spec.name).shape() != spec.shape) {
        refuse("it needs expected.{0} and budget.{0} of shape {1}", spec.name,
               to_string(spec.shape));
      }
    }
    const auto is_bad = [](double budget) { return !std::isfinite(budget) || budget < 0; };
    if (find_element(stored.budgets.at(spec.name), is_bad)) {
      refuse("budget.{} must be finite and not negative", spec.name);
    }
  }
}

Mark mark_bits(const StoredVector& vector, const TensorMap& outputs) {
  TensorMap expected;
  for (const TensorSpec& spec : vector.problem.output_specs) {
    // Only one NaN is ever stored, so the cast gives back every bit.
    expected[spec.name] = vector.expected.at(spec.name).cast(spec.dtype);
  }
  const Judgement judgement = judge_bits(vector.problem, outputs, expected);
  Mark mark{judgement.outcome, judgement.reason};
  for (const OutputScore& score : judgement.scores) {
    mark.elements += score.elements;
    mark.worst_share = std::max(mark.worst_share, score.worst_share);
  }
  return mark;
}

}  // namespace

StoredVector load_vector(const std::filesystem::path& folder, const Entry& entry) try {
  const std::filesystem::path file = folder / entry.file;
  if (sha256_of(Bytes::map(file).text()) != entry.sha256) {
    refuse("its SHA-256 is not the one in {}", kManifestName);
  }
  const Case stored = load_case(file);
  const Params own = known_keys(description_of(stored));
  const Params listed = known_keys(entry.description);
  if (own.names() != listed.names() || !own.conflicts(listed).empty()) {
    refuse("{} describes it otherwise than its own metadata does", kManifestName);
  }
  const Problem problem = validate(stored);
  require_answers(problem, stored);
  return {entry, file, with_defaults_unstated(problem), stored.expected, stored.budgets};
} catch (const InputError& error) {
  refuse("{}: {}", (folder / entry.file).string(), error.what());
}

Mark mark_outputs(const StoredVector& vector, const TensorMap& outputs) {
  if (vector.problem.variant->is_exact) {
    return mark_bits(vector, outputs);
  }
  Mark mark;
  bool has_gradient = false;
  for (const TensorSpec& spec : vector.problem.output_specs) {
    if (!vector.expected.contains(spec.name)) {
      continue;
    }
    if (!outputs.contains(spec.name)) {
      mark.absent.push_back(spec.name);
      continue;
    }
    has_gradient = has_gradient || is_gradient(spec.name);
    const std::vector<double> got = outputs.at(spec.name).values();
    const std::vector<double> expected = vector.expected.at(spec.name).values();
    const std::vector<double> budgets = vector.budgets.at(spec.name).values();
    mark.elements += std::ssize(got);
    // The first output that fails is the one to show.
    const bool has_failed = mark.outcome == Outcome::fail;
    for (int64_t i = 0; i < std::ssize(got) && !has_failed; ++i) {
      const double share = error_share(got[i], expected[i], budgets[i]);
      if (share > std::max(mark.worst_share, 1.0)) {
        mark.outcome = Outcome::fail;
        mark.message =
            fmt::format("{}{} is {:.9g}, expected {:.9g} ± {:.2g}", spec.name,
                        to_string(unravel(i, spec.shape)), got[i], expected[i], budgets[i]);
      }
      mark.worst_share = std::max(mark.worst_share, share);
    }
  }
  if (vector.problem.has_gradients() && !has_gradient && mark.outcome == Outcome::pass) {
    return {Outcome::skipped, "it gives no gradients"};
  }
  return mark.elements > 0 ? mark : Mark{Outcome::uninformative, "the outputs given are empty"};
}

}  // namespace attncheck::golden
