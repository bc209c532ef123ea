#include <fmt/core.h>

#include <cmath>

#include "optimized/cuda/lines.h"

namespace attncheck::cuda {
namespace {

// From this length on, a line fills the 16 rows that one warp of attention works on.
constexpr int64_t kShortestFusedLine = 16;

// One axis of one layer, whose weights have the number `index`.
class AxisStep {
 public:
  AxisStep(const Call& call, int64_t axis, int64_t index)
      : call_(call),
        steps_(call.steps),
        lines_(call, axis),
        index_(index),
        per_line_(call.params.flag("per_line")),
        softmax_(call.params.word("gate") == "softmax"),
        scale_(static_cast<float>(1 / std::sqrt(static_cast<double>(lines_.channels)))) {}

  void run(const DeviceTensor& h, const DeviceTensor& out) const {
    const DeviceTensor features = per_line_ ? h : pool(h);
    const DeviceTensor q = project(features, "q");
    const DeviceTensor k = project(features, "k");
    if (per_line_ && softmax_ && lines_.length >= kShortestFusedLine) {
      attend(q, k, h, out);
    } else {
      gate_and_contract(score(q, k), h, out);
    }
  }

 private:
  Array weight(const std::string& name) const {
    return call_.inputs.array(fmt::format("{}.{}", name, index_));
  }

  DeviceTensor pool(const DeviceTensor& h) const {
    DeviceTensor pooled = steps_.operand_room({lines_.items, lines_.length, lines_.channels});
    steps_.launch(Pool{h.array, pooled.array, lines_.presence, lines_.items, lines_.channels,
                       call_.params.word("pooling") == "all"});
    return pooled;
  }

  DeviceTensor project(const DeviceTensor& features, const std::string& name) const {
    constexpr double kQkNormEpsilon = 1e-6;
    const Array matrix = call_.inputs.array(fmt::format("{}.{}.weight", name, index_));
    DeviceTensor result = steps_.operand_room(features.shape);
    if (call_.params.flag("qk_norm")) {
      const DeviceTensor raw = steps_.f32_room(features.shape);
      steps_.project(features, matrix, raw);
      steps_.rms_norm(raw, {}, kQkNormEpsilon, result.array);
    } else {
      steps_.project(features, matrix, result);
    }
    return result;
  }

  // Per line and with the softmax gate, the step is attention whose values are h itself.
  void attend(const DeviceTensor& q, const DeviceTensor& k, const DeviceTensor& h,
              const DeviceTensor& out) const {
    const int64_t length = lines_.length;
    const DeviceTensor bias = steps_.f32_room({length, length});
    steps_.launch(Gate{
        .bias = weight("bias"), .gamma = weight("gamma"), .kernel = bias.array, .length = length});
    steps_.attend({.q = lines_.of(q.array),
                   .k = lines_.of(k.array),
                   .v = lines_.of(h.array),
                   .out = lines_.of(out.array),
                   .batch = lines_.outer,
                   .kv_heads = lines_.inner,
                   .queries = length,
                   .keys = length,
                   .depth = lines_.channels,
                   .value_depth = lines_.channels,
                   .mask = {lines_.presence.valid, length * lines_.inner, 1, 0, lines_.inner},
                   .bias = per_score(bias),
                   .mask_period = lines_.presence.outer,
                   .scale = scale_});
  }

  // [outer,inner,length,length] per line, else [items,1,length,length].
  DeviceTensor score(const DeviceTensor& q, const DeviceTensor& k) const {
    const int64_t length = lines_.length;
    const auto rows_of = [&](const DeviceTensor& x) {
      return per_line_ ? lines_.of(x.array) : as_grid(x.array, 1, length, lines_.channels);
    };
    DeviceTensor scores = steps_.f32_room(
        {per_line_ ? lines_.outer : lines_.items, per_line_ ? lines_.inner : 1, length, length});
    steps_.launch(Product{.a = rows_of(q),
                          .b = rows_of(k),
                          .out = as_heads(scores),
                          .outer = scores.shape[0],
                          .inner = scores.shape[1],
                          .rows = length,
                          .columns = length,
                          .depth = lines_.channels,
                          .operand = steps_.operand()});
    return scores;
  }

  void gate_and_contract(const DeviceTensor& scores, const DeviceTensor& h,
                         const DeviceTensor& out) const {
    Gate gate = lines_.gate(as_heads(scores));
    gate.bias = weight("bias");
    gate.gamma = weight("gamma");
    gate.scale = scale_;
    gate.kind = softmax_ ? Gate::Kind::softmax : Gate::Kind::leaky_relu;
    // Pooled scores give each line a kernel of its own only if the lines differ in present cells.
    const bool shared = !per_line_ && !lines_.sparse();
    if (shared) {
      gate.outer = lines_.items;
      gate.inner = 1;
    } else if (!per_line_) {
      gate.scores.inner = 0;
      gate.scores_repeat = lines_.presence.outer;
    }
    const DeviceTensor kernel =
        steps_.operand_room({gate.outer, gate.inner, lines_.length, lines_.length});
    const DeviceTensor divisors = divisor_room(steps_, lines_);
    gate.kernel = kernel.array;
    gate.divisors = divisors.array;
    steps_.launch(gate);

    Strided kernels = as_heads(kernel);
    kernels.inner = shared ? 0 : kernels.inner;
    contract(steps_, lines_, kernels, shared ? lines_.presence.outer : 1, divisors.array, h.array,
             out.array);
  }

