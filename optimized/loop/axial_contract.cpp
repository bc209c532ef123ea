#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/lattice.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_axial_contract(const Problem& problem, const TensorMap& outputs) {
  const Lattice lattice(problem);
  const int64_t axis = problem.params.integer("axis");
  const Grid<T> x(problem.input("x"));
  const Grid<T> kernel(problem.input("kernel"));
  const bool per_line = problem.input("kernel").rank() == 3;
  Grid<T> out(x.rows, x.columns);
  const double work = static_cast<double>(x.values.size()) * kernel.columns;
  parallel_for(problem.dim("M"), work, [&](int64_t number) {
    const Line line(lattice, axis, number);
    const int64_t first_row = per_line ? number * line.length : 0;
    for (int64_t place = 0; place < line.length; ++place) {
      contract(kernel[first_row + place], line, x, lattice.sparse(), out[line.row(place)]);
    }
  });
  out.write_to(outputs.at("out"));
}

}  // namespace

Kernel axial_contract_kernel() {
  return by_storage(run_axial_contract<float>, run_axial_contract<double>);
}

}  // namespace attncheck::loop
