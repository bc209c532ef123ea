// Linear attention's gradients. With a, b the features, w = [v 1], and g the gradient of the sums
// [numerators denominator], each is itself linear attention without features or division:
//   grad.a = (g, w, b) forward in time    grad.b = (w, g, a) and grad.w = (b, a, g) backward
#include <algorithm>
#include <cmath>

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"
#include "optimized/simd/linear.h"

namespace attncheck::simd {
namespace {

// A buffer with a row for each token.
struct Tokens {
  Tokens(int64_t length, int64_t width, float fill = 0)
      : buffer(length, width, fill), rows(Rows::of(buffer, length, width)) {}

  Rows in_order(bool backward) const {
    Rows view = backward && rows.count > 0 ? rows.slice(rows.count - 1, rows.count) : rows;
    view.stride *= backward ? -1 : 1;
    return view;
  }

  int64_t size() const { return rows.count * buffer.stride(); }

  Buffer buffer;
  Rows rows;
};

class LinearGradients {
 public:
  LinearGradients(const Problem& problem, const TensorMap& outputs, int64_t b, int64_t h)
      : problem_(problem), outputs_(outputs), b_(b), h_(h) {}

  void run() const {
    const auto scale = static_cast<float>(options_.scale);
    const Tokens a = features("q", scale);
    const Tokens b = features("k", 1);
    const Tokens w(length_, width_ + 1, 1);
    Rows::of(input("v")).read(w.buffer);
    const Tensor state = initial_state();

    const Tokens g = scan(a, b, w, /*backward=*/false, state.clone());
    differentiate_division(g);
    write("grad.q", "q", scale, scan(g, w, b, /*backward=*/false, state.swap_axes(2, 3).clone()));
    write("grad.k", "k", 1, scan(w, g, a, /*backward=*/true, zero_state(width_ + 1, depth_)));
    const Tensor grad_state = zero_state(depth_, width_ + 1);
    Rows::of(output("grad.v")).write(scan(b, a, g, /*backward=*/true, grad_state).buffer);
    if (problem_.find("state_s") != nullptr) {
      output("grad.state_s").copy_from(head_of(grad_state, 0, 0).slice(1, 0, width_));
    }
    if (problem_.find("state_z") != nullptr) {
      output("grad.state_z").copy_from(head_of(grad_state, 0, 0).select(1, width_));
    }
  }

 private:
  Tensor input(const char* name) const { return head_of(problem_.input(name), b_, h_); }
  Tensor output(const char* name) const { return head_of(outputs_.at(name), b_, h_); }

  static Tensor zero_state(int64_t rows, int64_t columns) {
    return Tensor::zeros(DType::f32, {1, 1, rows, columns});
  }

  Tensor initial_state() const {
    Tensor state = zero_state(depth_, width_ + 1);
    if (problem_.find("state_s") != nullptr) {
      head_of(state, 0, 0).slice(1, 0, width_).copy_from(input("state_s"));
    }
    if (problem_.find("state_z") != nullptr) {
      head_of(state, 0, 0).select(1, width_).copy_from(input("state_z"));
    }
    return state;
  }

  Tokens features(const char* name, float scale) const {
    Tokens x(length_, depth_);
    Rows::of(input(name)).read(x.buffer);
    map_features({options_.elu1, static_cast<float>(options_.offset), scale}, x.buffer.data(),
                 x.size(), x.buffer.data());
    return x;
  }

  // Leaves the final state in `state`.
  Tokens scan(const Tokens& q, const Tokens& k, const Tokens& v, bool backward,
              const Tensor& state) const {
    const LinearOptions plain{
        .elu1 = false, .causal = options_.causal, .normalize = LinearOptions::Normalize::none};
    LinearScan pass(plain, {Level()}, length_, k.rows.width, v.rows.width);
    Tokens out(length_, v.rows.width);
    pass.load({&state}, 0, 0);
    pass.attend(q.in_order(backward), k.in_order(backward), v.in_order(backward),
                out.in_order(backward));
    pass.store({&state}, 0, 0);
    return out;
  }

  float reciprocal_of(float denominator) const {
    switch (options_.normalize) {
      case LinearOptions::Normalize::none:
        return 1;
      case LinearOptions::Normalize::epsilon:
        return 1 / (denominator + static_cast<float>(options_.epsilon));
      default:
        return std::abs(denominator) <= kGuardThreshold
                   ? 0
                   : 1 / (denominator + static_cast<float>(kGuardEpsilon));
    }
  }

  // Replaces the sums by their gradients.
  void differentiate_division(const Tokens& sums) const {
    const Tokens grad_out(length_, width_);
    Rows::of(input(kGradOut)).read(grad_out.buffer);
    const bool divides = options_.normalize != LinearOptions::Normalize::none;
    for (int64_t t = 0; t < length_; ++t) {
      float* row = sums.buffer[t];
      const float factor = reciprocal_of(row[width_]);
      float along = 0;
      for (int64_t channel = 0; channel < width_; ++channel) {
        const float gradient = factor * grad_out.buffer[t][channel];
        along += gradient * row[channel];
        row[channel] = gradient;
      }
      row[width_] = divides ? -factor * along : 0;
    }
  }

  void write(const char* name, const char* of, float scale, const Tokens& gradient) const {
    const Tokens values = features(of, 1);
    for (int64_t i = 0; i < gradient.size(); ++i) {
      // elu1's slope is its value up to 1, and stays there.
      gradient.buffer.data()[i] *=
          scale * (options_.elu1 ? std::min(values.buffer.data()[i], 1.0F) : 1);
    }
    Rows::of(output(name)).write(gradient.buffer);
  }

  const Problem& problem_;
  const TensorMap& outputs_;
  int64_t b_;
  int64_t h_;
  LinearOptions options_ = LinearOptions::from(problem_.params);
  int64_t length_ = problem_.dim("L");
  int64_t depth_ = problem_.dim("D");
  int64_t width_ = problem_.dim("Dv");
};

}  // namespace

void run_linear_backward(const Problem& problem, const TensorMap& outputs) {
  run_linear(problem, outputs);
  const int64_t heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Dv");
  parallel_for(problem.dim("B") * heads, work, [&](int64_t index) {
    LinearGradients(problem, outputs, index / heads, index % heads).run();
  });
}

}  // namespace attncheck::simd
