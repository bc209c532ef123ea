// A wrong softmax scale moves every row of a head the same way, while roundings scatter. So it
// shows on real activations, whose large scores leave the grade much room.
#pragma once

#include <span>
#include <vector>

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

}  // namespace attncheck
