#include "judge/impossible.h"

#include <fmt/core.h>

#include "reference/possible.h"

namespace attncheck {

bool fails_as_impossible(reference::Expectation& expectation, const Contract& contract,
                         std::span<const double> out, const std::optional<Range>& rows,
                         Judgement& judgement) {
  const Problem& problem = expectation.problem();
  const TensorSpec& spec = problem.output_spec("out");
  const auto filter = row_filter(problem, spec, rows);
  const int64_t stride = filter ? row_major_strides(spec.shape)[filter->axis] : 1;
  const auto is_judged = [&](int64_t position) {
    const int64_t row = filter ? position / stride % spec.shape[filter->axis] : 0;
    return !filter || (row >= filter->range.begin && row < filter->range.end);
  };
  const auto found = reference::find_impossible(expectation, contract, out, is_judged);
  if (!found) {
    return false;
  }
  Shape index = unravel(found->position, spec.shape);
  for (size_t axis = 0; axis < index.size(); ++axis) {
    index[axis] += problem.first_along(spec.axes[axis]);
  }
  judgement.outcome = Outcome::fail;
  judgement.symptom = spec.name;
  judgement.reason =
      fmt::format("out{} is {:.9g}, which no rounding can give: it is past {}, {:.4g} to {:.4g}",
                  to_string(index), out[found->position], found->limit, found->least, found->most);
  return true;
}

}  // namespace attncheck
