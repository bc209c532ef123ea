#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

// What cp.async moves at once.
constexpr int64_t kCopiedBytes = 16;

bool delta_suits_tensor_cores(const GatedDelta& p) {
  const DType dtype = p.out.dtype;
  const auto has_aligned_rows = [&](const Array& x, int64_t width) {
    return x.dtype == dtype && width * byte_size(dtype) % kCopiedBytes == 0 &&
           reinterpret_cast<uintptr_t>(x.data) % kCopiedBytes == 0;
  };
  return dtype != DType::f32 && p.final_s.dtype == DType::f32 && p.depth <= kWidestMmaHead &&
         has_aligned_rows(p.q, p.depth) && has_aligned_rows(p.k, p.depth) &&
         has_aligned_rows(p.v, p.value_depth);
}

void run_delta_plainly(const Steps& steps, GatedDelta p) {
  const DeviceTensor updates = steps.f32_room({p.readers > p.group ? p.v.size : 0});
  const DeviceTensor states = steps.f32_room({p.heads, p.chunks + 1, p.depth, p.value_depth});
  p.updates = p.readers > p.group ? updates.array : p.v;
  p.states = states.array;
  steps.launch(p);
}

void run_delta_on_tensor_cores(const Steps& steps, GatedDelta p) {
  DeviceTensor wide_state;
  if (p.state_s.dtype != DType::f32) {
    wide_state = steps.f32_room({p.state_s.size});
    steps.copy(p.state_s, wide_state.array);
    p.state_s = wide_state.array;
  }
  const DType dtype = p.out.dtype;
  const int64_t records = p.heads * p.chunks;
  const DeviceTensor queries = steps.room(dtype, {p.q.size});
  const DeviceTensor keys = steps.room(dtype, {key_planes(p.readers > p.group), p.k.size});
  const DeviceTensor mixers =
      steps.room(dtype, {records, p.group + kInverseParts, p.chunk, p.chunk});
  const DeviceTensor factors = steps.f32_room({records, p.chunk + p.depth});
  steps.launch(MmaDelta{p, queries.array, keys.array, mixers.array, factors.array});
}

}  // namespace

void gated_delta(const Call& call) {
  const Steps& steps = call.steps;
  const Shape& k = call.inputs["k"].shape;
  const bool corrects = !call.inputs["beta"].shape.empty();
  const int64_t group = call.inputs["q"].shape[1] / k[1];
  GatedDelta p{.q = call.inputs.array("q"),
               .k = call.inputs.array("k"),
               .v = call.inputs.array("v"),
               .log_decay = call.inputs.array("log_decay"),
               .beta = call.inputs.array("beta"),
               .state_s = call.inputs.array("state_s"),
               .out = call.outputs.array("out"),
               .final_s = call.outputs.array("final_s"),
               .heads = k[0] * k[1],
               .group = group,
               .readers = group + (corrects ? 1 : 0),
               .length = k[2],
               .depth = k[3],
               .value_depth = call.inputs["v"].shape[3],
               .gates = call.inputs["log_decay"].shape.size() == 4 ? k[3] : 1,
               .scale = static_cast<float>(call.params.real("scale"))};
  const bool on_tensor_cores = delta_suits_tensor_cores(p);
  p.chunk = on_tensor_cores ? mma_chunk(p.depth) : kTile;
  p.chunks = ceil_div(p.length, p.chunk);

  const int64_t factor_count = p.heads * p.length * p.gates;
  const DeviceTensor decays = steps.f32_room({factor_count});
  const DeviceTensor from_start = steps.f32_room({factor_count});
  const DeviceTensor to_end = steps.f32_room({factor_count});
  const int64_t weighers = on_tensor_cores && p.gates == 1 ? 0 : p.readers;
  const DeviceTensor weights = steps.f32_room({p.heads, weighers, p.length, p.chunk});
  p.decays = decays.array;
  p.from_start = from_start.array;
  p.to_end = to_end.array;
  p.weights = weights.array;
  if (on_tensor_cores) {
    run_delta_on_tensor_cores(steps, p);
  } else {
    run_delta_plainly(steps, p);
  }
}

}  // namespace attncheck::cuda
