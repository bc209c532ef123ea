// The chunkwise form. With S the state before a chunk and ~ marking a decay,
//
//     U   = (I + β·below(K·K~ᵀ))⁻¹ · β·(V − K~·S)
//     out = Q~·S + upto(Q·K~ᵀ)·U
//     S  ← S~ + K~ᵀ·U
//
// Decays are running products, never quotients, so they can underflow but not overflow.
#include <algorithm>

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/eigen/kernels.h"
#include "optimized/eigen/matrix.h"

namespace attncheck::eigen {
namespace {

// Work within a chunk grows with its square.
constexpr Index kDeltaChunk = 32;

template <class T>
class DeltaChunk {
 public:
  // `decays` has a factor for each element of `keys`.
  DeltaChunk(const Matrix<T>& keys, const Matrix<T>& decays)
      : keys_(keys), decays_(decays), from_start_(decays) {
    for (Index i = 1; i < keys.rows(); ++i) {
      from_start_.row(i) *= from_start_.row(i - 1);
    }
  }

  Matrix<T> updates(const Matrix<T>& values, const Matrix<T>& beta, const Matrix<T>& state) const {
    const Matrix<T> overlaps = weights(keys_);
    Matrix<T> u = values - Ops<T>::product(keys_ * from_start_, state);
    // Forward substitution, which reads no later row.
    for (Index i = 0; i < u.rows(); ++i) {
      for (Index j = 0; j < i; ++j) {
        u.row(i) -= overlaps(i, j) * u.row(j);
      }
      u.row(i) *= beta(0, i);
    }
    return u;
  }

  Matrix<T> answers(const Matrix<T>& queries, const Matrix<T>& u, const Matrix<T>& state) const {
    const Flags past = band(u.rows(), u.rows(), -u.rows(), 0);
    return Ops<T>::product(queries * from_start_, state) +
           Ops<T>::visible_product(weights(queries), past, u);
  }

  void advance(const Matrix<T>& u, Matrix<T>& state) const {
    Matrix<T> aged = keys_;
    for (Index i = 0; i < aged.rows(); ++i) {
      age(aged, i);
    }
    for (Index d = 0; d < state.rows(); ++d) {
      state.row(d) *= from_start_(aged.rows() - 1, d);
    }
    state += Ops<T>::product(aged.transpose(), u);
  }

 private:
  // Takes the keys before token i through its decay.
  void age(Matrix<T>& keys, Index i) const { keys.topRows(i).rowwise() *= decays_.row(i); }

  // Row i of `left` against each key up to i, as that key has decayed by then.
  Matrix<T> weights(const Matrix<T>& left) const {
    Matrix<T> result = Matrix<T>::Zero(keys_.rows(), keys_.rows());
    Matrix<T> aged = keys_;
    for (Index i = 0; i < aged.rows(); ++i) {
      age(aged, i);
      for (Index j = 0; j <= i; ++j) {
        result(i, j) = (left.row(i) * aged.row(j)).sum();
      }
    }
    return result;
  }

  Matrix<T> keys_;
  Matrix<T> decays_;
  Matrix<T> from_start_;
};

// [tokens, D]
template <class T>
Matrix<T> decay_factors(const Problem& problem, Index b, Index h, Index first, Index end) {
  const Tensor* log_decay = problem.find("log_decay");
  if (log_decay == nullptr) {
    return Matrix<T>::Ones(end - first, problem.dim("D"));
  }
  Matrix<T> factors = Ops<T>::exp(Ops<T>::read(head_of(*log_decay, b, h).slice(0, first, end)));
  if (log_decay->rank() == 4) {
    return factors;
  }
  return factors.transpose().replicate(1, problem.dim("D"));
}

template <class T>
void scan_delta_head(const Problem& problem, const TensorMap& outputs, Index b, Index h) {
  const Index group = problem.dim("Hq") / problem.dim("H");
  const auto scale = static_cast<T>(problem.params.real("scale"));
  Matrix<T> state = Matrix<T>::Zero(problem.dim("D"), problem.dim("Dv"));
  if (const Tensor* initial = problem.find("state_s")) {
    state = Ops<T>::read(head_of(*initial, b, h));
  }
  for (Index first = 0; first < problem.dim("L"); first += kDeltaChunk) {
    const Index end = std::min(first + kDeltaChunk, problem.dim("L"));
    const auto input = [&](const char* name, Index head) {
      return Ops<T>::read(head_of(problem.input(name), b, head).slice(0, first, end));
    };
    const DeltaChunk<T> chunk(input("k", h), decay_factors<T>(problem, b, h, first, end));
    const Matrix<T> u = problem.find("beta") == nullptr
                            ? input("v", h)
                            : chunk.updates(input("v", h), input("beta", h), state);
    for (Index reader = h * group; reader < (h + 1) * group; ++reader) {
      Ops<T>::write(scale * chunk.answers(input("q", reader), u, state),
                    head_of(outputs.at("out"), b, reader).slice(0, first, end));
    }
    chunk.advance(u, state);
  }
  Ops<T>::write(state, head_of(outputs.at("final_s"), b, h));
}

template <class T>
void run_gated_delta(const Problem& problem, const TensorMap& outputs) {
  const Index heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * kDeltaChunk;
  parallel_for(problem.dim("B") * heads, work, [&](Index index) {
    scan_delta_head<T>(problem, outputs, index / heads, index % heads);
  });
}

}  // namespace

Kernel gated_delta_kernel() {
  return by_storage(run_gated_delta<float>, run_gated_delta<double>);
}

}  // namespace attncheck::eigen
