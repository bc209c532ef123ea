// The functions and layers that several variants' graphs share.
#pragma once

#include "selftest/faults/autograd/graph.h"
#include "selftest/faults/lattice.h"
#include "selftest/faults/rope.h"

namespace attncheck::faults {

Var exponential(Var x);
Var reciprocal(Var x);
Var logistic(Var x);
Var elu1_features(Var x);

// Over the places that `visible` keeps in each row. A row without any gives zeros.
Var softmax_rows(Var scores, const ByPlace& visible);

// x·Wᵀ, for the tensor NAME.weight.
Var projected(Var x, const std::string& name);
Var unit_rms_rows(Var x, float epsilon);
Var feed_forward(Var x, const std::string& prefix);

// Each row is a token, at the position that `position` gives for it.
Var rotated_rows(Var x, const std::function<int64_t(int64_t)>& position,
                 const RopeOptions& options);
// The same, where `turn` rotates the row of that number in place.
Var turned_rows(Var x, const std::function<void(std::span<float>, int64_t)>& turn,
                const RopeOptions& options);

Var cells_of(Var x, const Line& line);
// The inverse of cells_of, for lines that hold every cell once.
Var from_lines(Graph& graph, const std::vector<Line>& lines, const std::vector<Var>& parts);
Var contracted(Var kernel, Var cells, const Presence& presence);

// Where a layer finds its weights and options, and whose states, past and mask it reads.
struct LayerPlace {
  std::string prefix;
  const Params& params;
  int64_t item;
};

Var fractal_layer(Var x, const LayerPlace& place);
Var hybrid_layer(Var x, const LayerPlace& place);

// `out` of a layer that is run on each batch item of `x`.
Var item_by_item(Graph& graph, decltype(&hybrid_layer) layer);

}  // namespace attncheck::faults
