#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {

using enum Fault;

Var rope_graph(Graph& graph) {
  const Problem& problem = graph.problem;
  const Params& params = problem.params;
  const int64_t length = problem.dim("L");
  const int64_t offset =
      graph.quirks.has(backward_ignores_offset) ? 0 : params.integer("position_offset");
  const Tensor* given = problem.find("positions");
  const auto position = [&](int64_t row) {
    const int64_t item = row / length / problem.dim("H");
    return offset + (given ? static_cast<int64_t>(given->at({item, row % length})) : row % length);
  };
  const int64_t rotated = params.integer("rotary_dim");
  const Var out = rotated_rows(graph.input("x"), position,
                               {params.real("base"), rotated, params.flag("interleaved")});
  const bool stops = graph.quirks.has(unrotated_channels_get_no_gradient);
  return where(
      out, [&](int64_t, int64_t c) { return !stops || c < rotated; }, 0);
}

}  // namespace attncheck::faults
