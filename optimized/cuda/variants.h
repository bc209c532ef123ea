// Each variant as a series of launches.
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

void softmax(const Call& call);
void linear(const Call& call);
void gated_delta(const Call& call);
void rope(const Call& call);
void axial_contract(const Call& call);
void rmsnorm(const Call& call);
void swiglu(const Call& call);
void fractal(const Call& call);
void hybrid(const Call& call);
void transformer_layer(const Call& call);
void axial(const Call& call);

Attention attention_of(const Call& call);
Linear linear_of(const Call& call);
void softmax_backward(const Call& call);
void linear_backward(const Call& call);

// A layer nested in another. Its context (states, mask, past) and its further outputs, if any, come
// from `call`. `residual` is added to `out`, and may be absent.
struct Layer {
  const Call& call;
  Named weights;
  const DeviceTensor& x;
  const DeviceTensor& out;
  Array residual;
};

void run_swiglu(const Layer& layer);
void run_fractal(const Layer& layer);
void run_hybrid(const Layer& layer);

}  // namespace attncheck::cuda
