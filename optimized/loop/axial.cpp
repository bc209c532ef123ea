#include <limits>

#include "optimized/loop/feed_forward.h"
#include "optimized/loop/fractal.h"
#include "optimized/loop/hybrid.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/lattice.h"

namespace attncheck::loop {
namespace {

template <class T>
Grid<T> layer_norm(Grid<T> x, const Scope& weights) {
  for (int64_t row = 0; row < x.rows; ++row) {
    T sum = 0;
    for (int64_t channel = 0; channel < x.columns; ++channel) {
      sum += x[row][channel];
    }
    for (int64_t channel = 0; channel < x.columns; ++channel) {
      x[row][channel] -= sum / static_cast<T>(x.columns);
    }
  }
  x = rmsnorm(std::move(x), weights["weight"], kLayerNormEpsilon);
  x.add_to_rows(weights["bias"].values<T>().data());
  return x;
}

template <class T>
class AxialBlock {
 public:
  explicit AxialBlock(const Problem& problem)
      : options_(AxialOptions::from(problem.params)), lattice_(problem), weights_(problem) {}

  Grid<T> operator()(Grid<T> x) const {
    zero_absent(x);
    int64_t index = 0;
    for (int64_t layer = 0; layer < options_.layers; ++layer) {
      Grid<T> h = normed(x, "norms", layer);
      for (const int64_t axis : options_.axes) {
        h = attend(h, axis, index++);
      }
      const Scope out = weights_.nested("out", layer);
      h = project(h, Grid<T>(out["weight"]));
      h.add_to_rows(out["bias"].values<T>().data());
      if (options_.residual) {
        h.add(x);
      }
      x = std::move(h);
      zero_absent(x);

      const Scope mixer = weights_.nested("mixers", layer);
      if (options_.mixer == AxialOptions::Mixer::fractal) {
        mix_time(x, layer, Fractal<T>(mixer, options_.mixer_params));
      } else if (options_.mixer == AxialOptions::Mixer::hybrid) {
        mix_time(x, layer, Hybrid<T>(mixer, options_.mixer_params));
      }
    }
    return x;
  }

 private:
  void zero_absent(Grid<T>& x) const {
    for (int64_t row = 0; row < x.rows; ++row) {
      if (!lattice_.present(row)) {
        std::fill_n(x[row], x.columns, 0);
      }
    }
  }

  Grid<T> normed(const Grid<T>& x, const char* name, int64_t layer) const {
    return options_.norm ? layer_norm(x, weights_.nested(name, layer)) : x;
  }

  // One row for each batch item, time step and place along the axis.
  Grid<T> pooled(const Grid<T>& h, int64_t axis) const {
    const int64_t length = lattice_.shape.axes[axis];
    const int64_t step = lattice_.step(axis);
    Grid<T> sums(h.rows / lattice_.shape.cells * length, h.columns);
    std::vector<int64_t> counts(sums.rows);
    for (int64_t row = 0; row < h.rows; ++row) {
      const int64_t target = row / lattice_.shape.cells * length + row / step % length;
      counts[target] += lattice_.present(row) ? 1 : 0;
      if (options_.pool_all || lattice_.present(row)) {
        add_scaled<T>(sums[target], 1, h[row], h.columns);
      }
    }
    for (int64_t row = 0; row < sums.rows; ++row) {
      for (int64_t channel = 0; channel < sums.columns; ++channel) {
        sums[row][channel] /= static_cast<T>(std::max<int64_t>(counts[row], 1));
      }
    }
    return sums;
  }

  Grid<T> embed(const Grid<T>& features, const char* name, int64_t index) const {
    Grid<T> y = project(features, Grid<T>(weights_.nested(name, index)["weight"]));
    if (options_.qk_norm) {
      divide_by_rms(y, kRmsEpsilon);
    }
    return y;
  }

  void apply_gate(std::vector<T>& scores, const Line& line) const {
    if (!options_.softmax_gate) {
      for (const int64_t key : line.present) {
        scores[key] *= scores[key] > 0 ? 1 : static_cast<T>(kLeakySlope);
      }
      return;
    }
    T highest = -std::numeric_limits<T>::infinity();
    for (const int64_t key : line.present) {
      highest = std::max(highest, scores[key]);
    }
    for (const int64_t key : line.present) {
      scores[key] = std::exp(scores[key] - highest);
    }
  }

  Grid<T> attend(const Grid<T>& h, int64_t axis, int64_t index) const {
    const int64_t length = lattice_.shape.axes[axis];
    const Grid<T> features = options_.per_line ? h : pooled(h, axis);
    const Grid<T> q = embed(features, "q", index);
    const Grid<T> k = embed(features, "k", index);
    const Grid<T> bias(weights_.numbered("bias", index));
    const T gamma = options_.kernel_residual ? weights_.numbered("gamma", index).at({}) : 0;
    const T root = std::sqrt(static_cast<T>(h.columns));
    // The softmax gate leaves its division to the contraction.
    const bool renormalize = options_.softmax_gate || lattice_.sparse();

    Grid<T> out(h.rows, h.columns);
    std::vector<T> scores(length);
    for (int64_t number = 0; number < h.rows / length; ++number) {
      const Line line(lattice_, axis, number);
      const auto feature_row = [&](int64_t place) {
        return options_.per_line ? line.row(place)
                                 : line.first / lattice_.shape.cells * length + place;
      };
      for (int64_t query = 0; query < length; ++query) {
        for (const int64_t key : line.present) {
          const T product = dot(q[feature_row(query)], k[feature_row(key)], h.columns);
          scores[key] = product / root + bias[query][key] + (key == query ? gamma : 0);
        }
        apply_gate(scores, line);
        contract(scores.data(), line, h, renormalize, out[line.row(query)]);
      }
    }
    return out;
  }

  template <class Mixer>
  void mix_time(Grid<T>& x, int64_t layer, const Mixer& mixer) const {
    const LatticeShape& shape = lattice_.shape;
    const Grid<T> h = normed(x, "time_norms", layer);
    Grid<T> history(shape.steps, x.columns);
    for (int64_t b = 0; b < shape.batch; ++b) {
      for (int64_t cell = 0; cell < shape.cells; ++cell) {
        if (!lattice_.present(cell)) {
          continue;
        }
        const auto row = [&](int64_t time) {
          return (b * shape.steps + time) * shape.cells + cell;
        };
        for (int64_t time = 0; time < shape.steps; ++time) {
          std::copy_n(h[row(time)], x.columns, history[time]);
        }
        const Grid<T> mixed = mixer(history);
        for (int64_t time = 0; time < shape.steps; ++time) {
          add_scaled<T>(x[row(time)], 1, mixed[time], x.columns);
        }
      }
    }
  }

  AxialOptions options_;
  Lattice lattice_;
  Scope weights_;
};

template <class T>
void run_axial(const Problem& problem, const TensorMap& outputs) {
  const AxialBlock<T> block(problem);
  block(Grid<T>(problem.input("x"))).write_to(outputs.at("out"));
}

}  // namespace

Kernel axial_kernel() {
  return by_storage(run_axial<float>, run_axial<double>);
}

}  // namespace attncheck::loop
