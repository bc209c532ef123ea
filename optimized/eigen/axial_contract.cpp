#include "optimized/common/parallel.h"
#include "optimized/eigen/kernels.h"
#include "optimized/eigen/lattice.h"

namespace attncheck::eigen {
namespace {

template <class T>
void run_contract(const Problem& problem, const TensorMap& outputs) {
  const Lattice lattice(problem);
  const std::vector<Line> lines = lattice.lines(problem.params.integer("axis"));
  const Index length = problem.input("kernel").dim(-1);
  const Tensor kernels = problem.input("kernel").broadcast_to({problem.dim("M"), length, length});
  const Index steps = lattice.shape.steps;
  const double work = static_cast<double>(problem.input("x").size()) * length;
  parallel_for(lattice.shape.batch * steps, work, [&](Index frame) {
    const Matrix<T> x =
        Ops<T>::read(lattice.frame(problem.input("x"), frame / steps, frame % steps));
    Matrix<T> out(x.rows(), x.cols());
    Index number = frame * std::ssize(lines);
    for (const Line& line : lines) {
      const Matrix<T> kernel = Ops<T>::read(kernels.select(0, number++));
      contract(take_columns(kernel, line.present_places), line, x, lattice.sparse, out);
    }
    Ops<T>::write(out, lattice.frame(outputs.at("out"), frame / steps, frame % steps));
  });
}

}  // namespace

Kernel axial_contract_kernel() {
  return by_storage(run_contract<float>, run_contract<double>);
}

}  // namespace attncheck::eigen
