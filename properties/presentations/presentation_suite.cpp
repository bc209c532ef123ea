#include "properties/presentations/presentation_suite.h"

#include <algorithm>

#include "properties/checks/properties.h"
#include "properties/presentations/paging.h"

namespace attncheck {
namespace {

const std::vector<PresentationSuite>& all_presentation_suites() {
  static const std::vector<PresentationSuite> kSuites = {paging_suite()};
  return kSuites;
}

bool is_presented(Draft& draft) {
  const Limits& limits = draft.limits();
  const auto is_needed = [&](const std::string& name) { return contains(limits.needed, name); };
  const auto is_drawn = [&](const std::string& name) {
    return draft.drawn().inputs.contains(name);
  };
  if (std::ranges::any_of(limits.offered, is_needed) ||
      std::ranges::any_of(limits.only_presented, is_drawn)) {
    return true;
  }
  // So that shrinking can show a fault to be in the plain form too.
  return draft.chance("presented", 1);
}

}  // namespace

const PresentationSuite& suite_for(const Presentation& presentation) {
  return *std::ranges::find(all_presentation_suites(), &presentation,
                            &PresentationSuite::presentation);
}

const PresentationSuite* presentation_suite_of(const Problem& problem) {
  return problem.example ? &suite_for(*problem.example->presentation) : nullptr;
}

Limits offering(const Variant& variant, const Names& markers, Limits limits) {
  for (const std::string& marker : markers) {
    const Presentation* presentation = chosen_by(variant, marker).first;
    if (presentation == nullptr || contains(limits.without, marker) ||
        contains(limits.offered, marker)) {
      continue;
    }
    limits.offered.push_back(marker);
    for (const std::string& name : presentation->replaces()) {
      if (limits.arguments && !contains(*limits.arguments, name)) {
        limits.arguments->push_back(name);
        limits.only_presented.push_back(name);
      }
    }
  }
  return limits;
}

Presenter draw_presentation(Draft& draft) {
  const Names& offered = draft.limits().offered;
  std::string marker = find_property(draft.recipe().property).needs_tensor;
  if (offered.empty() || (marker.empty() && !is_presented(draft))) {
    return {};
  }
  marker = marker.empty() ? offered[draft.below("spelling", std::ssize(offered))] : marker;
  const auto [presentation, spelling] = chosen_by(find_variant(draft.recipe().variant), marker);
  return suite_for(*presentation).draw(draft, spelling);
}

Problem presented_as_needed(const Problem& given, const Names& needed, const DimRules& rules,
                            uint64_t seed) {
  for (const std::string& name : given.example ? Names() : needed) {
    if (const auto [presentation, spelling] = chosen_by(*given.variant, name); presentation) {
      return validate(suite_for(*presentation).present_given(given, spelling, rules, seed));
    }
  }
  return given;
}

Check with_variations(Check plain_check, const Subject& subject, std::string_view property) {
  const PresentationSuite* suite = presentation_suite_of(subject.problem());
  std::vector<std::pair<std::string, Problem>> varied;
  if (suite != nullptr) {
    for (const Restatement& variation : suite->variations(subject.problem(), property)) {
      varied.emplace_back(variation.when, validate(variation.presented));
    }
  }
  if (varied.empty()) {
    return plain_check;
  }
  return [plain_check = std::move(plain_check), varied](Trial& trial) {
    const bool takes_them = trial.presented().is_presented;
    for (const auto& [when, problem] : varied) {
      if (const auto got = takes_them ? trial.run_hostile(problem, when) : std::nullopt) {
        trial.expect_right(*got, when);
      }
    }
    if (plain_check) {
      plain_check(trial);
    }
  };
}

}  // namespace attncheck
