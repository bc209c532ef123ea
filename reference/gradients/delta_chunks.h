// The gated delta rule in its chunkwise WY form. It equals the recurrence, but rounds elsewhere, so
// the ensemble differentiates both. docs/budgets.md has the formulas.
#pragma once

#include <algorithm>

#include "reference/gradients/tracked.h"
// After tracked.h, which specializes what the formulas use.
#include "reference/formulas/gated_delta.h"

namespace attncheck::reference {

class DeltaChunk {
  using Tracks = Matrix<Tracked>;

 public:
  DeltaChunk(const Arithmetic<Tracked>& arithmetic, const DeltaTokens<Tracked>& tokens, Index first,
             Index count, const Tracks& state)
      : m(arithmetic), k_(tokens.k.middleRows(first, count)), state_(state) {
    const Tracks sums = tokens.log_decay ? running_sums(tokens.log_decay->middleRows(first, count))
                                         : Tracks::Zero(count, 1);
    // Kernels take a decay's gradient as q·grad.q − k·grad.k, whose terms are rounded apart.
    at_query_ = with_rounded_gradient(sums, 1);
    at_key_ = with_rounded_gradient(sums, kOtherRounding);
    updates_ = tokens.v.middleRows(first, count);
    if (tokens.beta) {
      const Tracks beta = tokens.beta->middleRows(first, count);
      const Tracks keys = times(k_, beta);
      const Tracks inverse = unit_lower_inverse(against_keys(keys));
      const Tracks readers = m.product(inverse, times(keys, exp_of(at_query_)));
      // A product's noise depends on its turn, and compilers take operands in different orders.
      const Tracks recalled = m.product(readers, state_);
      updates_ =
          m.step(m.round(Role::operand, m.product(inverse, times(updates_, beta))) - recalled);
    }
  }

  Tracks read(const Tracks& q) const {
    const Tracks within_chunk = m.product(against_keys(q), updates_);
    return m.step(m.product(times(q, exp_of(at_query_)), state_) + within_chunk);
  }

  Tracks next_state() const {
    const Index last = k_.rows() - 1;
    const Tracks kept = times(state_.transpose(), exp_of(at_query_.row(last))).transpose();
    return m.advance(kept + m.product(keys_seen_from(last).transpose(), updates_));
  }

 private:
  // Noise is a function of the value, so any factor but a power of 2 gives other noise.
  static constexpr double kOtherRounding = 0.7;
  // exp of it is nearly 0 in f64, and unlike -inf it can be subtracted from itself.
  static constexpr double kLeastLogDecay = -700;

  static Tracks exp_of(const Tracks& x) {
    return each(x, [](Tracked element) { return exp(element); });
  }

  // `factors` may have one row or one column.
  Tracks times(const Tracks& x, const Tracks& factors) const {
    return m.step(
        x.cwiseProduct(factors.replicate(x.rows() / factors.rows(), x.cols() / factors.cols())));
  }

  Tracks running_sums(const Tracks& logs) const {
    const Tracked least = kLeastLogDecay;
    Tracks sums = each(logs, [&](Tracked x) { return x < least ? least : x; });
    for (Index t = 1; t < sums.rows(); ++t) {
      sums.row(t) = m.round(Role::accumulator, sums.row(t) + sums.row(t - 1));
    }
    return sums;
  }

  Tracks with_rounded_gradient(const Tracks& x, Tracked factor) const {
    const Tracks fixed = each(x, [](Tracked element) { return as_constant(element); });
    return fixed + m.round(Role::operand, (x - fixed) / factor) * factor;
  }

  // The decay from each token up to t, to t.
  Tracks decays_until(Index t) const {
    return exp_of(at_query_.row(t).replicate(t + 1, 1) - at_key_.topRows(t + 1));
  }

  Tracks keys_seen_from(Index t) const { return times(k_.topRows(t + 1), decays_until(t)); }

  // Each row of x against the decayed keys up to its own.
  Tracks against_keys(const Tracks& x) const {
    const bool per_channel = at_key_.cols() > 1;
    const Tracks plain = per_channel ? Tracks() : project(m, x, k_);
    Tracks weights = Tracks::Zero(x.rows(), x.rows());
    for (Index t = 0; t < x.rows(); ++t) {
      weights.row(t).head(t + 1) =
          per_channel ? project<Tracked>(m, x.row(t), keys_seen_from(t))
                      : times(plain.row(t).head(t + 1), decays_until(t).transpose());
    }
    return weights;
  }

  // (I + the part of `a` below its diagonal)⁻¹
  Tracks unit_lower_inverse(const Tracks& a) const {
    Tracks inverse = Tracks::Identity(a.rows(), a.rows());
    for (Index t = 1; t < a.rows(); ++t) {
      inverse.row(t).head(t) = -m.product(a.row(t).head(t), inverse.topLeftCorner(t, t));
    }
    return inverse;
  }

  const Arithmetic<Tracked>& m;
  Tracks k_;
  const Tracks& state_;
  Tracks at_query_;  // the sums of the log-decays since the chunk began
  Tracks at_key_;
  Tracks updates_;
};

inline Matrix<Tracked> scan_in_chunks(const Arithmetic<Tracked>& m,
                                      const DeltaTokens<Tracked>& tokens,
                                      const std::vector<Matrix<Tracked>>& queries,
                                      Matrix<Tracked> s, std::vector<Matrix<Tracked>>& outs) {
  // As in flash-linear-attention.
  constexpr Index kChunk = 64;
  for (Index first = 0; first < tokens.k.rows(); first += kChunk) {
    const Index count = std::min(kChunk, tokens.k.rows() - first);
    const DeltaChunk chunk(m, tokens, first, count, s);
    for (size_t i = 0; i < queries.size(); ++i) {
      outs[i].middleRows(first, count) = chunk.read(queries[i].middleRows(first, count));
    }
    s = chunk.next_state();
  }
  return s;
}

}  // namespace attncheck::reference