  const Call& call_;
  const Steps& steps_;
  Lines lines_;
  int64_t index_;
  bool per_line_;
  bool softmax_;
  float scale_;
};

class AxialBlock {
 public:
  explicit AxialBlock(const Call& call)
      : call_(call),
        steps_(call.steps),
        shape_(call.inputs["x"].shape),
        channels_(shape_.back()),
        times_(call.params.flag("time") ? shape_[1] : 1),
        cells_(product(shape_, call.params.flag("time") ? 2 : 1, std::ssize(shape_) - 1)),
        valid_(call.inputs.array("valid")) {}

  void run() const {
    const int64_t layers = call_.params.integer("layers");
    const bool mixes = call_.params.word("mixer") != "none";
    DeviceTensor x = call_.inputs["x"];
    if (valid_.data != nullptr) {
      x = steps_.operand_room(shape_);  // which is x's own type, or f32
      copy_present(by_time(call_.inputs.array("x")), {}, by_time(x.array));
    }
    for (int64_t layer = 0; layer < layers; ++layer) {
      const bool last = layer == layers - 1;
      x = attend_axes(x, layer, last && !mixes ? call_.outputs["out"] : steps_.f32_room(shape_));
      if (mixes) {
        x = mix_times(x, layer, last ? call_.outputs["out"] : steps_.f32_room(shape_));
      }
    }
  }

 private:
  // Both are seen as [B,T,cells,C]. The second is stored as [B,cells,T,C].
  Strided by_time(const Array& x) const { return as_grid(x, times_, cells_, channels_); }
  Strided by_cell(const Array& x) const {
    return {x, cells_ * times_ * channels_, channels_, times_ * channels_};
  }

  void copy_present(const Strided& from, const Strided& addend, const Strided& to) const {
    steps_.launch(Copy{from, addend, to, valid_, shape_[0], times_, cells_, channels_});
  }

  // Pooling sums h, and a sum's terms may not be rounded.
  DeviceTensor hidden_room() const {
    return call_.params.flag("per_line") ? steps_.operand_room(shape_) : steps_.f32_room(shape_);
  }

  void normalize(const DeviceTensor& x, const std::string& prefix, const DeviceTensor& out) const {
    if (call_.params.flag("norm")) {
      const Named norm = call_.inputs.under(prefix);
      steps_.layer_norm(x, norm.array("weight"), norm.array("bias"), out.array);
    } else {
      steps_.copy(x.array, out.array);
    }
  }

  DeviceTensor attend_axes(const DeviceTensor& x, int64_t layer, DeviceTensor out) const {
    DeviceTensor h = hidden_room();
    DeviceTensor next = hidden_room();
    normalize(x, fmt::format("norms.{}.", layer), h);
    const std::vector<int64_t> axes = call_.params.integers("axes");
    int64_t index = layer * std::ssize(axes);
    for (const int64_t axis : axes) {
      AxisStep(call_, axis, index++).run(h, next);
      std::swap(h, next);
    }
    const Named weights = call_.inputs.under(fmt::format("out.{}.", layer));
    steps_.project(h, weights.array("weight"), out,
                   {weights.array("bias"), call_.params.flag("residual") ? x.array : Array{}});
    if (valid_.data != nullptr) {
      copy_present(by_time(out.array), {}, by_time(out.array));
    }
    return out;
  }

  DeviceTensor mix_times(const DeviceTensor& x, int64_t layer, DeviceTensor out) const {
    const Shape sequences = {shape_[0] * cells_, times_, channels_};
    const DeviceTensor moved = steps_.f32_room(sequences);
    const DeviceTensor normed = steps_.operand_room(sequences);
    const DeviceTensor mixed = steps_.f32_room(sequences);
    copy_present(by_time(x.array), {}, by_cell(moved.array));
    normalize(moved, fmt::format("time_norms.{}.", layer), normed);

    const DeviceTensors nothing;
    const Params params = call_.params.nested("mixer_params");
    const Call without_context{steps_, params, Named(nothing), Named(nothing)};
    const auto mixer = call_.params.word("mixer") == "fractal" ? run_fractal : run_hybrid;
    mixer({without_context, call_.inputs.under(fmt::format("mixers.{}.", layer)), normed, mixed});
    copy_present(by_cell(mixed.array), by_time(x.array), by_time(out.array));
    return out;
  }

  const Call& call_;
  const Steps& steps_;
  Shape shape_;
  int64_t channels_;
  int64_t times_;
  int64_t cells_;
  Array valid_;
};

}  // namespace

void axial(const Call& call) {
  AxialBlock(call).run();
}

}  // namespace attncheck::cuda
