#include "optimized/common/packing.h"

#include <algorithm>

#include "core/key_selection.h"
#include "optimized/common/sequences.h"

namespace attncheck {
namespace {

// Where each sequence starts, by the name of an axis.
using Starts = std::map<std::string, std::vector<double>>;

Starts starts_of(const Problem& problem) {
  const std::vector<double> tokens = problem.input("cu_seqlens").values();
  const Tensor* keys = problem.find("cu_seqlens_k");
  Starts starts = {{"L", tokens}, {"Lq", tokens}, {"Lk", keys ? keys->values() : tokens}};
  for (size_t index = 0; index < tokens.size(); ++index) {
    starts["N"].push_back(static_cast<double>(index));
  }
  return starts;
}

// Nothing if the sequences share the tensor.
std::optional<Tensor> own_part(const Starts& starts, int64_t index, const TensorSpec& spec,
                               const Tensor& tensor) {
  std::optional<Tensor> part;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const bool is_shared = spec.broadcasts && spec.shape[axis] == 1;
    if (const auto found = starts.find(spec.axes[axis]); found != starts.end() && !is_shared) {
      part = part.value_or(tensor).slice(axis, static_cast<int64_t>(found->second[index]),
                                         static_cast<int64_t>(found->second[index + 1]));
    }
  }
  return part;
}

Problem one_sequence(const Problem& packed, const Starts& starts, int64_t index) {
  Case alone{.variant = packed.variant->name, .params = packed.given};
  for (const TensorSpec& spec : packed.input_specs) {
    const Tensor& tensor = packed.input(spec.name);
    if (!spec.name.starts_with("cu_seqlens")) {
      alone.inputs[spec.name] = own_part(starts, index, spec, tensor).value_or(tensor);
    }
  }
  fit_selection(alone);
  return validate(alone);
}

void run_packed(const Kernel& kernel, const Problem& packed, const TensorMap& outputs) {
  const Starts starts = starts_of(packed);
  std::map<std::string, std::vector<double>> shared_sums;
  for (const TensorSpec& spec : packed.output_specs) {
    if (std::ranges::none_of(spec.axes, [&](const auto& axis) { return starts.contains(axis); })) {
      shared_sums[spec.name].resize(element_count(spec.shape));
    }
  }
  for (int64_t index = 0; index < packed.dim("N"); ++index) {
    Problem alone = one_sequence(packed, starts, index);
    alone.mods.first_item = index;
    for (TensorSpec& spec : alone.output_specs) {
      spec.dtype = outputs.at(spec.name).dtype();
    }
    // Kernels write contiguous outputs.
    const TensorMap results = alone.allocate_outputs();
    kernel(alone, results);
    for (const auto& [name, result] : results) {
      if (const auto part = own_part(starts, index, packed.output_spec(name), outputs.at(name))) {
        part->copy_from(result);
      } else {
        std::vector<double>& sums = shared_sums.at(name);
        std::ranges::transform(sums, result.values(), sums.begin(), std::plus());
      }
    }
  }
  for (const auto& [name, sums] : shared_sums) {
    outputs.at(name).assign(sums);
  }
}

}  // namespace

Kernel by_sequence(Kernel kernel) {
  return [inner = std::move(kernel)](const Problem& problem, const TensorMap& outputs) {
    if (problem.find("cu_seqlens") == nullptr || reads_pages(problem)) {
      inner(problem, outputs);
    } else {
      run_packed(inner, problem, outputs);
    }
  };
}

}  // namespace attncheck
