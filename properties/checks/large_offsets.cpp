#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "properties/checks/large.h"

namespace attncheck {
namespace {

// The last quarter of the indices then lie past `reach`. From 4 indices on, the stride itself stays
// below 2^31 for either reach: Triton widens an argument that does not, which would hide the fault.
int64_t stride_to_reach(int64_t size, int64_t reach) {
  // As a row of a real tensor is, for kernels that load vectors.
  constexpr int64_t kAlignment = 256;
  const int64_t first_past = std::max<int64_t>(size * 3 / 4, 1);
  return (reach / first_past / kAlignment + 1) * kAlignment;
}

void check_offsets(Trial& trial, const TensorSpec& spec, int axis,
                   std::set<std::string>& left_out) {
  const int64_t size = spec.shape[axis];
  // An offset in bytes passes these no later than one in elements does.
  for (const int bits : {31, 32}) {
    const int64_t stride = stride_to_reach(size, int64_t{1} << bits);
    if (stride < element_count(spec.shape) / size) {
      continue;
    }
    const std::string when = fmt::format(
        "with a stride of {} along {} of '{}', which takes its offsets past 2^{} elements", stride,
        spec.axes[axis], spec.name, bits);
    if (const auto got =
            trial.run(trial.problem(), when, {.spread = Spread{spec.name, axis, stride}})) {
      trial.expect_right(*got, when);
    } else {
      left_out.insert(trial.skip_reason());
    }
  }
}

}  // namespace

Check large_offsets(Subject& /*subject*/) {
  return [](Trial& trial) {
    std::set<std::string> left_out;
    const Problem presented = trial.presented();
    for (const TensorSpec& spec : presented.input_specs) {
      for (int axis = 0; axis < std::ssize(spec.shape); ++axis) {
        const bool is_inside_blocks = spec.dtype == DType::u8 && axis + 1 == std::ssize(spec.shape);
        if (spec.shape[axis] > 1 && !is_inside_blocks && element_count(spec.shape) > 0) {
          check_offsets(trial, spec, axis, left_out);
        }
      }
    }
    for (const std::string& reason : left_out) {
      trial.leave_out(reason);
    }
  };
}

}  // namespace attncheck
