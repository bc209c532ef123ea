#include "core/slicing.h"

namespace attncheck {

Tensor slice_along(const TensorSpec& spec, const Tensor& tensor, std::string_view dim,
                   Range range) {
  const auto axis = spec.axis_of(dim);
  if (!axis || (spec.broadcasts && spec.shape[*axis] == 1)) {
    return tensor;
  }
  return tensor.slice(*axis, range.begin, range.end);
}

void slice_inputs(const Problem& problem, std::string_view dim, Range range, TensorMap& target) {
  for (const TensorSpec& spec : problem.input_specs) {
    Tensor& tensor = target.at(spec.name);
    tensor = slice_along(spec, tensor, dim, range);
    if (dim == "B" && spec.axis_of("M") && problem.dim("B") > 0) {
      // A lattice's M lines are numbered batch item by batch item.
      const int64_t lines = problem.dim("M") / problem.dim("B");
      tensor = slice_along(spec, tensor, "M", {range.begin * lines, range.end * lines});
    }
  }
}

Problem slice_problem(Problem problem, const std::string& dim, Range range) {
  slice_inputs(problem, dim, range, problem.inputs);
  problem.dims[dim] = range.size();
  problem.mods.first_item += dim == "B" ? range.begin : 0;
  for (TensorSpec& spec : problem.input_specs) {
    spec.shape = problem.input(spec.name).shape();
  }
  for (TensorSpec& spec : problem.output_specs) {
    if (const auto axis = spec.axis_of(dim)) {
      spec.shape[*axis] = range.size();
    }
  }
  return problem;
}

}  // namespace attncheck
