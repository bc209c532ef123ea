#include <algorithm>
#include <numeric>

#include "selftest/faults/kernels.h"
#include "selftest/faults/lattice.h"
#include "selftest/faults/layers.h"

namespace attncheck::faults {
namespace {

using enum Fault;

std::string numbered(const char* name, int64_t index) {
  return name + ("." + std::to_string(index));
}

class AxialBlock {
 public:
  AxialBlock(const Problem& problem, const Quirks& quirks)
      : module_{problem, quirks},
        params_(problem.params),
        quirks_(quirks),
        lattice_(problem),
        steps_(params_.flag("time") ? problem.dim("T") : 1) {}

  Matrix run(Matrix x) const {
    zero_absent(x);
    for (int64_t layer = 0; layer < params_.integer("layers"); ++layer) {
      x = attend_all_axes(x, layer);
      zero_absent(x);
      if (params_.word("mixer") != "none") {
        x = mix_along_time(x, layer);
        if (!quirks_.has(absent_cells_keep_mixer_output)) {
          zero_absent(x);
        }
      }
    }
    return x;
  }

 private:
  void zero_absent(Matrix& x) const {
    for (int64_t cell = 0; cell < x.rows; ++cell) {
      if (!lattice_.present(cell)) {
        for (float& element : x.row(cell)) {
          element = quirks_.has(absent_times_zero) ? element * 0 : 0;
        }
      }
    }
  }

  Matrix layer_norm(Matrix x, const Module& norm) const {
    if (!params_.flag("norm")) {
      return x;
    }
    const int64_t count = quirks_.has(unbiased_variance) && x.cols > 1 ? x.cols - 1 : x.cols;
    for (int64_t i = 0; i < x.rows; ++i) {
      const std::span<float> row = x.row(i);
      const float mean = std::accumulate(row.begin(), row.end(), 0.0F) / x.cols;
      float squares = 0;
      for (float& element : row) {
        element -= mean;
        squares += element * element;
      }
      const float deviation = std::sqrt(squares / count + 1e-5F);
      for (float& element : row) {
        element /= deviation;
      }
    }
    return plus(scale_channels(std::move(x), norm.weight("weight"), quirks_), norm.weight("bias"),
                quirks_);
  }

  // The mean over the other axes, at each place on `axis` in one frame.
  Matrix pooled(const Matrix& h, int64_t axis, int64_t frame) const {
    const bool sums_absent = params_.word("pooling") == "all" || quirks_.has(pooling_sums_absent);
    const int64_t frames = quirks_.has(pooling_over_time) ? steps_ : 1;
    const int64_t lines = frames * lattice_.cells() / lattice_.length(axis);
    Matrix sums(lattice_.length(axis), h.cols);
    std::vector<float> counts(sums.rows);
    for (int64_t number = 0; number < lines; ++number) {
      const Line line = lattice_.line(axis, frame / frames * lines + number);
      for (int64_t i = 0; i < line.length; ++i) {
        const bool present = lattice_.present(line.cell(i));
        counts[i] += present || quirks_.has(pooling_counts_absent) ? 1 : 0;
        for (int64_t c = 0; (present || sums_absent) && c < h.cols; ++c) {
          sums.at(i, c) += h.at(line.cell(i), c);
        }
      }
    }
    for (int64_t i = 0; i < sums.rows; ++i) {
      for (float& element : sums.row(i)) {
        element /= std::max(counts[i], 1.0F);
      }
    }
    return as_intermediate(std::move(sums), quirks_);
  }

  Matrix scores(const Matrix& features, int64_t index) const {
    const auto project = [&](const char* name) {
      const Matrix rows = module_.project(features, numbered(name, index));
      return as_operand(params_.flag("qk_norm") ? unit_rms(rows, 1e-6F, quirks_) : rows, quirks_);
    };
    const float scale = 1 / std::sqrt(features.cols);
    Matrix result = mapped(product(project("q"), project("k").transposed(), quirks_),
                           [&](float dot) { return dot * scale; });
    if (params_.flag("kernel_residual")) {
      const int64_t source = quirks_.has(first_gamma_everywhere) ? 0 : index;
      const float gamma = module_.weight(numbered("gamma", source)).values[0];
      for (int64_t i = 0; i < result.rows; ++i) {
        result.at(i, i) += gamma;
      }
    }
    return plus(std::move(result), module_.weight(numbered("bias", index)), quirks_);
  }

