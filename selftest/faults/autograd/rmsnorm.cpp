#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {

using enum Fault;

Var rmsnorm_graph(Graph& graph) {
  const Var unit = unit_rms_rows(graph.input("x"), graph.problem.params.real("epsilon"));
  const Var weight = graph.input("weight");
  const int64_t whole_tiles = unit.rows() > 16 ? unit.rows() / 16 * 16 : unit.rows();
  const Var tail = rows_of(unit, whole_tiles, unit.rows() - whole_tiles);
  return stacked_rows(graph, {rows_of(unit, 0, whole_tiles) * weight,
                              tail * cut_by(last_rows_missing_from_weight, weight)});
}

}  // namespace attncheck::faults
