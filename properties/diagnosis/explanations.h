// Confirming hypotheses. One is named only if the wrong part of every witness passes under it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

struct Explanation {
  std::string text;
  // Where it holds, for each witness, if it was fitted. That may be more than the place that fails.
  std::vector<Place> places = {};
  bool within_truncation = false;  // as in Hypothesis
  bool is_partial = false;         // it holds only in the wrong part
};

// A narrower type, a nearby convention, a layout or a fitted number.
std::optional<Explanation> explain_outputs(const std::vector<Evidence>& cases,
                                           const Contract& contract, Deadline deadline);

// A factor on a channel or a head, of any output.
std::optional<Explanation> explain_by_common_factor(const std::vector<Evidence>& cases,
                                                    const Contract& contract);

// For witnesses whose gradients alone are wrong: a convention that they follow, or a factor on one
// of them or on Δ.
std::optional<Explanation> explain_gradients(const std::vector<Evidence>& cases,
                                             const Contract& contract, Deadline deadline);

}  // namespace attncheck
