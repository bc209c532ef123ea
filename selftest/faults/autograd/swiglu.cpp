#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {

Var swiglu_graph(Graph& graph) {
  return feed_forward(graph.input("x"), "");
}

}  // namespace attncheck::faults
