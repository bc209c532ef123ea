#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {

using enum Fault;

Var axial_contract_graph(Graph& graph) {
  const Lattice lattice(graph.problem);
  const int64_t axis = graph.problem.params.integer("axis");
  const int64_t length = lattice.length(axis);
  const Var x = graph.input("x");
  const Var kernels = graph.input("kernel");
  const int64_t kernel_count = kernels.rows() / length;
  std::vector<Line> lines;
  std::vector<Var> parts;
  for (int64_t number = 0; number < x.rows() / length; ++number) {
    const Line& line = lines.emplace_back(lattice.line(axis, number));
    Var kernel = rows_of(kernels, number % kernel_count * length, length);
    kernel = number >= kernel_count ? cut_by(shared_kernel_not_summed, kernel) : kernel;
    kernel = graph.quirks.has(kernel_gradient_transposed) ? rerouted(kernel, transposed(kernel))
                                                          : kernel;
    parts.push_back(contracted(kernel, cells_of(x, line), lattice.presence(line)));
  }
  return from_lines(graph, lines, parts);
}

}  // namespace attncheck::faults
