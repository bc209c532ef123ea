#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {

Var fractal_graph(Graph& graph) {
  return item_by_item(graph, fractal_layer);
}

}  // namespace attncheck::faults
