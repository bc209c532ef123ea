// Linear attention's gradients: one recurrence forward in time for q, and one backward for k and v.
// z is the state of one more channel of v, which is always 1.
#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/linear.h"

namespace attncheck::loop {
namespace {

template <class T>
class LinearBackward {
 public:
  LinearBackward(const Problem& problem, const TensorMap& outputs, int64_t b, int64_t h)
      : problem_(problem), outputs_(outputs), b_(b), h_(h) {
    const Grid<T> v(input("v"));
    for (int64_t t = 0; t < length_; ++t) {
      std::copy_n(v[t], width_, values_[t]);
      values_[t][width_] = 1;
    }
  }

  void run() {
    const Grid<T> queries = features(q_, static_cast<T>(options_.scale));
    const Grid<T> keys = features(k_, 1);
    Grid<T> grad_q(length_, depth_);
    Grid<T> state = initial_state();
    scan(/*backward=*/false, [&](int64_t t) { add_outer(state, keys[t], values_[t]); },
         [&](int64_t t) {
           differentiate_division(t, queries[t], state);
           apply_to(state, grad_sums_[t], grad_q[t]);
         });

    Grid<T> grad_k(length_, depth_);
    Grid<T> grad_v(length_, width_);
    Grid<T> grad_state(depth_, width_ + 1);
    scan(/*backward=*/true, [&](int64_t t) { add_outer(grad_state, queries[t], grad_sums_[t]); },
         [&](int64_t t) {
           apply_to(grad_state, values_[t], grad_k[t]);
           for (int64_t d = 0; d < depth_; ++d) {
             add_scaled(grad_v[t], keys[t][d], grad_state[d], width_);
           }
         });

    through_features(std::move(grad_q), q_, static_cast<T>(options_.scale))
        .write_to(output("grad.q"));
    through_features(std::move(grad_k), k_, 1).write_to(output("grad.k"));
    grad_v.write_to(output("grad.v"));
    write_grad_state(grad_state);
  }

 private:
  Tensor input(const char* name) const { return head_of(problem_.input(name), b_, h_); }
  Tensor output(const char* name) const { return head_of(outputs_.at(name), b_, h_); }

  template <class Absorb, class Answer>
  void scan(bool backward, Absorb absorb, Answer answer) const {
    for (int64_t t = 0; !options_.causal && t < length_; ++t) {
      absorb(t);
    }
    for (int64_t step = 0; step < length_; ++step) {
      const int64_t t = backward ? length_ - 1 - step : step;
      if (options_.causal) {
        absorb(t);
      }
      answer(t);
    }
  }

  static void add_outer(Grid<T>& state, const T* column, const T* row) {
    for (int64_t d = 0; d < state.rows; ++d) {
      add_scaled(state[d], column[d], row, state.columns);
    }
  }

  static void apply_to(const Grid<T>& state, const T* row, T* result) {
    for (int64_t d = 0; d < state.rows; ++d) {
      result[d] = dot(state[d], row, state.columns);
    }
  }

  Grid<T> features(Grid<T> x, T scale) const {
    for (T& value : x.values) {
      value = scale * feature(options_, value);
    }
    return x;
  }

  Grid<T> through_features(Grid<T> gradient, const Grid<T>& x, T scale) const {
    for (size_t i = 0; i < x.values.size(); ++i) {
      // elu1's slope is its value up to 1, and stays there.
      gradient.values[i] *=
          scale * (options_.elu1 ? std::min<T>(feature(options_, x.values[i]), 1) : 1);
    }
    return gradient;
  }

  Grid<T> initial_state() const {
    Grid<T> state(depth_, width_ + 1);
    const auto given = [&](const char* name, int64_t count) {
      return problem_.find(name) ? input(name).template values<T>() : std::vector<T>(count);
    };
    const std::vector<T> s = given("state_s", depth_ * width_);
    const std::vector<T> z = given("state_z", depth_);
    for (int64_t d = 0; d < depth_; ++d) {
      std::copy_n(&s[d * width_], width_, state[d]);
      state[d][width_] = z[d];
    }
    return state;
  }

  void write_grad_state(const Grid<T>& grad_state) const {
    if (problem_.find("state_s")) {
      grad_state.head(0, width_).write_to(output("grad.state_s"));
    }
    if (problem_.find("state_z")) {
      grad_state.head(width_, 1).write_to(output("grad.state_z"));
    }
  }

  // The gradients of token t's numerators and denominator.
  void differentiate_division(int64_t t, const T* query, const Grid<T>& state) {
    std::vector<T> sums(width_ + 1);
    for (int64_t d = 0; d < depth_; ++d) {
      add_scaled(sums.data(), query[d], state[d], width_ + 1);
    }
    const T factor = normalized<T>(options_, 1, sums[width_]);
    add_scaled(grad_sums_[t], factor, grad_out_[t], width_);
    if (options_.normalize != LinearOptions::Normalize::none) {
      grad_sums_[t][width_] = -factor * dot(grad_sums_[t], sums.data(), width_);
    }
  }

  const Problem& problem_;
  const TensorMap& outputs_;
  int64_t b_;
  int64_t h_;
  LinearOptions options_ = LinearOptions::from(problem_.params);
  Grid<T> q_{input("q")};
  Grid<T> k_{input("k")};
  Grid<T> grad_out_{input(kGradOut)};
  int64_t length_ = q_.rows;
  int64_t depth_ = q_.columns;
  int64_t width_ = grad_out_.columns;
  Grid<T> values_{length_, width_ + 1};
  Grid<T> grad_sums_{length_, width_ + 1};
};

template <class T>
void run_linear_backward(const Problem& problem, const TensorMap& outputs) {
  linear_kernel()(problem, outputs);
  const int64_t heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Dv");
  parallel_for(problem.dim("B") * heads, work, [&](int64_t index) {
    LinearBackward<T>(problem, outputs, index / heads, index % heads).run();
  });
}

}  // namespace

Kernel linear_backward_kernel() {
  return by_storage(run_linear_backward<float>, run_linear_backward<double>);
}

}  // namespace attncheck::loop
