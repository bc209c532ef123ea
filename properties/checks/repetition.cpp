#include "properties/checks/repetition.h"

#include <fmt/core.h>

#include <cstring>

#include "core/hash.h"
#include "judge/score.h"
#include "properties/checks/derived_cases.h"

namespace attncheck {
namespace {

// Repeats that lie 2^16 apart always differ, and others do half of the time.
size_t block_at(int64_t repeat) {
  constexpr int kBits = 16;
  return (mix(0, repeat % (1 << kBits)) + (repeat >> kBits)) % 2;
}

// The number of elements before an axis, and from it on.
std::pair<int64_t, int64_t> split_at(const Shape& shape, int axis) {
  return {element_count({shape.begin(), shape.begin() + axis}),
          element_count({shape.begin() + axis, shape.end()})};
}

Tensor repeated_offsets(const Tensor& offsets, int64_t repeats) {
  const std::vector<double> once = offsets.values();
  std::vector<double> all = {0};
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    const double start = all.back();
    for (size_t i = 1; i < once.size(); ++i) {
      all.push_back(start + once[i]);
    }
  }
  return Tensor::from_values(offsets.dtype(), {std::ssize(all)}, all);
}

// The repeats of both blocks may share a scale.
Contract for_repeats(const Contract& contract) {
  return contract.quantization().has_int8() ? contract.with("block=tensor") : contract;
}

}  // namespace

Repetition::Repetition(const Problem& block, Names dims, int64_t repeats, const Limits& limits)
    : dims_(std::move(dims)), repeats_(repeats) {
  const auto is_repeated = [&](const TensorSpec& spec) {
    return repeated_axis(spec) && spec.role != TensorRole::scale;
  };
  Problem halved = validate(with_new_contents(block, limits, is_repeated).to_case());
  // A kernel's own scales follow the larger block.
  halved.uncut_inputs = std::make_shared<TensorMap>(block.inputs);
  blocks_ = {Subject::derive(block.to_case()),
             std::make_shared<Expectation>(halved, /*digits50_work=*/0)};
}

Dims Repetition::dims_after(const Problem& block, const Names& dims, int64_t repeats) {
  Dims sizes = block.dims;
  for (auto& [name, size] : sizes) {
    size *= contains(dims, name) ? repeats : 1;
  }
  return sizes;
}

std::optional<int> Repetition::repeated_axis(const TensorSpec& spec) const {
  for (int axis = 0; axis < std::ssize(spec.axes); ++axis) {
    if (contains(dims_, spec.axes[axis]) && !(spec.broadcasts && spec.shape[axis] == 1)) {
      return axis;
    }
  }
  return std::nullopt;
}

double Repetition::bytes() const {
  const Problem& block = blocks_[0]->problem();
  double total = 0;
  for (const auto* specs : {&block.input_specs, &block.output_specs}) {
    for (const TensorSpec& spec : *specs) {
      total += static_cast<double>(element_count(spec.shape) * byte_size(spec.dtype)) *
               static_cast<double>(repeated_axis(spec) ? repeats_ : 1);
    }
  }
  return total;
}

Tensor Repetition::repeated(const TensorSpec& spec, int axis) const {
  const std::array parts = {blocks_[0]->problem().input(spec.name).contiguous(),
                            blocks_[1]->problem().input(spec.name).contiguous()};
  Shape shape = spec.shape;
  shape[axis] *= repeats_;
  Tensor whole = Tensor::zeros(spec.dtype, shape);
  const auto [outer, inner] = split_at(spec.shape, axis);
  const int64_t bytes = inner * byte_size(spec.dtype);
  for (int64_t line = 0; line < outer; ++line) {
    for (int64_t repeat = 0; repeat < repeats_; ++repeat) {
      std::memcpy(whole.data() + (line * repeats_ + repeat) * bytes,
                  parts[block_at(repeat)].data() + line * bytes, bytes);
    }
  }
  return whole;
}

Problem Repetition::build() const {
  const Problem& block = blocks_[0]->problem();
  Case big = block.to_case();
  for (const TensorSpec& spec : block.input_specs) {
    if (const auto axis = repeated_axis(spec)) {
      big.inputs[spec.name] = repeated(spec, *axis);
    } else if (spec.axis_of("N+1") && contains(dims_, "N")) {
      big.inputs[spec.name] = repeated_offsets(block.input(spec.name), repeats_);
    }
  }
  return validate(big);
}

void Repetition::expect_right(Trial& trial, const TensorMap& got, const std::string& when) const {
  for (const auto& block : blocks_) {
    if (block->allowances(for_repeats(trial.contract())).out_of_range) {
      return;
    }
  }
  for (const TensorSpec& spec : blocks_[0]->problem().output_specs) {
    if (got.contains(spec.name) && repeated_axis(spec)) {
      expect_output_right(trial, spec, got.at(spec.name), when);
    }
  }
}

void Repetition::expect_output_right(Trial& trial, const TensorSpec& spec, const Tensor& got,
                                     const std::string& when) const {
  const auto [outer, inner] = split_at(spec.shape, *repeated_axis(spec));
  const Contract contract = for_repeats(trial.contract());
  const Tensor pieces = got.reshape({outer * repeats_, inner});
  const int64_t bytes = inner * byte_size(got.dtype());
  const std::array answers = {blocks_[0]->outputs().at(spec.name).values(),
                              blocks_[1]->outputs().at(spec.name).values()};
  for (int64_t line = 0; line < outer; ++line) {
    // Most kernels give each repeat the same bits, which need judging only once.
    std::array<const std::byte*, 2> judged = {};
    for (int64_t repeat = 0; repeat < repeats_; ++repeat) {
      const size_t block = block_at(repeat);
      const int64_t piece = line * repeats_ + repeat;
      const std::byte* first = pieces.data() + piece * bytes;
      if (judged[block] != nullptr && std::memcmp(judged[block], first, bytes) == 0) {
        continue;
      }
      judged[block] = first;
      const reference::Allowance& allowance =
          blocks_[block]->allowances(contract).outputs.at(spec.name);
      const std::vector<double> values = pieces.select(0, piece).values();
      for (int64_t i = 0; i < inner; ++i) {
        const double answer = answers[block][line * inner + i];
        const double budget = slack(allowance, line * inner + i);
        if (!std::isfinite(budget)) {
          continue;
        }
        trial.note_compared();
        if (error_share(values[i], answer, budget) > 1) {
          throw Violation(fmt::format("{}, {}{} is {:.9g}, expected {:.9g} ± {:.2g}", when,
                                      spec.name, to_string(unravel(piece * inner + i, got.shape())),
                                      values[i], answer, budget));
        }
      }
    }
  }
}

}  // namespace attncheck
