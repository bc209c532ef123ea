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

}  // namespace attncheck
