// How a generator decides which specialties a case has.
#pragma once

#include <algorithm>

#include "properties/generators/draft.h"

namespace attncheck::suites {

// Each case has one of its batch's specialties, and now and then others.
inline double chance_of(const Draft& draft, std::string_view specialty) {
  constexpr double kBesideAnother = 0.15;
  const Names& drawn = draft.limits().specialties;
  if (!contains(drawn, specialty)) {
    return 0;
  }
  const auto is_settled = [&](const std::string& name) {
    return contains(draft.limits().needed, name) || draft.prefers(name);
  };
  if (std::ranges::any_of(drawn, is_settled)) {
    return draft.is_real() ? 0 : kBesideAnother;
  }
  return drawn[draft.seed_for("specialty") % drawn.size()] == specialty ? 1 : kBesideAnother;
}

// A case states a later parameter only where it has a part to play.
inline void choose_if_in_play(Draft& draft, const std::string& param, const Names& usual,
                              double probability) {
  if (probability > 0 || draft.is_fixed(param) || draft.prefers(param) ||
      contains(draft.limits().needed, param)) {
    draft.choose(param, usual, probability);
  }
}

}  // namespace attncheck::suites
