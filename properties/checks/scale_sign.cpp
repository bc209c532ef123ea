#include "properties/checks/scale_sign.h"

#include <algorithm>

#include "properties/generators/edges.h"

namespace attncheck {

Check scale_sign(Subject& subject) {
  const Problem& problem = subject.problem();
  const Limits& limits = subject.limits;
  if (!limits.accepts("scale") || limits.params.has("scale") || limits.menus.contains("scale") ||
      contains(limits.without, name_of(Edge::negative_scale))) {
    return {};
  }
  const Tensor& queries = problem.input("q");
  std::vector<double> values = queries.values();
  std::ranges::transform(values, values.begin(), std::negate());
  Case mirrored = problem.to_case();
  mirrored.inputs["q"] = Tensor::from_values(queries.dtype(), queries.shape(), values);
  mirrored.params = mirrored.params.with_real("scale", -problem.params.real("scale"));
  const Problem negated = validate(mirrored);
  // The lowest whole code has no opposite.
  if (negated.input("q").values() != values) {
    return {};
  }
  return [negated](Trial& trial) {
    const std::string when = "with q and the scale both negated";
    if (const auto got = trial.run(negated, when)) {
      trial.expect_right(*got, when);
    }
  };
}

}  // namespace attncheck