  Matrix gated(Matrix kernel, const Presence& presence) const {
    if (params_.word("gate") == "leaky_relu") {
      const float slope = quirks_.has(relu_without_leak) ? 0 : 0.01F;
      kernel = mapped(std::move(kernel), [&](float x) { return x > 0 ? x : slope * x; });
      return as_intermediate(std::move(kernel), quirks_);
    }
    for (int64_t i = 0; i < kernel.rows; ++i) {
      for (int64_t j = 0; j < std::ssize(presence); ++j) {
        if (presence[j] == 0 && !quirks_.has(softmax_before_renormalizing)) {
          kernel.at(i, j) = -INFINITY;
        }
      }
      softmax_in_place(kernel.row(i));
    }
    return as_intermediate(std::move(kernel), quirks_);
  }

  Matrix attend_axis(const Matrix& h, int64_t axis, int64_t index) const {
    const int64_t lines_per_frame = lattice_.cells() / lattice_.length(axis);
    const bool per_line = params_.flag("per_line");
    Matrix out(h.rows, h.cols);
    Matrix line_scores;
    for (int64_t number = 0; number < h.rows / lattice_.length(axis); ++number) {
      const Line line = lattice_.line(axis, number);
      const Matrix cells = line.read(h);
      if (per_line) {
        line_scores = scores(cells, index);
      } else if (number % lines_per_frame == 0) {
        line_scores = scores(pooled(h, axis, number / lines_per_frame), index);
      }
      const Presence presence = lattice_.presence(line);
      const Matrix kernel = gated(line_scores, presence);
      line.write(out, contract_line(kernel, as_operand(cells, quirks_), presence, quirks_));
    }
    return out;
  }

  Matrix attend_all_axes(const Matrix& x, int64_t layer) const {
    const std::vector<int64_t> axes = params_.integers("axes");
    std::vector<int64_t> order(axes.size());
    std::iota(order.begin(), order.end(), 0);
    if (quirks_.has(axes_in_ascending_order)) {
      std::sort(order.begin(), order.end(),
                [&](int64_t a, int64_t b) { return axes[a] < axes[b]; });
    }
    Matrix h = layer_norm(x, module_.child(numbered("norms", layer)));
    if (quirks_.has(absent_zeroed_only_at_first)) {
      zero_absent(h);
    }
    for (const int64_t place : order) {
      h = attend_axis(h, axes[place], layer * std::ssize(axes) + place);
    }
    const std::string name = numbered("out", layer);
    h = plus(module_.project(h, name), module_.weight(name + ".bias"), quirks_);
    return params_.flag("residual") ? plus(x, h, quirks_) : h;
  }

  Matrix mix_sequence(const Matrix& x, const Module& mixer) const {
    const Params params = params_.nested("mixer_params");
    if (params_.word("mixer") == "hybrid") {
      std::vector<HybridContext> contexts(mixer.find("alpha_router.0.bias")->size());
      return hybrid(x, mixer, params, contexts);
    }
    const int64_t heads = params.integer("heads");
    const int64_t width = x.cols / heads;
    LinearStates states(nullptr, nullptr, mixer.find("level_logits")->size() * heads, width, width);
    return fractal(x, mixer, heads, states, 0);
  }

  Matrix mix_along_time(const Matrix& x, int64_t layer) const {
    const Module mixer = module_.child(numbered("mixers", layer));
    const int64_t cells = lattice_.cells();
    Matrix h = layer_norm(x, module_.child(numbered("time_norms", layer)));
    for (int64_t item = 0; item < x.rows; item += steps_ * cells) {
      for (int64_t cell = 0; cell < cells; ++cell) {
        const Line history{item + cell, cells, steps_};
        history.write(h, mix_sequence(history.read(h), mixer));
      }
    }
    const bool replaces = quirks_.has(mixer_residual_optional) && !params_.flag("residual");
    return replaces ? h : plus(x, h, quirks_);
  }

  Module module_;
  const Params& params_;
  const Quirks& quirks_;
  Lattice lattice_;
  int64_t steps_;
};

}  // namespace

void run_axial(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  store(outputs.at("out"), AxialBlock(problem, quirks).run(Matrix(problem.input("x"))), quirks);
}

}  // namespace attncheck::faults
