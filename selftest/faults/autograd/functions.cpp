#include "selftest/faults/autograd/functions.h"

#include <algorithm>

#include "selftest/faults/linear.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// The sum of each row, or 1 where it cancels.
Var line_divisors(Var kernel) {
  const Var totals = cut_by(divisor_held_constant, row_sums(kernel));
  const auto is_clear = [&](int64_t i, int64_t) {
    float sizes = 0;
    for (const float weight : kernel.value().row(i)) {
      sizes += std::abs(weight);
    }
    return std::abs(totals.value().at(i, 0)) > 1e-3F * sizes;
  };
  return where(totals, is_clear, 1);
}

}  // namespace

Var exponential(Var x) {
  return through(
      x, [](float y) { return std::exp(y); }, [](double, double y) { return y; });
}

Var reciprocal(Var x) {
  return through(
      x, [](float y) { return 1 / y; }, [](double, double y) { return -y * y; });
}

Var logistic(Var x) {
  return through(
      x, [](float y) { return 1 / (1 + std::exp(-y)); },
      [](double, double y) { return y * (1 - y); });
}

Var elu1_features(Var x) {
  return through(
      x, [](float y) { return elu1(y, {}); }, [](double, double y) { return std::min(y, 1.0); });
}

Var softmax_rows(Var scores, const ByPlace& visible) {
  const Var kept = where(scores, visible, -INFINITY);
  const Matrix lowered = tabulated(kept.rows(), 1, [&](int64_t i, int64_t) {
    const float maximum = std::ranges::max(kept.value().row(i));
    return maximum == -INFINITY ? 0 : -maximum;
  });
  const Var terms = exponential(kept + scores.graph().constant(lowered));
  const Var totals = cut_by(softmax_total_held_constant, row_sums(terms));
  return terms * reciprocal(where(
                     totals, [&](int64_t i, int64_t) { return totals.value().at(i, 0); }, 1));
}

Var projected(Var x, const std::string& name) {
  return matmul(x, transposed(x.graph().input(name + ".weight")));
}

Var unit_rms_rows(Var x, float epsilon) {
  const Var mean = cut_by(root_held_constant, row_sums(x * x) * (1.0F / x.cols()));
  const double assumed = x.graph().quirks.has(backward_without_epsilon) ? 0 : epsilon;
  return x * through(
                 mean, [=](float y) { return 1 / std::sqrt(y + epsilon); },
                 [=](double y, double root) { return -root / (2 * (y + assumed)); });
}

Var feed_forward(Var x, const std::string& prefix) {
  const Var gate = projected(x, prefix + "gate_proj");
  const Var up = projected(cut_by(up_path_missing_from_grad_x, x), prefix + "up_proj");
  return projected(gate * cut_by(silu_slope_is_sigmoid, logistic(gate)) * up, prefix + "down_proj");
}

Var rotated_rows(Var x, const std::function<int64_t(int64_t)>& position,
                 const RopeOptions& options) {
  const auto turn = [&](std::span<float> token, int64_t row) {
    rotate(token, position(row), options, x.graph().quirks);
  };
  return turned_rows(x, turn, options);
}

Var turned_rows(Var x, const std::function<void(std::span<float>, int64_t)>& turn,
                const RopeOptions& options) {
  const int64_t pairs = options.rotary_dim / 2;
  const auto is_first = [&](int64_t c) { return options.interleaved ? c % 2 == 0 : c < pairs; };
  const auto partner = [&](int64_t c) {
    const int64_t step = options.interleaved ? 1 : pairs;
    return c >= 2 * pairs ? c : c + (is_first(c) ? step : -step);
  };
  // Turning (1, 0) and (0, 1) gives what each channel takes from the first and the second of its
  // pair.
  const auto turned = [&](bool first) {
    Matrix rows =
        tabulated(x.rows(), x.cols(), [&](int64_t, int64_t c) { return is_first(c) == first; });
    for (int64_t i = 0; i < x.rows(); ++i) {
      turn(rows.row(i), i);
    }
    return rows;
  };
  const Matrix firsts = turned(true);
  const Matrix seconds = turned(false);
  const Matrix cosines = tabulated(x.rows(), x.cols(), [&](int64_t i, int64_t c) {
    return c >= 2 * pairs ? 1 : (is_first(c) ? firsts : seconds).at(i, c);
  });
  const Matrix sines = tabulated(x.rows(), x.cols(), [&](int64_t i, int64_t c) {
    return c >= 2 * pairs ? 0 : (is_first(c) ? seconds : firsts).at(i, c);
  });
  const Var partners = gathered(x, x.rows(), x.cols(),
                                [&](int64_t i, int64_t c) { return i * x.cols() + partner(c); });
  const Var along = x * x.graph().constant(cosines);
  const Var across = partners * x.graph().constant(sines);
  const bool turns_onward = x.graph().quirks.has(gradient_rotated_onward);
  return along + (turns_onward ? rerouted(across, across * -1) : across);
}

Var cells_of(Var x, const Line& line) {
  return gathered(x, line.length, x.cols(),
                  [&](int64_t i, int64_t c) { return line.cell(i) * x.cols() + c; });
}

Var from_lines(Graph& graph, const std::vector<Line>& lines, const std::vector<Var>& parts) {
  const Var all = stacked_rows(graph, parts);
  std::vector<int64_t> row_of_cell(all.rows());
  int64_t row = 0;
  for (const Line& line : lines) {
    for (int64_t i = 0; i < line.length; ++i) {
      row_of_cell[line.cell(i)] = row++;
    }
  }
  return gathered(all, all.rows(), all.cols(),
                  [&](int64_t cell, int64_t c) { return row_of_cell[cell] * all.cols() + c; });
}

Var contracted(Var kernel, Var cells, const Presence& presence) {
  if (presence.empty()) {
    return matmul(kernel, cells);
  }
  const Var kept = where(
      kernel, [&](int64_t, int64_t j) { return presence[j]; }, 0);
  return matmul(kept, cells) * reciprocal(line_divisors(kept));
}

}  // namespace attncheck::faults
