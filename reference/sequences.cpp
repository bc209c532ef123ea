#include "reference/sequences.h"

#include <algorithm>
#include <numeric>

#include "core/key_selection.h"
#include "reference/budgets/error_model.h"

namespace attncheck::reference {
namespace {

bool holds_offsets(const TensorSpec& spec) {
  return spec.axis_of("N+1").has_value();
}

Range between(const std::vector<double>& offsets, int64_t index) {
  return {static_cast<int64_t>(offsets[index]), static_cast<int64_t>(offsets[index + 1])};
}

void resize_to_sequence(Problem& problem, std::vector<TensorSpec>& specs) {
  for (TensorSpec& spec : specs) {
    std::ranges::replace(spec.axes, std::string("N"), std::string("B"));
    for (size_t axis = 0; axis < spec.axes.size(); ++axis) {
      const bool is_shared = spec.broadcasts && spec.shape[axis] == 1;
      spec.shape[axis] = is_shared ? 1 : problem.dim(spec.axes[axis]);
    }
  }
}

Sequence cut_sequence(const Problem& packed, int64_t index, Range queries, Range keys) {
  const std::string rows = packed.dims.contains("Lq") ? "Lq" : "L";
  const int64_t first_judged = packed.origin(rows).first;
  const auto judged = [&](int64_t row) {
    return std::clamp<int64_t>(row - first_judged, 0, packed.dim(rows));
  };
  Sequence sequence{index, {judged(queries.begin), judged(queries.end)}, keys, packed};
  Problem& problem = sequence.problem;
  problem.mods.first_item = index;
  if (packed.origins.contains(rows)) {
    problem.origins[rows] = {std::clamp<int64_t>(first_judged - queries.begin, 0, queries.size()),
                             queries.size()};
  }
  problem.dims[rows] = sequence.queries.size();
  if (problem.dims.contains("Lk")) {
    problem.dims["Lk"] = keys.size();
  }
  problem.dims.erase("N");
  problem.dims.erase("N+1");
  std::erase_if(problem.input_specs, holds_offsets);
  problem.inputs.clear();
  for (const TensorSpec& spec : problem.input_specs) {
    problem.inputs[spec.name] = sequence.share_of(spec, packed.input(spec.name));
  }
  if (const Tensor* blocks = problem.find("block_mask")) {
    const BlockShape block = block_shape_in(problem.params);
    problem.inputs["block_mask"] = blocks_within(*blocks, block, queries.size(), keys.size());
    problem.dims["Mq"] = block.rows_for(queries.size());
    problem.dims["Mk"] = block.columns_for(keys.size());
  }
  resize_to_sequence(problem, problem.input_specs);
  resize_to_sequence(problem, problem.output_specs);
  return sequence;
}

// Each element's own row-major position.
Tensor numbered(const Shape& shape) {
  std::vector<double> numbers(element_count(shape));
  std::iota(numbers.begin(), numbers.end(), 0.0);
  return Tensor::from_values(DType::f64, shape, numbers);
}

void add_allowance(const Allowance& part, const std::vector<double>& places, Allowance& whole) {
  for (size_t i = 0; i < places.size(); ++i) {
    const auto place = static_cast<size_t>(places[i]);
    whole.budget[place] += part.budget[i];
    whole.sigma[place] = std::hypot(whole.sigma[place], part.sigma[i]);
    whole.magnitude[place] += part.magnitude[i];
  }
  for (const auto& [i, other] : part.other_branches) {
    whole.other_branches[static_cast<int64_t>(places[i])] = other;
  }
}

}  // namespace

Tensor Sequence::share_of(const TensorSpec& spec, const Tensor& packed) const {
  Tensor share = slice_along(spec, packed, "N", {index, index + 1});
  share = slice_along(spec, share, "L", queries);
  share = slice_along(spec, share, "Lq", queries);
  return slice_along(spec, share, "Lk", keys);
}

std::vector<Sequence> sequences_of(const Problem& packed) {
  const std::vector<double> queries = packed.input("cu_seqlens").values();
  const Tensor* own_keys = packed.find("cu_seqlens_k");
  const std::vector<double> keys = own_keys != nullptr ? own_keys->values() : queries;
  std::vector<Sequence> sequences;
  sequences.reserve(packed.dim("N"));
  for (int64_t index = 0; index < packed.dim("N"); ++index) {
    sequences.push_back(cut_sequence(packed, index, between(queries, index), between(keys, index)));
  }
  return sequences;
}

TensorMap join_outputs(const Problem& packed, const std::vector<Sequence>& sequences,
                       const std::vector<TensorMap>& outputs) {
  TensorMap joined;
  for (const TensorSpec& spec : packed.output_specs) {
    const Tensor whole = joined[spec.name] = Tensor::zeros(DType::f64, spec.shape);
    for (const Sequence& sequence : sequences) {
      const Tensor share = sequence.share_of(spec, whole);
      std::vector<double> sums = share.values();
      std::ranges::transform(sums, outputs[sequence.index].at(spec.name).values(), sums.begin(),
                             std::plus());
      share.assign(sums);
    }
  }
  return joined;
}

Allowances join_allowances(const Problem& packed, const std::vector<Sequence>& sequences,
                           const std::vector<const Allowances*>& allowances) {
  Allowances joined = join_traits(packed, sequences, allowances);
  for (const TensorSpec& spec : packed.output_specs) {
    Allowance& whole = joined.outputs.at(spec.name);
    const Tensor places = numbered(spec.shape);
    whole.budget = whole.sigma = whole.magnitude = std::vector<double>(places.size());
    for (const Sequence& sequence : sequences) {
      const Allowance& part = allowances[sequence.index]->outputs.at(spec.name);
      add_allowance(part, sequence.share_of(spec, places).values(), whole);
    }
  }
  return joined;
}

Allowances join_traits(const Problem& packed, const std::vector<Sequence>& sequences,
                       const std::vector<const Allowances*>& allowances) {
  Allowances joined;
  for (const TensorSpec& spec : packed.output_specs) {
    Allowance& whole = joined.outputs[spec.name];
    // A grade weighs each sequence by its elements, so a long one dominates its scatter.
    double elements = 0;
    double scatter = 0;
    for (const Sequence& sequence : sequences) {
      const Allowance& part = allowances[sequence.index]->outputs.at(spec.name);
      whole.longest_sum = std::max(whole.longest_sum, part.longest_sum);
      whole.may_lean = whole.may_lean || part.may_lean;
      const auto count =
          static_cast<double>(element_count(sequence.problem.output_spec(spec.name).shape));
      elements += count;
      scatter += count > 0 ? square(count) / part.independent_rows : 0;
    }
    // An output that the sequences share has no more rows than each of them gives.
    const double overlap =
        std::max(1.0, elements / std::max(1.0, static_cast<double>(element_count(spec.shape))));
    whole.independent_rows = scatter > 0 ? square(elements) / scatter / overlap : INFINITY;
  }
  for (const Allowances* part : allowances) {
    joined.out_of_range = joined.out_of_range ? joined.out_of_range : part->out_of_range;
  }
  return joined;
}

}  // namespace attncheck::reference
