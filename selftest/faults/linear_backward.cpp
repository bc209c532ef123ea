// Linear attention's backward pass, a chunk at a time. With w = [v 1] and g the gradient of the
// sums [numerators denominator], it is three plain scans.
#include <algorithm>

#include "selftest/faults/kernels.h"
#include "selftest/faults/linear.h"

namespace attncheck::faults {
namespace {

using enum Fault;

Matrix reversed(const Matrix& tokens) {
  Matrix result(tokens.rows, tokens.cols);
  for (int64_t t = 0; t < tokens.rows; ++t) {
    std::ranges::copy(tokens.row(t), result.row(tokens.rows - 1 - t).begin());
  }
  return result;
}

Matrix beside(const Matrix& left, const Matrix& column) {
  Matrix result(left.rows, left.cols + 1);
  result.paste(left, 0);
  result.paste(column, 0, left.cols);
  return result;
}

Matrix without_last_column(Matrix matrix) {
  matrix.paste(Matrix(matrix.rows, 1), 0, matrix.cols - 1);
  return matrix;
}

class LinearBackward {
 public:
  LinearBackward(const Problem& problem, const TensorMap& outputs, const Quirks& quirks)
      : problem_(problem),
        outputs_(outputs),
        quirks_(quirks),
        options_(linear_options(problem.params, quirks)) {}

  void run_head(int64_t batch, int64_t head, const LinearState& initial) const {
    const auto own = [&](const Tensor& tensor) { return tensor.select(0, batch).select(0, head); };
    const auto write = [&](const char* name, const Matrix& gradient) {
      if (outputs_.contains(name)) {
        own(outputs_.at(name)).assign(gradient.values);
      }
    };
    const Matrix q(own(problem_.input("q")));
    const Matrix k(own(problem_.input("k")));
    const Matrix v(own(problem_.input("v")));
    const Matrix a = linear_features(q, options_.offset, options_.scale, options_.elu1, quirks_);
    const Matrix b = linear_features(k, options_.offset, 1, options_.elu1, quirks_);
    const Matrix w = beside(v, mapped(Matrix(v.rows, 1), [](float) { return 1.0F; }));
    const Matrix state = beside(initial.s, initial.z);
    const Matrix g = grad_sums(scan(a, b, w, state).first, Matrix(own(problem_.input(kGradOut))));

    const Matrix seen_state =
        quirks_.has(grad_q_ignores_state) ? Matrix(state.rows, state.cols) : state;
    const Matrix for_q = quirks_.has(denominator_missing_from_grad_q) ? without_last_column(g) : g;
    const float scale = quirks_.has(grad_q_unscaled) ? 1 : options_.scale;
    write("grad.q", through_features(scan(for_q, w, b, seen_state.transposed()).first, q, scale));
    const Matrix for_k = quirks_.has(denominator_missing_from_grad_k) ? without_last_column(g) : g;
    write("grad.k", through_features(scan_backward(w, for_k, a).first, k, 1));
    const auto [grad_w, grad_state] = scan_backward(b, a, g);
    write("grad.v", grad_w.column_block(0, v.cols));
    write("grad.state_s", grad_state.column_block(0, v.cols));
    write("grad.state_z",
          (quirks_.has(grad_z_dropped) ? without_last_column(grad_state) : grad_state)
              .column_block(v.cols, 1));
  }

 private:
  // The outputs and the final state.
  using Scanned = std::pair<Matrix, Matrix>;

  Scanned scan(const Matrix& q, const Matrix& k, const Matrix& v, const Matrix& initial,
               Fault fault = none) const {
    const bool causal =
        options_.causal ? !quirks_.has(backward_not_causal) : quirks_.has(backward_always_causal);
    Quirks own = quirks_;
    own.fault = fault;
    LinearState state{initial, Matrix(initial.rows, 1)};
    Matrix out = attend_linear(
        q, k, v, state,
        {.elu1 = false, .causal = causal, .normalize = LinearOptions::Normalize::none}, own);
    return {out, state.s};
  }

  Scanned scan_backward(const Matrix& q, const Matrix& k, const Matrix& v) const {
    const Fault fault = quirks_.has(backward_skips_own_token) ? own_token_left_out : none;
    Matrix keys = reversed(k);
    // The tokens of a short last chunk of 32 come first here.
    if (quirks_.has(backward_skips_short_chunk) && k.rows > 32) {
      keys.paste(Matrix(k.rows % 32, k.cols), 0);
    }
    const auto [out, state] = scan(reversed(q), keys, reversed(v), Matrix(k.cols, v.cols), fault);
    return {reversed(out), state};
  }

  Matrix grad_sums(Matrix sums, const Matrix& grad_out) const {
    const int64_t width = grad_out.cols;
    for (int64_t t = 0; t < sums.rows; ++t) {
      const float factor = linear_normalized(1, sums.at(t, width), options_, quirks_);
      float along = 0;
      for (int64_t c = 0; c < width; ++c) {
        along += grad_out.at(t, c) * quirks_.operand(factor * sums.at(t, c));
        sums.at(t, c) = factor * grad_out.at(t, c);
      }
      sums.at(t, width) =
          options_.normalize == LinearOptions::Normalize::none ? 0 : -factor * along;
    }
    return sums;
  }

  Matrix through_features(Matrix gradient, const Matrix& x, float scale) const {
    const float offset = quirks_.has(slope_without_offset) ? 0 : options_.offset;
    for (size_t i = 0; i < x.values.size(); ++i) {
      gradient.values[i] *=
          scale * (options_.elu1 ? std::exp(std::min(x.values[i] + offset, 0.0F)) : 1);
    }
    return gradient;
  }

  const Problem& problem_;
  const TensorMap& outputs_;
  const Quirks& quirks_;
  LinearOptions options_;
};

}  // namespace

void run_linear_backward(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  run_linear(problem, outputs, quirks);
  const int64_t heads = problem.dim("H");
  const LinearStates states(problem.find("state_s"), problem.find("state_z"),
                            problem.dim("B") * heads, problem.dim("D"), problem.dim("Dv"));
  const LinearBackward backward(problem, outputs, quirks);
  for (int64_t index = 0; index < problem.dim("B") * heads; ++index) {
    backward.run_head(index / heads, index % heads, states.get(index));
  }
}

}  // namespace attncheck::faults
