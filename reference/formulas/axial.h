#pragma once

#include "reference/formulas/axial_contract.h"
#include "reference/formulas/fractal.h"
#include "reference/formulas/hybrid.h"
#include "reference/formulas/rmsnorm.h"

namespace attncheck::reference {

// `x` and `h` hold one row per cell, frame after frame.
template <class T>
class AxialBlock {
 public:
  AxialBlock(const Arithmetic<T>& arithmetic, const Problem& problem)
      : m(arithmetic), params_(problem.params), weights_{problem}, lattice_(problem) {}

  Matrix<T> apply() const {
    Matrix<T> x = zero_absent(weights_["x"]);
    int64_t index = 0;
    for (int64_t layer = 0; layer < params_.integer("layers"); ++layer) {
      const std::string l = std::to_string(layer);
      Matrix<T> h = layer_norm(x, "norms." + l + ".");
      for (const int64_t axis : params_.integers("axes")) {
        h = along_axis(h, axis, std::to_string(index++));
      }
      h = project(m, h, weights_["out." + l + ".weight"]);
      h = add_to_rows(m, h, weights_["out." + l + ".bias"]);
      x = zero_absent(params_.flag("residual") ? m.step(x + h) : h);
      if (params_.word("mixer") != "none") {
        const Matrix<T> mixed = along_time(layer_norm(x, "time_norms." + l + "."), l);
        x = zero_absent(m.step(x + mixed));
      }
    }
    return x;
  }

 private:
  Matrix<T> zero_absent(Matrix<T> x) const {
    for (Index row = 0; row < x.rows(); ++row) {
      if (!lattice_.present[row % lattice_.cells]) {
        x.row(row).setZero();
      }
    }
    return x;
  }

  Matrix<T> layer_norm(const Matrix<T>& x, const std::string& prefix) const {
    if (!params_.flag("norm")) {
      return x;
    }
    const Matrix<T> mean = m.step(m.row_sums(x) / T(x.cols()));
    const Matrix<T> centred = m.step(x - mean.replicate(1, x.cols()));
    const Matrix<T> unit = rms_normalize(m, centred, one_over<T>(1e5));
    const Matrix<T> scaled = multiply_rows(m, unit, weights_[prefix + "weight"]);
    return add_to_rows(m, scaled, weights_[prefix + "bias"]);
  }

  // For each frame and place on the axis, the mean of h over the other axes.
  Matrix<T> pool(const Matrix<T>& h, const std::vector<Line>& lines, Index length) const {
    const bool all = params_.word("pooling") == "all";
    Matrix<T> pooled(lattice_.frames * length, h.cols());
    for (Index row = 0; row < pooled.rows(); ++row) {
      Indices summed;
      int64_t present = 0;
      for (const Line& line : lines) {
        const Index cell = line.cells[row % length];
        present += lattice_.present[cell] ? 1 : 0;
        if (all || lattice_.present[cell]) {
          summed.push_back(row / length * lattice_.cells + cell);
        }
      }
      const Matrix<T> cells = h(summed, Eigen::all);
      const Matrix<T> sums = m.row_sums(m.round(Role::operand, cells.transpose()));
      pooled.row(row) = sums.transpose() / T(std::max<int64_t>(1, present));
    }
    return m.step(pooled);
  }

  Matrix<T> query_or_key(const Matrix<T>& features, const std::string& weight) const {
    const Matrix<T> projected = project(m, features, weights_[weight]);
    return params_.flag("qk_norm") ? rms_normalize(m, projected, one_over<T>(1e6)) : projected;
  }

  Normalized<T> gate(const Matrix<T>& s, const Line& line, bool softmax_gate) const {
    if (!softmax_gate) {
      const T slope = one_over<T>(100);
      const auto leaky = [&](const T& x) { return m.leaky_relu(x, slope); };
      return {m.step(each(s, leaky)), Matrix<T>::Zero(s.rows(), 1), Matrix<T>::Ones(s.rows(), 1)};
    }
    Mask present = Mask::Constant(s.rows(), s.cols(), false);
    for (const Index j : line.present) {
      present.col(j).setConstant(true);
    }
    return normalize(m, s, present);
  }

  // K = gate(q·kᵀ/√C + bias + gamma·I), then h = axial_contract(h, K, valid)
  Matrix<T> along_axis(Matrix<T> h, int64_t axis, const std::string& i) const {
    const std::vector<Line> lines = lattice_.lines(axis);
    const Index length = lattice_.shape[axis];
    const bool per_line = params_.flag("per_line");
    const bool softmax_gate = params_.word("gate") == "softmax";
    const Matrix<T> features = per_line ? h : pool(h, lines, length);
    const Matrix<T> q = query_or_key(features, "q." + i + ".weight");
    const Matrix<T> k = query_or_key(features, "k." + i + ".weight");
    const Matrix<T> bias = weights_["bias." + i];
    const T gamma = params_.flag("kernel_residual") ? weights_["gamma." + i](0, 0) : T(0);
    const T scale = 1 / sqrt(T(h.cols()));
    const auto scores = [&](const Matrix<T>& own_q, const Matrix<T>& own_k) {
      Matrix<T> s = m.round(Role::score, capped_scores<T>(m, own_q, own_k, scale, 0) + bias);
      s.diagonal().array() += gamma;
      return gamma == 0 ? s : m.round(Role::score, s);
    };
    for (int64_t frame = 0; frame < lattice_.frames; ++frame) {
      Matrix<T> s;
      if (!per_line) {
        s = scores(q.middleRows(frame * length, length), k.middleRows(frame * length, length));
      }
      for (const Line& line : lines) {
        const Indices rows = lattice_.rows(frame, line);
        if (per_line) {
          s = scores(q(rows, Eigen::all), k(rows, Eigen::all));
        }
        const auto [gated, lse, sums] = gate(s, line, softmax_gate);
        const Matrix<T> kernel = m.round(Role::operand, gated);
        const Matrix<T> own = h(rows, Eigen::all);
        h(rows, Eigen::all) =
            m.attended(contract_line(m, kernel, own, line, lattice_.sparse), lse, sums);
      }
    }
    return h;
  }

  // The mixer on each present cell's own sequence. The caller zeroes the absent cells.
  Matrix<T> along_time(Matrix<T> h, const std::string& l) const {
    const Weights<T> weights = weights_.under("mixers." + l + ".");
    const Params params = params_.nested("mixer_params");
    for (int64_t frame = 0; frame < lattice_.frames; frame += lattice_.steps) {
      for (int64_t cell = 0; cell < lattice_.cells; ++cell) {
        if (!lattice_.present[cell]) {
          continue;
        }
        Indices rows;
        for (int64_t t = 0; t < lattice_.steps; ++t) {
          rows.push_back((frame + t) * lattice_.cells + cell);
        }
        h(rows, Eigen::all) = mix_sequence(h(rows, Eigen::all), weights, params);
      }
    }
    return h;
  }

  Matrix<T> mix_sequence(const Matrix<T>& x, const Weights<T>& weights,
                         const Params& params) const {
    if (params_.word("mixer") == "fractal") {
      std::vector<LinearState<T>> no_state;
      return fractal_sequence(m, x, weights, params.integer("heads"), no_state);
    }
    std::vector<HeadContext<T>> no_past;
    return hybrid_sequence(m, x, weights, params, no_past);
  }

  const Arithmetic<T>& m;
  Params params_;
  Weights<T> weights_;
  Lattice lattice_;
};

template <class T>
void axial(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  store(AxialBlock<T>(m, problem).apply(), outputs.at("out"));
}

}  // namespace attncheck::reference
