#include "optimized/cuda/steps.h"

#include <algorithm>

namespace attncheck::cuda {
namespace {

// About two blocks for each multiprocessor of an H100. Reading the real count would make the bits
// of a result depend on the GPU.
constexpr int64_t kBlocksWanted = 256;

// Below this, the partial results cost more traffic than the parallelism is worth.
constexpr int64_t kFewestKeysPerSplit = 512;

// The batch size plays no part, so that an item gets the same bits alone as in a batch.
int64_t keys_per_split(const Attention& a) {
  if (a.linear_weights || a.queries * a.group > kTile) {
    return kNoWindow;
  }
  // Here `keys` is the length of the batch's longest sequence.
  if (a.pages.slots > 0) {
    return kFewestKeysPerSplit;
  }
  const int64_t wanted =
      std::min(ceil_div(kBlocksWanted, a.kv_heads), a.keys / kFewestKeysPerSplit);
  return wanted < 2 ? kNoWindow : ceil_div(a.keys, wanted * kTile) * kTile;
}

}  // namespace

Strided as_rows(const Array& array, int64_t width) {
  return {.array = array, .row = width};
}

Strided as_grid(const Array& array, int64_t inner, int64_t rows, int64_t columns) {
  return {array, inner * rows * columns, rows * columns, columns};
}

Strided as_heads(const DeviceTensor& tensor) {
  if (tensor.heads_inside) {
    const int64_t slot = tensor.shape[1] * tensor.shape[3];
    return {tensor.array, tensor.shape[2] * slot, tensor.shape[3], slot};
  }
  return as_grid(tensor.array, tensor.shape[1], tensor.shape[2], tensor.shape[3]);
}

Strided split_heads(const DeviceTensor& tensor, int64_t heads) {
  const int64_t channels = tensor.shape[2];
  return {tensor.array, tensor.shape[1] * channels, channels / heads, channels};
}

Array skip(const Array& array, int64_t count) {
  if (array.data == nullptr) {
    return array;
  }
  return {array.data + count * byte_size(array.dtype), array.size - count, array.dtype};
}

Strided skip(Strided strided, int64_t count) {
  strided.array = skip(strided.array, count);
  return strided;
}

PerScore per_score(const DeviceTensor& tensor) {
  Shape shape = tensor.shape;
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  const Shape strides = row_major_strides(shape);
  const auto stride = [&](int axis) { return shape[axis] == 1 ? 0 : strides[axis]; };
  return {tensor.array, stride(0), stride(1), stride(2), stride(3)};
}

void Steps::copy(const Array& from, const Array& to) const {
  launch(Copy{.from = {from}, .to = {to}, .rows = 1, .columns = from.size});
}

DeviceTensor Steps::as_operand(const DeviceTensor& x) const {
  if (x.array.dtype == operand_ || operand_ == DType::f32) {
    return x;
  }
  DeviceTensor rounded = operand_room(x.shape);
  copy(x.array, rounded.array);
  return rounded;
}

void Steps::project(const DeviceTensor& x, const Array& weight, const DeviceTensor& out,
                    const Projection& options) const {
  const int64_t depth = x.shape.back();
  const int64_t columns = out.shape.back();
  launch(Product{.a = as_rows(x.array, depth),
                 .b = as_rows(weight, options.weight_sum == Sum::over_columns ? depth : columns),
                 .out = as_rows(out.array, columns),
                 .residual = as_rows(options.residual, columns),
                 .bias = options.bias,
                 .rows = x.array.size / depth,
                 .columns = columns,
                 .depth = depth,
                 .b_sum = options.weight_sum,
                 .operand = operand_});
}

void Steps::rms_norm(const DeviceTensor& x, const Array& weight, double epsilon,
                     const Array& out) const {
  launch(Norm{.x = x.array,
              .weight = weight,
              .out = out,
              .rows = x.array.size / x.shape.back(),
              .channels = x.shape.back(),
              .epsilon = static_cast<float>(epsilon)});
}

void Steps::layer_norm(const DeviceTensor& x, const Array& weight, const Array& bias,
                       const Array& out) const {
  constexpr float kLayerNormEpsilon = 1e-5F;
  launch(Norm{.x = x.array,
              .weight = weight,
              .bias = bias,
              .out = out,
              .rows = x.array.size / x.shape.back(),
              .channels = x.shape.back(),
              .epsilon = kLayerNormEpsilon,
              .centered = true});
}

void Steps::attend(Attention attention) const {
  attention.keys_per_split = keys_per_split(attention);
  if (attention.keys <= attention.keys_per_split) {
    launch(attention);
    return;
  }
  attention.splits = ceil_div(attention.keys, attention.keys_per_split);
  const int64_t rows = attention.batch * attention.kv_heads * attention.group * attention.queries;
  const DeviceTensor out = f32_room({rows, attention.splits, attention.value_depth});
  const DeviceTensor stats = f32_room({rows, attention.splits, 2});
  attention.split_out = out.array;
  attention.split_stats = stats.array;
  launch(attention);
  launch(MergeSplits{attention});
}

void Steps::attend_linearly(Linear linear) const {
  // f16 has too little range for features, which reach 1e-38, and for the sums over many tokens.
  linear.operand = operand_ == DType::bf16 ? DType::bf16 : DType::f32;
  const int64_t heads = linear.batch * linear.heads;
  DeviceTensor final_s;
  DeviceTensor final_z;
  if (linear.final_s.array.data == nullptr) {
    final_s = f32_room({heads, linear.depth, linear.value_depth});
    final_z = f32_room({heads, linear.depth});
    linear.final_s = as_grid(final_s.array, linear.heads, linear.depth, linear.value_depth);
    linear.final_z = as_grid(final_z.array, linear.heads, 1, linear.depth);
  }
  const int64_t records = linear.causal ? heads * ceil_div(linear.keys, kTile) : 0;
  const DeviceTensor chunk_s =
      allocate(device_, linear.operand, {records, linear.depth, linear.value_depth});
  const DeviceTensor chunk_z = f32_room({records, linear.depth});
  linear.chunk_s = chunk_s.array;
  linear.chunk_z = chunk_z.array;
  launch(LinearStates{linear});
  launch(LinearOutputs{linear});
}

}  // namespace attncheck::cuda
