// The graph of the axial block.
#include <algorithm>

#include "selftest/faults/autograd/functions.h"
#include "selftest/faults/autograd/variants.h"

namespace attncheck::faults {
namespace {

using enum Fault;

class AxialGraph {
 public:
  explicit AxialGraph(Graph& graph) : graph_(graph) {}

  Var run() const {
    Var x = without_absent(graph_.input("x"));
    for (int64_t layer = 0; layer < params_.integer("layers") && x.rows() > 0; ++layer) {
      x = without_absent(attend_all_axes(x, layer));
      if (params_.word("mixer") != "none") {
        x = without_absent(x + mix_along_time(x, layer));
      }
    }
    return x;
  }

 private:
  static std::string indexed(const std::string& name, int64_t index) {
    return name + "." + std::to_string(index);
  }

  Var without_absent(Var x) const {
    return where(
        x, [&](int64_t cell, int64_t) { return lattice_.present(cell); }, 0);
  }

  Var layer_norm(Var x, const std::string& name) const {
    if (!params_.flag("norm")) {
      return x;
    }
    const Var centred = x + cut_by(norm_mean_held_constant, row_sums(x) * (-1.0F / x.cols()));
    return unit_rms_rows(centred, 1e-5F) * graph_.input(name + ".weight") +
           graph_.input(name + ".bias");
  }

  // The mean over the lines of one frame.
  Var pooled(Var h, int64_t axis, int64_t first_line, int64_t lines) const {
    const Var summed = params_.word("pooling") == "all" ? h : without_absent(h);
    Var sums = graph_.constant(Matrix(lattice_.length(axis), h.cols()));
    Matrix counts(sums.rows(), 1);
    for (int64_t number = first_line; number < first_line + lines; ++number) {
      const Line line = lattice_.line(axis, number);
      sums = sums + cells_of(summed, line);
      for (int64_t i = 0; i < line.length; ++i) {
        counts.at(i, 0) += lattice_.present(line.cell(i)) ? 1 : 0;
      }
    }
    const Matrix shares = mapped(counts, [](float count) { return 1 / std::max(count, 1.0F); });
    return cut_by(pool_held_constant, sums * graph_.constant(shares));
  }

  Var scores(Var features, int64_t index) const {
    const auto project = [&](const char* name) {
      const Var rows = projected(features, indexed(name, index));
      return params_.flag("qk_norm") ? unit_rms_rows(rows, 1e-6F) : rows;
    };
    const auto scale = static_cast<float>(1 / std::sqrt(features.cols()));
    const Var result = matmul(project("q"), transposed(project("k"))) * scale +
                       graph_.input(indexed("bias", index));
    if (!params_.flag("kernel_residual")) {
      return result;
    }
    const Matrix identity = tabulated(result.rows(), result.cols(), std::equal_to());
    return result + graph_.constant(identity) * graph_.input(indexed("gamma", index));
  }

  Var gated(Var kernel, const Presence& presence) const {
    if (params_.word("gate") == "leaky_relu") {
      return through(
          kernel, [](float x) { return x > 0 ? x : 0.01F * x; },
          [](double x, double) { return x > 0 ? 1 : 0.01; });
    }
    return softmax_rows(kernel,
                        [&](int64_t, int64_t j) { return presence.empty() || presence[j] != 0; });
  }

  Var attend_axis(Var h, int64_t axis, int64_t index) const {
    const int64_t lines_per_frame = lattice_.cells() / lattice_.length(axis);
    std::vector<Line> lines;
    std::vector<Var> parts;
    Var line_scores = h;
    for (int64_t number = 0; number < h.rows() / lattice_.length(axis); ++number) {
      const Line& line = lines.emplace_back(lattice_.line(axis, number));
      const Var cells = cells_of(h, line);
      if (params_.flag("per_line")) {
        line_scores = scores(cells, index);
      } else if (number % lines_per_frame == 0) {
        line_scores = scores(pooled(h, axis, number, lines_per_frame), index);
      }
      const Presence presence = lattice_.presence(line);
      parts.push_back(contracted(gated(line_scores, presence), cells, presence));
    }
    return from_lines(graph_, lines, parts);
  }

  Var attend_all_axes(Var x, int64_t layer) const {
    const std::vector<int64_t> axes = params_.integers("axes");
    Var h = layer_norm(x, indexed("norms", layer));
    for (int64_t place = 0; place < std::ssize(axes); ++place) {
      h = attend_axis(h, axes[place], layer * std::ssize(axes) + place);
    }
    h = projected(h, indexed("out", layer)) + graph_.input(indexed("out", layer) + ".bias");
    return params_.flag("residual") ? x + h : h;
  }

  Var mix_along_time(Var x, int64_t layer) const {
    const Params params = params_.nested("mixer_params");
    const LayerPlace place{indexed("mixers", layer) + ".", params, 0};
    const auto mixer = params_.word("mixer") == "hybrid" ? hybrid_layer : fractal_layer;
    const int64_t cells = lattice_.cells();
    const int64_t steps = params_.flag("time") ? graph_.problem.dim("T") : 1;
    const Var h = layer_norm(x, indexed("time_norms", layer));
    std::vector<Line> histories;
    std::vector<Var> parts;
    for (int64_t item = 0; item < x.rows(); item += steps * cells) {
      for (int64_t cell = 0; cell < cells; ++cell) {
        histories.push_back({item + cell, cells, steps});
        parts.push_back(mixer(cells_of(h, histories.back()), place));
      }
    }
    return from_lines(graph_, histories, parts);
  }

  Graph& graph_;
  const Params& params_ = graph_.problem.params;
  Lattice lattice_{graph_.problem};
};

}  // namespace

Var axial_graph(Graph& graph) {
  return AxialGraph(graph).run();
}

}  // namespace attncheck::faults
