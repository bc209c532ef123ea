#include "properties/gate/coverage.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/presentations/presentation.h"
#include "core/stored/names.h"
#include "properties/models/model.h"
#include "properties/variants/suite.h"
#include "reports/coverage.h"

namespace attncheck {
namespace {

void note_sizes(const Problem& problem, Coverage& coverage) {
  const Names lengths = problem.variant->lengths();
  const Names keys = problem.variant->dims_counting({Counts::keys});
  bool is_long = false;
  for (const std::string& dim : problem.variant->dim_names()) {
    if (problem.dims.contains(dim)) {
      coverage.largest[dim] = problem.dim(dim);
      // Many queries on a few keys make no long row.
      is_long = is_long ||
                (contains(keys.empty() ? lengths : keys, dim) && problem.dim(dim) > kLongInTokens);
    }
  }
  for (const std::string& query_heads : problem.variant->dims_counting({Counts::query_heads})) {
    const int64_t key_heads = problem.dim(problem.variant->dims_counting({Counts::heads}).at(0));
    coverage.largest[kGroupSize] = problem.dim(query_heads) / std::max<int64_t>(1, key_heads);
  }
  if (is_long) {
    coverage.largest_when_long = coverage.largest;
    std::erase_if(coverage.largest_when_long,
                  [&](const auto& size) { return contains(lengths, size.first); });
  }
  for (const Model& model : known_models()) {
    const auto layer = std::ranges::find(model.layers, coverage.variant, &ModelLayer::variant);
    if (layer != model.layers.end() && layer->has_shape(problem.dims)) {
      coverage.models[model.name] = problem.dim(layer->length);
    }
  }
}

// So that it shows if a kernel skips all that is wide, or long.
void note_ranges(const Problem& problem, Coverage& coverage) {
  for (const std::string& dim : problem.variant->dim_names()) {
    for (const int64_t bound : {int64_t{128}, kLongInTokens, 8 * kLongInTokens}) {
      if (problem.dims.contains(dim) && problem.dim(dim) > bound) {
        coverage.topics.push_back({bound == kLongInTokens ? topic::kLarge : topic::kRange,
                                   fmt::format("{} past {}", dim, bound)});
      }
    }
  }
}

void note_features(const Problem& problem, Coverage& coverage) {
  const auto find_idle = suite_for(coverage.variant).idle_features;
  const Names idle = find_idle != nullptr ? find_idle(problem) : Names();
  const Names optional = optional_arguments(problem);
  for (const std::string& feature : features_of(as_read(problem))) {
    const std::string name = feature.substr(0, feature.find('='));
    if (contains(optional, name)) {
      coverage.topics.push_back({contains(idle, name) ? topic::kIdle : topic::kFeature, name});
    }
  }
}

}  // namespace

Names optional_arguments(const Problem& example) {
  Names names = example.absent;
  std::erase(names, kGradOut);
  for (const TensorSpec& spec : example.input_specs) {
    if (spec.optional) {
      names.push_back(spec.name);
    }
  }
  for (const ParamSpec& spec : example.variant->params) {
    if (!spec.default_value.empty() && !spec.only_judges) {
      names.push_back(spec.name);
    }
  }
  for (const Specialty& specialty : example.variant->specialties) {
    if (!contains(names, specialty.name)) {
      names.push_back(specialty.name);
    }
  }
  // Weights of a layer, which come together.
  std::erase_if(names, [](const std::string& name) { return name.find('.') != std::string::npos; });
  return names;
}

CaseTopics::CaseTopics(int64_t case_number, const Problem& problem, const std::string& probe,
                       const Names& edges)
    : number(case_number),
      coverage{.variant = problem.variant->name, .gradients = problem.has_gradients()},
      is_empty(element_count(problem.output_specs[0].shape) == 0) {
  for (const auto& [dim, size] : as_read(problem).dims) {
    if (!is_empty || size == 0) {
      coverage.topics.push_back({topic::kSize, fmt::format("{}={}", dim, size)});
    }
  }
  // An empty output can fail, but passing it proves nothing.
  if (is_empty) {
    return;
  }
  coverage.topics.push_back({topic::kType, name_of(problem.storage)});
  for (const std::string& input : storable_inputs(*problem.variant)) {
    if (const auto type = type_named_for(input, problem.given)) {
      coverage.topics.push_back({topic::kType, input + "=" + stored_name_of(*type)});
    }
  }
  // A kernel may refuse an edge, which must not count against its probe.
  if (!probe.empty() && edges.empty()) {
    coverage.topics.push_back({topic::kProbe, probe});
  }
  for (const std::string& edge : edges) {
    coverage.topics.push_back({topic::kEdge, edge});
  }
  note_features(problem, coverage);
  note_ranges(as_read(problem), coverage);
  note_sizes(as_read(problem), coverage);
}

void CoverageRecorder::expect(const Coverage& topics) {
  add_coverage(coverage_, topics);
}

void CoverageRecorder::add(const CaseTopics& case_topics, const KernelOutcome& kernel) {
  if (kernel.outcome == Outcome::skipped && !kernel.lists_its_arguments) {
    programs_skips_.emplace_back(case_topics, kernel);
  } else {
    count(case_topics, kernel);
  }
}

void CoverageRecorder::count(const CaseTopics& case_topics, const KernelOutcome& kernel) {
  Coverage one = case_topics.coverage;
  one.implementation = kernel.implementation;
  const CaseCounts counts = counts_of(kernel.outcome, kernel.declared);
  const Coverage& so_far = entry_for(coverage_, one);
  std::erase_if(one.topics, [&](const Topic& topic) {
    const bool only_if_expected = topic.kind == topic::kSize || topic.kind == topic::kPromise;
    return only_if_expected && find_topic(so_far, topic.kind, topic.name) == nullptr;
  });
  for (Topic& topic : one.topics) {
    const bool is_idle = topic.kind == topic::kIdle;
    topic.kind = is_idle ? topic::kFeature : topic.kind;
    topic.cases = is_idle ? CaseCounts() : counts;
  }
  one.cases = case_topics.is_empty ? CaseCounts() : counts;
  if (counts.judged == 0) {
    one.largest = one.largest_when_long = one.models = {};
  }
  add_coverage(coverage_, one);
}

void CoverageRecorder::add_promise(const CaseTopics& case_topics, const KernelOutcome& kernel,
                                   const std::string& promise) {
  CaseTopics only = case_topics;
  only.coverage = {case_topics.coverage.variant, "", case_topics.coverage.gradients};
  only.coverage.topics = {{topic::kPromise, promise}};
  // The case itself has been counted.
  only.is_empty = true;
  count(only, kernel);
}

void CoverageRecorder::add_skip(const std::string& implementation, int64_t number,
                                const std::string& reason) {
  add_skip_reason(skips_, {implementation, reason, 1, number});
}

bool CoverageRecorder::never_accepts(const CaseTopics& case_topics,
                                     const std::string& implementation) {
  Coverage whose = case_topics.coverage;
  whose.implementation = implementation;
  const Coverage& so_far = entry_for(coverage_, whose);
  const auto is_foreign = [&](const Topic& topic) {
    const Topic* seen = find_topic(so_far, topic::kFeature, topic.name);
    return (topic.kind == topic::kFeature || topic.kind == topic::kIdle) &&
           (seen == nullptr || seen->cases.judged == 0);
  };
  return so_far.cases.judged == 0 || std::ranges::any_of(whose.topics, is_foreign);
}

void CoverageRecorder::finish(GateSummary& summary) {
  for (auto& [case_topics, kernel] : programs_skips_) {
    kernel.declared = kernel.declared || never_accepts(case_topics, kernel.implementation);
    count(case_topics, kernel);
  }
  summary.coverage = coverage_;
  summary.skips = skips_;
}

}  // namespace attncheck
