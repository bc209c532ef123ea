// The hybrid layer. q, k and v are kept in f32 for the linear path, whose feature map would magnify
// a rounding, and are rounded for the softmax path.
#include <cmath>

#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

constexpr float kLinearEpsilon = 1e-6F;

class Hybrid {
 public:
  explicit Hybrid(const Layer& layer)
      : layer_(layer),
        call_(layer.call),
        steps_(call_.steps),
        batch_(layer.x.shape[0]),
        length_(layer.x.shape[1]),
        heads_(layer.weights.array("alpha_router.0.bias").size),
        depth_(layer.x.shape[2] / heads_),
        past_(call_.inputs["past_k"].shape.empty() ? 0 : call_.inputs["past_k"].shape[2]),
        q_(steps_.f32_room({batch_, heads_, length_, depth_})),
        k_(steps_.f32_room({batch_, heads_, past_ + length_, depth_})),
        v_(steps_.f32_room(k_.shape)) {}

  void run() const {
    project_heads();
    const DeviceTensor soft = steps_.f32_room(layer_.x.shape);
    const DeviceTensor linear = steps_.f32_room(layer_.x.shape);
    softmax_path(soft);
    linear_path(linear);

    const DeviceTensor logits = steps_.f32_room({batch_, length_, heads_});
    steps_.project(layer_.x, layer_.weights.array("alpha_router.0.weight"), logits,
                   {.bias = layer_.weights.array("alpha_router.0.bias")});
    const DeviceTensor blend = steps_.operand_room(layer_.x.shape);
    steps_.launch(
        Blend{logits.array, soft.array, linear.array, blend.array, blend.array.size, depth_});
    steps_.project(blend, layer_.weights.array("o_proj.weight"), layer_.out,
                   {.residual = layer_.residual});
  }

 private:
  Strided after_past(const DeviceTensor& cache) const {
    return skip(as_heads(cache), past_ * depth_);
  }

  void copy_tokens(const Strided& from, const Strided& to, int64_t tokens) const {
    steps_.launch(Copy{.from = from,
                       .to = to,
                       .outer = batch_,
                       .inner = heads_,
                       .rows = tokens,
                       .columns = depth_});
  }

  void rotate(const Strided& from, const Strided& to) const {
    steps_.launch(Rope{.x = from,
                       .out = to,
                       .batch = batch_,
                       .heads = heads_,
                       .length = length_,
                       .depth = depth_,
                       .rotary = depth_,
                       .position_offset = past_,
                       .base = call_.params.real("rope_base")});
  }

  void project_heads() const {
    const DeviceTensor projected = steps_.f32_room(layer_.x.shape);
    const auto project = [&](const std::string& weight) {
      steps_.project(layer_.x, layer_.weights.array(weight), projected);
      return split_heads(projected, heads_);
    };
    rotate(project("q_proj.weight"), as_heads(q_));
    rotate(project("k_proj.weight"), after_past(k_));
    copy_tokens(project("v_proj.weight"), after_past(v_), length_);
    if (past_ > 0) {
      copy_tokens(as_heads(call_.inputs["past_k"]), as_heads(k_), past_);
      copy_tokens(as_heads(call_.inputs["past_v"]), as_heads(v_), past_);
    }
  }

  // Fills the output `name` if there is one, and returns the cache as an operand.
  DeviceTensor present(const std::string& name, const DeviceTensor& cache) const {
    const DeviceTensor& output = call_.outputs[name];
    if (output.shape.empty()) {
      return steps_.as_operand(cache);
    }
    steps_.copy(cache.array, output.array);
    return output.array.dtype == steps_.operand() ? output : cache;
  }

  Attention over_visible_keys(const DeviceTensor& q, const DeviceTensor& k, const DeviceTensor& v,
                              const DeviceTensor& out) const {
    return {.q = as_heads(q),
            .k = as_heads(k),
            .v = as_heads(v),
            .out = split_heads(out, heads_),
            .batch = batch_,
            .kv_heads = heads_,
            .queries = length_,
            .keys = past_ + length_,
            .depth = depth_,
            .value_depth = depth_,
            .mask = per_score(call_.inputs["mask"]),
            .window_right = call_.params.flag("causal") ? 0 : kNoWindow,
            .bottom_right = true};
  }

  void softmax_path(const DeviceTensor& out) const {
    const DeviceTensor q = steps_.as_operand(q_);
    const DeviceTensor k = present("present_k", k_);
    const DeviceTensor v = present("present_v", v_);
    Attention attention = over_visible_keys(q, k, v, out);
    attention.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(depth_)));
    attention.softcap = static_cast<float>(call_.params.real("softcap"));
    steps_.attend(attention);
  }

  void linear_path(const DeviceTensor& out) const {
    const bool only_visible = call_.params.word("linear_scope") == "visible";
    if (only_visible && call_.inputs.array("mask").data != nullptr) {
      Attention attention = over_visible_keys(q_, k_, v_, out);
      attention.linear_weights = true;
      attention.epsilon = kLinearEpsilon;
      steps_.attend(attention);
      return;
    }
    Linear linear{.q = as_heads(q_),
                  .k = as_heads(k_),
                  .v = as_heads(v_),
                  .out = split_heads(out, heads_),
                  .batch = batch_,
                  .heads = heads_,
                  .queries = length_,
                  .keys = past_ + length_,
                  .depth = depth_,
                  .value_depth = depth_,
                  .causal = only_visible && call_.params.flag("causal"),
                  .normalize = Normalize::epsilon,
                  .epsilon = kLinearEpsilon};
    if (linear.causal && past_ > 0) {
      continue_from_past(linear);
    } else {
      steps_.attend_linearly(linear);
    }
  }

  // Every query sees the whole past, so the past's sums are the initial state.
  void continue_from_past(Linear linear) const {
    const DeviceTensor s = steps_.f32_room({batch_, heads_, depth_, depth_});
    const DeviceTensor z = steps_.f32_room({batch_, heads_, 1, depth_});
    Linear past = linear;
    past.causal = false;
    past.queries = 0;
    past.keys = past_;
    past.final_s = as_heads(s);
    past.final_z = as_heads(z);
    steps_.attend_linearly(past);

    linear.k = after_past(k_);
    linear.v = after_past(v_);
    linear.keys = length_;
    linear.state_s = past.final_s;
    linear.state_z = past.final_z;
    steps_.attend_linearly(linear);
  }

  const Layer& layer_;
  const Call& call_;
  const Steps& steps_;
  int64_t batch_;
  int64_t length_;
  int64_t heads_;
  int64_t depth_;
  int64_t past_;
  DeviceTensor q_;
  DeviceTensor k_;  // the past, then the new tokens
  DeviceTensor v_;
};

}  // namespace

void run_hybrid(const Layer& layer) {
  Hybrid(layer).run();
}

void hybrid(const Call& call) {
  run_hybrid(whole(call));
}

}  // namespace attncheck::cuda
