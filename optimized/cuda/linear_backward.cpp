#include <list>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {

// With a, b the features, w = [v 1], and g the gradient of the sums [numerators denominator], each
// gradient is itself linear attention without features or division:
//   grad.a = (g, w, b) forward in time    grad.b = (w, g, a) and grad.w = (b, a, g) backward
void linear_backward(const Call& call) {
  const Steps steps = call.steps.in_f32();
  const Linear p = linear_of(call);
  const int64_t width = p.value_depth + 1;
  std::list<DeviceTensor> rooms;
  const auto room = [&](int64_t rows, int64_t columns) {
    return rooms.emplace_back(steps.f32_room({p.batch, p.heads, rows, columns})).array;
  };
  LinearGradients g{.forward = p,
                    .grad_out = call.inputs.array("grad_out"),
                    .a = {room(p.keys, p.depth), room(p.keys, p.depth)},
                    .b = {room(p.keys, p.depth), room(p.keys, p.depth)},
                    .w = {room(p.keys, width), room(p.keys, width)},
                    .grad_sums = {room(p.keys, width), room(p.keys, width)},
                    .state = room(p.depth, width),
                    .state_transposed = room(width, p.depth),
                    .sums = room(p.keys, width),
                    .grad_a = room(p.keys, p.depth),
                    .grad_b = room(p.keys, p.depth),
                    .grad_w = room(p.keys, width),
                    .grad_state = room(p.depth, width),
                    .grad_q = call.outputs.array("grad.q"),
                    .grad_k = call.outputs.array("grad.k"),
                    .grad_v = call.outputs.array("grad.v"),
                    .grad_state_s = call.outputs.array("grad.state_s"),
                    .grad_state_z = call.outputs.array("grad.state_z")};
  const auto scan = [&](const Array& q, const Array& k, const Array& v, int64_t depth,
                        int64_t columns, const Array& state, const Array& out,
                        const Array& final_state) {
    steps.attend_linearly({.q = as_grid(q, p.heads, p.keys, depth),
                           .k = as_grid(k, p.heads, p.keys, depth),
                           .v = as_grid(v, p.heads, p.keys, columns),
                           .out = as_grid(out, p.heads, p.keys, columns),
                           .state_s = as_grid(state, p.heads, depth, columns),
                           .final_s = as_grid(final_state, p.heads, depth, columns),
                           .final_z = as_grid(room(1, depth), p.heads, 1, depth),
                           .batch = p.batch,
                           .heads = p.heads,
                           .queries = p.keys,
                           .keys = p.keys,
                           .depth = depth,
                           .value_depth = columns,
                           .features = {.elu1 = false},
                           .causal = p.causal,
                           .normalize = Normalize::none});
  };
  const auto launch = [&](LinearGradients::Step step) {
    g.step = step;
    steps.launch(g);
  };
  launch(LinearGradients::Step::operands);
  scan(g.a.forward, g.b.forward, g.w.forward, p.depth, width, g.state, g.sums, {});
  launch(LinearGradients::Step::division);
  scan(g.grad_sums.forward, g.w.forward, g.b.forward, width, p.depth, g.state_transposed, g.grad_a,
       {});
  scan(g.w.backward, g.grad_sums.backward, g.a.backward, width, p.depth, {}, g.grad_b, {});
  scan(g.b.backward, g.a.backward, g.grad_sums.backward, p.depth, width, {}, g.grad_w,
       g.grad_state);
  launch(LinearGradients::Step::inputs);
}

}  // namespace attncheck::cuda
