// Each variant as a series of launches. A tensor between two steps is f32, unless only matrix
// products read it.
#pragma once

#include <string>
#include <utility>

#include "optimized/cuda/steps.h"

namespace attncheck::cuda {

// The tensors under a prefix, such as one layer's weights. A missing name gives an absent tensor.
class Named {
 public:
  explicit Named(const DeviceTensors& tensors, std::string prefix = "")
      : tensors_(tensors), prefix_(std::move(prefix)) {}

  const DeviceTensor& operator[](const std::string& name) const {
    static const DeviceTensor kAbsent;
    const auto found = tensors_.find(prefix_ + name);
    return found == tensors_.end() ? kAbsent : found->second;
  }

  Array array(const std::string& name) const { return (*this)[name].array; }
  Named under(const std::string& prefix) const { return Named(tensors_, prefix_ + prefix); }

 private:
  const DeviceTensors& tensors_;
  std::string prefix_;
};

struct Call {
  const Steps& steps;
  const Params& params;
  Named inputs;
  Named outputs;
};

#define ATTNCHECK_VARIANT(name) void name(const Call& call);
#include "optimized/cuda/variants.inc"

Attention attention_of(const Call& call);
Linear linear_of(const Call& call);

// Each follows its variant's forward pass, and reads that pass's outputs.
#define ATTNCHECK_VARIANT(name) void name##_backward(const Call& call);
#include "optimized/cuda/backward_variants.inc"

// A layer nested in another. Its context (states, mask, past) and its further outputs, if any, come
// from `call`. `residual` is added to `out`, and may be absent.
struct Layer {
  const Call& call;
  Named weights;
  const DeviceTensor& x;
  const DeviceTensor& out;
  Array residual;
};

inline Layer whole(const Call& call) {
  return {call, call.inputs, call.inputs["x"], call.outputs["out"]};
}

void run_swiglu(const Layer& layer);
void run_fractal(const Layer& layer);
void run_hybrid(const Layer& layer);

inline float real(const Params& params, std::string_view name) {
  return static_cast<float>(params.real(name));
}

}  // namespace attncheck::cuda
