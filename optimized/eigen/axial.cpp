#include "optimized/common/parallel.h"
#include "optimized/eigen/feed_forward.h"
#include "optimized/eigen/fractal.h"
#include "optimized/eigen/hybrid.h"
#include "optimized/eigen/kernels.h"
#include "optimized/eigen/lattice.h"

namespace attncheck::eigen {
namespace {

template <class T>
class AxialBlock {
 public:
  explicit AxialBlock(const Problem& problem)
      : options_(AxialOptions::from(problem.params)), lattice_(problem), weights_(problem) {
    for (const Index axis : options_.axes) {
      lines_.push_back(lattice_.lines(axis));
    }
  }

  // One batch item.
  void run(const Tensor& x, const Tensor& out, Index b) const {
    std::vector<Matrix<T>> frames(lattice_.shape.steps);
    for (Index step = 0; step < std::ssize(frames); ++step) {
      frames[step] = without_absent(Ops<T>::read(lattice_.frame(x, b, step)));
    }
    for (Index layer = 0; layer < options_.layers; ++layer) {
      for (Matrix<T>& frame : frames) {
        frame = mix_space(frame, layer);
      }
      const Scope mixer = weights_.nested("mixers", layer);
      if (options_.mixer == AxialOptions::Mixer::fractal) {
        mix_time(frames, layer, Fractal<T>(mixer, options_.mixer_params));
      } else if (options_.mixer == AxialOptions::Mixer::hybrid) {
        mix_time(frames, layer, Hybrid<T>(mixer, options_.mixer_params));
      }
    }
    for (Index step = 0; step < std::ssize(frames); ++step) {
      Ops<T>::write(frames[step], lattice_.frame(out, b, step));
    }
  }

 private:
  Matrix<T> without_absent(Matrix<T> x) const {
    for (Index cell = 0; cell < x.rows(); ++cell) {
      if (lattice_.present[cell] == 0) {
        x.row(cell).setZero();
      }
    }
    return x;
  }

  Matrix<T> normed(const Matrix<T>& x, const char* name, Index layer) const {
    if (!options_.norm) {
      return x;
    }
    const Scope norm = weights_.nested(name, layer);
    const Column<T> means = Ops<T>::row_sums(x) / static_cast<T>(x.cols());
    return Ops<T>::add_to_rows(rmsnorm<T>(x.colwise() - means, norm["weight"], kLayerNormEpsilon),
                               Ops<T>::read(norm["bias"]));
  }

  Matrix<T> pooled(const Matrix<T>& h, const std::vector<Line>& lines) const {
    const Matrix<T> source = options_.pool_all ? h : without_absent(h);
    Matrix<T> sums = Matrix<T>::Zero(std::ssize(lines[0].cells), h.cols());
    Column<T> counts = Column<T>::Zero(sums.rows());
    for (const Line& line : lines) {
      sums += take_rows(source, line.cells);
      for (const Index place : line.present_places) {
        counts(place) += 1;
      }
    }
    return Ops<T>::divide_rows(sums, counts.max(1));
  }

  Matrix<T> embed(const Matrix<T>& features, const char* name, Index index) const {
    const Matrix<T> y =
        Ops<T>::project(features, Ops<T>::read(weights_.nested(name, index)["weight"]));
    return options_.qk_norm ? Ops<T>::divide_by_rms(y, kRmsEpsilon) : y;
  }

  Matrix<T> gated(const Matrix<T>& scores) const {
    if (options_.softmax_gate && scores.size() > 0) {
      return Ops<T>::softmax_rows(scores);
    }
    return (scores > 0).select(scores, static_cast<T>(kLeakySlope) * scores);
  }

  Matrix<T> attend(const Matrix<T>& h, const std::vector<Line>& lines, Index index) const {
    const Matrix<T> features = options_.per_line ? h : pooled(h, lines);
    const Matrix<T> q = embed(features, "q", index);
    const Matrix<T> k = embed(features, "k", index);
    const Matrix<T> bias = Ops<T>::read(weights_.numbered("bias", index));
    const T gamma = options_.kernel_residual ? weights_.numbered("gamma", index).at({}) : 0;
    const auto scale = static_cast<T>(std::pow(h.cols(), -0.5));
    const auto scores_of = [&](const Matrix<T>& queries, const Matrix<T>& keys) {
      Matrix<T> scores = scale * Ops<T>::project(queries, keys) + bias;
      scores.matrix().diagonal().array() += gamma;
      return scores;
    };
    Matrix<T> scores = options_.per_line ? Matrix<T>() : scores_of(q, k);
    Matrix<T> out(h.rows(), h.cols());
    for (const Line& line : lines) {
      if (options_.per_line) {
        scores = scores_of(take_rows(q, line.cells), take_rows(k, line.cells));
      }
      contract(gated(take_columns(scores, line.present_places)), line, h, lattice_.sparse, out);
    }
    return out;
  }

  Matrix<T> mix_space(const Matrix<T>& x, Index layer) const {
    Matrix<T> h = normed(x, "norms", layer);
    for (Index place = 0; place < std::ssize(lines_); ++place) {
      h = attend(h, lines_[place], layer * std::ssize(lines_) + place);
    }
    const Scope out = weights_.nested("out", layer);
    h = Ops<T>::add_to_rows(Ops<T>::project(h, Ops<T>::read(out["weight"])),
                            Ops<T>::read(out["bias"]));
    if (options_.residual) {
      h += x;
    }
    return without_absent(std::move(h));
  }

  void mix_time(std::vector<Matrix<T>>& frames, Index layer,
                const std::function<Matrix<T>(const Matrix<T>&)>& mixer) const {
    Matrix<T> history(std::ssize(frames), lattice_.shape.channels);
    for (Index cell = 0; cell < lattice_.shape.cells; ++cell) {
      if (lattice_.present[cell] == 0) {
        continue;
      }
      for (Index step = 0; step < history.rows(); ++step) {
        history.row(step) = frames[step].row(cell);
      }
      history += mixer(normed(history, "time_norms", layer));
      for (Index step = 0; step < history.rows(); ++step) {
        frames[step].row(cell) = history.row(step);
      }
    }
  }

  AxialOptions options_;
  Lattice lattice_;
  Scope weights_;
  std::vector<std::vector<Line>> lines_;  // for each of the options' axes
};

template <class T>
void run_block(const Problem& problem, const TensorMap& outputs) {
  const AxialBlock<T> block(problem);
  const Tensor& x = problem.input("x");
  parallel_for(x.dim(0), static_cast<double>(x.size()) * x.dim(-1),
               [&](Index b) { block.run(x, outputs.at("out"), b); });
}

}  // namespace

Kernel axial_kernel() {
  return by_storage(run_block<float>, run_block<double>);
}

}  // namespace attncheck::eigen
