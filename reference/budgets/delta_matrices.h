// The matrices that the delta rule's budget carries from token to token.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "reference/budgets/error_model.h"

namespace attncheck::reference::delta {

using Numbers = std::vector<double>;

// Σ x·y
inline double inner(const Numbers& x, const Numbers& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

// A symmetric [D, D] matrix of second moments over the channels of the state.
class Moments {
 public:
  explicit Moments(int64_t d) : d_(d), cells_(d * d), image_(d) {}

  double diagonal(int64_t c) const { return cells_[c * d_ + c]; }
  void add_to_diagonal(int64_t c, double variance) { cells_[c * d_ + c] += variance; }

  // xᵀ·M·x
  double along(const Numbers& x) {
    std::ranges::fill(image_, 0);
    for (int64_t c = 0; c < d_; ++c) {
      add_multiple(x[c], &cells_[c * d_], image_.data());
    }
    return std::max(inner(x, image_), 0.0);
  }

  // M ← diag(factors)·M·diag(factors)
  void decay(const Numbers& factors) {
    for (int64_t c = 0; c < d_; ++c) {
      double* row = &cells_[c * d_];
      const double own = factors[c];
      for (int64_t other = 0; other < d_; ++other) {
        row[other] *= own * factors[other];
      }
    }
  }

  // M ← M + variance·k·kᵀ
  void add(const Numbers& k, double variance) {
    for (int64_t c = 0; c < d_; ++c) {
      add_multiple(variance * k[c], k.data(), &cells_[c * d_]);
    }
  }

  // M ← (I − β·k·kᵀ)·M·(I − β·k·kᵀ) + variance·k·kᵀ. Returns kᵀ·M·k from before.
  double correct_and_add(const Numbers& k, double beta, double variance) {
    const double seen = along(k);
    const double half = (square(beta) * seen + variance) / 2;
    for (int64_t c = 0; c < d_; ++c) {
      image_[c] = half * k[c] - beta * image_[c];
    }
    for (int64_t c = 0; c < d_; ++c) {
      double* row = &cells_[c * d_];
      const double own_k = k[c];
      const double own_image = image_[c];
      for (int64_t other = 0; other < d_; ++other) {
        row[other] += own_k * image_[other] + own_image * k[other];
      }
    }
    return seen;
  }

  // Takes `share` out of M, and adds it to `to` if there is one.
  void release(double share, Moments* to) {
    for (size_t i = 0; to != nullptr && i < cells_.size(); ++i) {
      to->cells_[i] += share * cells_[i];
    }
    for (double& cell : cells_) {
      cell *= 1 - share;
    }
  }

 private:
  void add_multiple(double factor, const double* from, double* to) const {
    for (int64_t i = 0; i < d_; ++i) {
      to[i] += factor * from[i];
    }
  }

  int64_t d_;
  Numbers cells_;
  Numbers image_;
};

// A [D, Dv] matrix that the recurrence acts on.
class Columns {
 public:
  Columns(int64_t d, int64_t dv) : cells(d * dv), sums(dv), squares(dv), dv_(dv) {}

  double* row(int64_t c) { return &cells[c * dv_]; }

  // Sets `sums` to x·S, and `squares` to the sum of the squares of its terms.
  void read(const Numbers& x) {
    std::ranges::fill(sums, 0);
    std::ranges::fill(squares, 0);
    for (int64_t c = 0; c < std::ssize(x); ++c) {
      const double* from = row(c);
      const double factor = x[c];
      for (int64_t e = 0; e < dv_; ++e) {
        const double term = factor * from[e];
        sums[e] += term;
        squares[e] += term * term;
      }
    }
  }

  // What errors relative to each term of the last reading are relative to, squared.
  double typical(int64_t e) const { return std::max(square(sums[e]), squares[e]); }

  void add_outer(const Numbers& k, const Numbers& u) {
    for (int64_t c = 0; c < std::ssize(k); ++c) {
      double* to = row(c);
      const double factor = k[c];
      for (int64_t e = 0; e < dv_; ++e) {
        to[e] += factor * u[e];
      }
    }
  }

  Numbers cells;
  Numbers sums;
  Numbers squares;

 private:
  int64_t dv_;
};

}  // namespace attncheck::reference::delta
