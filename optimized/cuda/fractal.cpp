#include <cmath>
#include <numbers>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

FeatureMap level_features(const Named& weights, int64_t level) {
  const double offset = std::pow(std::numbers::phi, -2.0 * static_cast<double>(level));
  return {.offset = static_cast<float>(offset),
          .stored_offset = skip(weights.array("level_offsets"), level)};
}

}  // namespace

void run_fractal(const Layer& layer) {
  const Call& call = layer.call;
  const Steps& steps = call.steps;
  const Shape& shape = layer.x.shape;
  const int64_t channels = shape[2];
  const int64_t heads = call.params.integer("heads");
  const int64_t depth = channels / heads;
  const int64_t levels = layer.weights.array("level_logits").size;
  const int64_t count = layer.x.array.size;

  DeviceTensor qkv[3];
  for (int64_t i = 0; i < 3; ++i) {
    qkv[i] = steps.f32_room(shape);
    steps.project(
        layer.x, skip(layer.weights.array("w_qkv"), i * channels * channels), qkv[i],
        {.bias = skip(layer.weights.array("b_qkv"), i * channels), .weight_sum = Sum::over_rows});
  }

  const DeviceTensor parts = steps.f32_room({levels * shape[0], shape[1], channels});
  for (int64_t level = 0; level < levels; ++level) {
    const auto state = [&](const Array& array, int64_t rows) {
      return skip(as_grid(array, levels * heads, rows, depth), level * heads * rows * depth);
    };
    steps.attend_linearly({.q = split_heads(qkv[0], heads),
                           .k = split_heads(qkv[1], heads),
                           .v = split_heads(qkv[2], heads),
                           .out = skip(split_heads(parts, heads), level * count),
                           .state_s = state(call.inputs.array("state_s"), depth),
                           .state_z = state(call.inputs.array("state_z"), 1),
                           .final_s = state(call.outputs.array("final_s"), depth),
                           .final_z = state(call.outputs.array("final_z"), 1),
                           .batch = shape[0],
                           .heads = heads,
                           .queries = shape[1],
                           .keys = shape[1],
                           .depth = depth,
                           .value_depth = depth,
                           .features = level_features(layer.weights, level)});
  }

  const DeviceTensor mixed = steps.operand_room(shape);
  steps.launch(
      MixLevels{layer.weights.array("level_logits"), parts.array, mixed.array, levels, count});
  steps.project(mixed, layer.weights.array("w_out"), layer.out,
                {layer.weights.array("b_out"), layer.residual, Sum::over_rows});
}

void fractal(const Call& call) {
  run_fractal(whole(call));
}

}  // namespace attncheck::cuda
