#include "core/presentations/presentation.h"

#include <algorithm>

#include "core/stored/stored.h"
#include "core/weighting.h"

namespace attncheck {
namespace {

// Null if it asks for none.
const Spelling* spelling_for(const Traits& traits, const Problem& problem) {
  // Pages hold what is stored.
  if (!problem.example || (has_stored_form(problem) && !traits.takes_stored_types)) {
    return nullptr;
  }
  const auto is_asked_for = [&](const Spelling& one) { return contains(traits.asks_for, one[0]); };
  if (is_asked_for(problem.example->spelling)) {
    return &problem.example->spelling;
  }
  const std::vector<Spelling>& all = problem.example->presentation->spellings();
  const auto other = std::ranges::find_if(all, is_asked_for);
  return other == all.end() ? nullptr : &*other;
}

}  // namespace

Names presentation_markers(const Variant& variant) {
  Names markers;
  for (const Presentation* presentation : variant.presentations) {
    for (const Spelling& spelling : presentation->spellings()) {
      markers.push_back(spelling[0]);
    }
  }
  return markers;
}

Names presentation_tensors(const Variant& variant) {
  Names tensors;
  for (const Presentation* presentation : variant.presentations) {
    const auto is_own = [&](const std::string& name) {
      return !contains(presentation->replaces(), name);
    };
    for (const Spelling& spelling : presentation->spellings()) {
      std::ranges::copy_if(spelling, std::back_inserter(tensors), is_own);
    }
  }
  return tensors;
}

Names presentation_dims(const Variant& variant) {
  Names dims;
  for (const Presentation* presentation : variant.presentations) {
    std::ranges::copy(presentation->dims(), std::back_inserter(dims));
  }
  return dims;
}

std::pair<const Presentation*, Spelling> chosen_by(const Variant& variant,
                                                   std::string_view marker) {
  for (const Presentation* presentation : variant.presentations) {
    for (const Spelling& spelling : presentation->spellings()) {
      if (spelling[0] == marker) {
        return {presentation, spelling};
      }
    }
  }
  return {};
}

const Problem& as_read(const Problem& problem) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): callers pass what outlives it
  return problem.example ? problem.example->presented : problem;
}

Problem as_presented(const Problem& problem) {
  const Example* example = problem.example.get();
  return example != nullptr ? example->presentation->present(problem, example->spelling)
                            : as_stored(problem);
}

Problem as_presented_to(const Traits& traits, const Problem& judged) {
  const Problem problem = with_seed_or_pattern(traits, judged);
  if (const Spelling* spelling = spelling_for(traits, problem)) {
    return problem.example->presentation->present(problem, *spelling);
  }
  const Problem plain = as_known_to(traits, problem);
  return traits.takes_stored_types ? as_stored(plain) : plain;
}

Problem as_known_to(const Traits& traits, Problem problem) {
  if (spelling_for(traits, problem) == nullptr) {
    problem.example = nullptr;
  }
  return problem;
}

}  // namespace attncheck
