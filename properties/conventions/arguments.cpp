#include "properties/conventions/arguments.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/conventions/first_case.h"
#include "properties/variants/suite.h"

namespace attncheck::conventions {
namespace {

// Beside each combination of flags, and in a few draws: it may refuse only one shape of a mask, or
// one size of a page.
std::vector<Setup> in_other_forms(const Sampler& sampler, const Setup& setup) {
  std::vector<Setup> forms = {setup};
  for (const double page_factor : {16.0, 4.0, 0.0}) {
    forms.push_back(resized(sampler, setup, {{Counts::slots, page_factor}}));
    forms.back().seed = forms.size();
  }
  for (const Params& combination : handed_combinations(sampler)) {
    if (!combination.empty()) {
      forms.push_back(setup.with(combination));
    }
  }
  return forms;
}

// States the option where the kernel refuses what it rules out.
void limit_by(const Option& option, Reception of_the_rest, Findings& findings) {
  if (of_the_rest == Reception::refused) {
    findings.state(option);
  } else if (of_the_rest == Reception::failed) {
    findings.running.push_back(option);
  }
}

void survey_values(Sampler& sampler, const Setup& base, const ParamSpec& spec, Findings& findings) {
  std::vector<Attempt> attempts;
  for (const Params& value : values_of(spec)) {
    attempts.push_back({spec.name, value.describe(), {base.with(value)}});
    for (const Params& combination : handed_combinations(sampler)) {
      if (!combination.has(spec.name)) {
        attempts.back().setups.push_back(base);
        attempts.back().setups.back().params = combination.merged(value);
      }
    }
  }
  std::vector<Reception> receptions = sampler.run(attempts);
  if (std::ranges::count(receptions, Reception::answered) != 1 ||
      std::ranges::count(receptions, Reception::untried) > 0) {
    return;
  }
  const auto taken = std::ranges::find(receptions, Reception::answered);
  const std::string value = attempts[taken - receptions.begin()].label;
  receptions.erase(taken);
  limit_by({"--param", value}, std::ranges::max(receptions), findings);
  if (std::ranges::max(receptions) == Reception::refused) {
    findings.lines.push_back({"needs", value + ". It refuses any other value"});
  }
}

std::vector<Attempt> edge_attempts(const Sampler& sampler, const Setup& base) {
  const Suite& suite = suite_for(sampler.variant().name);
  std::vector<Attempt> attempts;
  for (const std::string& edge : edge_names()) {
    Attempt attempt{kEdges, edge, {}};
    for (const Extras* extras : {&suite.edges, &suite.real_shapes}) {
      for (const Extra& extra : *extras) {
        if (extra.preferred.find(edge) != nullptr) {
          attempt.setups.push_back(base);
          attempt.setups.back().probe = kEdgeValues.preferring(extra.preferred);
        }
      }
    }
    attempts.push_back(attempt);
  }
  return attempts;
}

Names rule_out_untaken(Sampler& sampler, const std::vector<Attempt>& attempts, Findings& findings) {
  const std::vector<Reception> receptions = sampler.run(attempts);
  Names refused;
  for (size_t i = 0; i < attempts.size(); ++i) {
    const std::string& name = attempts[i].label;
    limit_by({"--without", name}, receptions[i], findings);
    if (receptions[i] == Reception::refused || receptions[i] == Reception::failed) {
      sampler.rule_out(name);
    }
    if (receptions[i] == Reception::refused) {
      refused.push_back(name);
    }
  }
  return refused;
}

}  // namespace

Setup resized(const Sampler& sampler, Setup setup, const std::map<Counts, double>& factors) {
  for (auto& [dim, size] : setup.sizes) {
    if (const auto factor = factors.find(sampler.variant().find_dim(dim)->counts);
        factor != factors.end()) {
      size = std::max<int64_t>(1, static_cast<int64_t>(static_cast<double>(size) * factor->second));
    }
  }
  setup.sizes = sampler.nearest(setup.sizes);
  return setup;
}

void survey_types(Sampler& sampler, const Setup& base, Findings& findings) {
  std::vector<Attempt> attempts;
  for (const DType dtype : sampler.types()) {
    attempts.push_back({kTypes, name_of(dtype), {}});
    // A wide type may fit only narrow heads, and the reverse.
    for (const double factor : {1.0, 0.5, 2.0}) {
      attempts.back().setups.push_back(resized(sampler, base, {{Counts::channels, factor}}));
      attempts.back().setups.back().dtype = dtype;
    }
  }
  const std::vector<Reception> receptions = sampler.run(attempts);
  Names answered;
  Names refused;
  for (size_t i = 0; i < attempts.size(); ++i) {
    if (receptions[i] == Reception::answered || receptions[i] == Reception::refused) {
      (receptions[i] == Reception::answered ? answered : refused).push_back(attempts[i].label);
    }
  }
  const bool are_given = sampler.access().types_are_given;
  for (const Attempt& attempt : are_given ? std::vector<Attempt>() : attempts) {
    if (!refused.empty() && !contains(refused, attempt.label)) {
      findings.stated.push_back({"--dtype", attempt.label});
    }
    if (answered.size() < attempts.size() && contains(answered, attempt.label)) {
      findings.running.push_back({"--dtype", attempt.label});
    }
  }
  findings.lines.push_back(
      {kTypes, join(answered) + (refused.empty() ? "" : ". It refuses " + join(refused))});
  if (are_given && !refused.empty()) {
    findings.notes.push_back(fmt::format(
        "It refuses {}. `check` gives no verdict while --dtype names that.", join(refused)));
  }
}

void survey_needs(Sampler& sampler, Setup& base, Findings& findings) {
  // Backward, since a later tensor may need an earlier one beside it.
  for (const std::string& tensor : Names(base.always.rbegin(), base.always.rend())) {
    Setup plainer = base;
    std::erase(plainer.always, tensor);
    const Reception reception =
        sampler.run(Attempt{"no " + tensor, "no " + tensor, in_other_forms(sampler, plainer)});
    limit_by({"--always", tensor}, reception, findings);
    if (reception == Reception::refused) {
      findings.lines.push_back({"needs", tensor + ". It refuses a case without that"});
    } else if (reception == Reception::answered) {
      base = sampler.samples().back().setup;
    }
  }
  for (const ParamSpec& spec : sampler.variant().params) {
    if (contains(sampler.features(), spec.name) && !spec.on_request && !values_of(spec).empty()) {
      survey_values(sampler, base, spec, findings);
    }
  }
}

void survey_features(Sampler& sampler, const Setup& base, Findings& findings) {
  const Variant& variant = sampler.variant();
  std::vector<Attempt> attempts;
  for (const std::string& feature : sampler.features()) {
    const auto spec = std::ranges::find(variant.params, feature, &ParamSpec::name);
    const bool has_had_values =
        spec != variant.params.end() && !spec->on_request && !values_of(*spec).empty();
    if (has_had_values || contains(base.always, feature)) {
      continue;
    }
    Setup setup = base;
    setup.always.push_back(feature);
    attempts.push_back({feature, feature, in_other_forms(sampler, setup)});
  }
  Names refused = rule_out_untaken(sampler, attempts, findings);
  std::ranges::copy(rule_out_untaken(sampler, edge_attempts(sampler, base), findings),
                    std::back_inserter(refused));
  if (!refused.empty()) {
    findings.lines.push_back({"refuses", join(refused)});
  }
}

}  // namespace attncheck::conventions
