// A wrong softmax scale moves every row of a head the same way, while roundings scatter. So it
// shows on real activations, whose large scores leave the grade much room.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "judge/drift_fit.h"
#include "judge/score.h"
#include "reference/expectation.h"

namespace attncheck {

struct ScaleDrift {
  int64_t head;    // of the expectation's problem
  double factor;   // by which its scale is off
  double allowed;  // how far rounding can move the factor from 1
};

// The heads of `got`, an `out`, that follow another scale. It costs an oracle run on some rows of
// each head whose errors are large enough.
std::vector<ScaleDrift> find_scale_drifts(reference::Expectation& expectation,
                                          std::span<const double> got, const Contract& contract);

// A slope is taken from a scale that is larger by this share.
inline constexpr double kScaleNudge = 1e-4;

Problem with_nudged_scale(const Problem& problem, const Part& part);

// The rows_fitted_for_scale of one head, in each batch item. A repeated query has empty sums.
using ScaleFits = std::function<std::vector<RowFit>(int64_t head, bool with_slopes)>;

// The same search, from sums.
std::vector<ScaleDrift> find_scale_drifts(const Problem& problem, const Contract& contract,
                                          const ScaleFits& fits_of);

}  // namespace attncheck
