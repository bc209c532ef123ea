// The steps that the variants are composed of, and views that lay tensors out for them.
#pragma once

#include "optimized/cuda/forward.h"

namespace attncheck::cuda {

// Rows of `width` elements, as one matrix.
Strided as_rows(const Array& array, int64_t width);

// The same elements, as [outer,inner,rows,columns].
Strided as_grid(const Array& array, int64_t inner, int64_t rows, int64_t columns);

// [B,H,L,D]
Strided as_heads(const DeviceTensor& tensor);

// [B,L,H·D], seen as [B,H,L,D].
Strided split_heads(const DeviceTensor& tensor, int64_t heads);

// Drops the first `count` elements. An absent array stays absent.
Array skip(const Array& array, int64_t count);
Strided skip(Strided strided, int64_t count);

// Broadcast to [B,H,Lq,Lk]. The tensor may be absent.
PerScore per_score(const DeviceTensor& tensor);

// How a projection differs from linear(x, weight).
struct Projection {
  Array bias;
  Array residual;
  Sum weight_sum = Sum::over_columns;
};

class Steps {
 public:
  Steps(Device& device, DType operand) : device_(device), operand_(operand) {}

  void launch(const Operation& operation) const { device_.launch(operation); }

  // What the operands of matrix products are rounded to.
  DType operand() const { return operand_; }

  Steps in_f32() const { return {device_, DType::f32}; }

  DeviceTensor room(DType dtype, const Shape& shape) const {
    return allocate(device_, dtype, shape);
  }
  // Room for a tensor that only matrix products will read.
  DeviceTensor operand_room(const Shape& shape) const { return room(operand_, shape); }
  DeviceTensor f32_room(const Shape& shape) const { return room(DType::f32, shape); }

  void copy(const Array& from, const Array& to) const;

  // Shares the memory if `x` already has the operand type.
  DeviceTensor as_operand(const DeviceTensor& x) const;

  // These work along the last axis. Weights and biases may be absent.
  void project(const DeviceTensor& x, const Array& weight, const DeviceTensor& out,
               const Projection& options = {}) const;
  void rms_norm(const DeviceTensor& x, const Array& weight, double epsilon, const Array& out) const;
  void layer_norm(const DeviceTensor& x, const Array& weight, const Array& bias,
                  const Array& out) const;

  // Splits the keys among blocks when there are few queries.
  void attend(Attention attention) const;

  // `final_s` and `final_z` may be absent.
  void attend_linearly(Linear linear) const;

 private:
  Device& device_;
  DType operand_;
};

}  // namespace attncheck::cuda
