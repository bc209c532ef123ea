// The probes of softmax attention, and how each fills its tensors.
#pragma once

#include <vector>

#include "properties/variants/softmax_sizes.h"

namespace attncheck::suites {

// That of the case being drawn.
double scale_of(const Draft& draft, const SoftmaxSizes& n);

// What a probe gets unless it says otherwise.
void add_gaussian_scores(Draft& draft, const SoftmaxSizes& n);
Fill usual_softmax_values(Draft& draft, const SoftmaxSizes& n);

struct SoftmaxFills {
  enum class Lengths { any, one_query, long_square, sums_over_keys, sums_over_queries };

  Lengths lengths = Lengths::any;
  Names windows = {};  // in place of those that suit the case's size
  void (*scores)(Draft&, const SoftmaxSizes&) = add_gaussian_scores;  // adds q and k
  Fill (*values)(Draft&, const SoftmaxSizes&) = usual_softmax_values;
  double bias_spread = 1;
  std::vector<double> bias_levels = {};  // to draw from, in place of 0
  double sink_level_with_gradients = 1;
};

std::vector<Probe> softmax_probes();
std::vector<Probe> softmax_backward_probes();
ProbesByDim softmax_probes_by_dim();

// The edges of windows that are longer than any tile.
Probe long_window_readout();
// Equal scores and one-hot values, so that one key too many or too few shows among thousands.
Probe selection_readout();

}  // namespace attncheck::suites
