// The delta rule corrects its own errors, which no bound in absolute values can see: such a bound
// grows exponentially. So this carries the errors' covariance through the recurrence instead.
//
// The columns of the state never mix and obey the same dynamics. Each is divided by its largest
// input, and then they share one covariance, fed at each token by the noisiest of them.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "core/parallel.h"
#include "core/vector_loops.h"
#include "reference/budgets/budgets.h"
#include "reference/budgets/delta_matrices.h"
#include "reference/budgets/delta_noise.h"
#include "reference/budgets/error_model.h"
#include "reference/head_groups.h"
#include "reference/table.h"

namespace attncheck::reference {
namespace delta {
namespace {

// Sums of bounded errors have thinner tails than a Gaussian, which passes 8σ once in 10^15.
constexpr double kSigmas = 8;

// What a kernel may put in place of a log-decay of -inf. Its exp is 0 in f32.
constexpr double kStandInForInfinity = 200;

// An update passes four roundings in the WY form: β·v or β·k, the inverse, their product, and
// itself. They act on different terms of its size, about two on each.
constexpr double kRoundingsPerUpdate = 2;

class Head {
 public:
  Head(const Problem& problem, const ErrorModel& model, int64_t b, int64_t h)
      : problem_(problem), model_(model), noise_(problem, model), b_(b), h_(h) {
    for (int64_t reader = heads_.queries.begin; reader < heads_.queries.end; ++reader) {
      queries_.push_back(finite_values("q", reader));
    }
    if (problem.params.flag("qk_norm")) {
      normalize_queries_and_keys();
    }
    const Numbers initial = finite_values("state_s", h);
    std::ranges::copy(initial, state_.cells.begin());
    normalize_columns();
  }

  void run(Allowances& allowances) {
    Allowance& out = allowances.outputs.at("out");
    for (int64_t t = 0; t < length_; ++t) {
      stop_if_cancelled();
      key_.assign(k_.begin() + t * d_, k_.begin() + (t + 1) * d_);
      vectorized([&] {
        decay(t);
        absorb(t);
      });
      for (int64_t i = 0; i < heads_.queries.size(); ++i) {
        const int64_t row = (b_ * out_heads_ + heads_.first_out + i) * length_ + t;
        vectorized([&] { answer(&queries_[i][t * d_], t, row * dv_, out); });
      }
    }
    write_state(allowances.outputs.at("final_s"));
  }

  RangeWatch range;

 private:
  // What reads NaN or Inf is judged by class, and must not spoil the budget of the rest.
  Numbers finite_values(const char* name, int64_t head, double for_infinity = 0) const {
    const Tensor* tensor = problem_.find(name);
    Numbers values = tensor ? tensor->select(0, b_).select(0, head).values() : Numbers();
    for (double& value : values) {
      value = std::isfinite(value) ? value : value < 0 ? -for_infinity : 0;
    }
    return values;
  }

  // Returns the least that a row was divided by, squared.
  double normalize_rows(Numbers& rows) {
    double least = INFINITY;
    for (auto row = rows.begin(); row != rows.end(); row += d_) {
      const double squares = std::inner_product(row, row + d_, row, 1 / kInverseNormEpsilon);
      std::transform(row, row + d_, row, [&](double x) { return x / std::sqrt(squares); });
      range.note(Role::accumulator, squares);
      range.note(Role::intermediate, squares);
      least = std::min(least, squares);
    }
    return least;
  }

  void normalize_queries_and_keys() {
    double least = normalize_rows(k_);
    for (Numbers& query : queries_) {
      least = std::min(least, normalize_rows(query));
    }
    noise_.add_normalization(model_, d_, least);
  }

  void normalize_columns() {
    for (const Numbers* values : {&v_, &state_.cells}) {
      for (size_t i = 0; i < values->size(); ++i) {
        units_[i % dv_] = std::max(units_[i % dv_], std::abs((*values)[i]));
      }
    }
    for (Numbers* values : {&v_, &state_.cells}) {
      for (size_t i = 0; i < values->size(); ++i) {
        (*values)[i] = units_[i % dv_] > 0 ? (*values)[i] / units_[i % dv_] : 0;
      }
    }
  }

  // Also adds the errors of the state itself in this step.
  void decay(int64_t t) {
    const int64_t gates = std::ssize(log_decay_) / length_;
    for (int64_t c = 0; c < gates; ++c) {
      const int64_t oldest = t - kLongestChunk;
      decay_sums_[c] += std::abs(log_decay_[t * gates + c]);
      decay_sums_[c] -= oldest >= 0 ? std::abs(log_decay_[oldest * gates + c]) : 0;
      factors_[c] = std::exp(log_decay_[t * gates + c]);
    }
    if (gates == 1) {
      std::ranges::fill(factors_, factors_[0]);
    }
    if (gates > 0) {
      for (Moments* moments : {&open_, &settled_, &energy_}) {
        moments->decay(factors_);
      }
    }
    for (int64_t c = 0; c < d_; ++c) {
      const double sum = std::abs(decay_sums_[gates == 1 ? 0 : c]);
      const double unit = noise_.per_step + model_.u * sum;
      const double factor = factors_[c];
      double* state = state_.row(c);
      double* drift = drift_.row(c);
      double* written = written_.row(c);
      for (int64_t e = 0; e < dv_; ++e) {
        state[e] *= factor;
        drift[e] = drift[e] * factor + unit * state[e];
        written[e] *= kKeptInChunk * factor;
      }
      const double largest = largest_size_up_to(INFINITY, std::span(state, dv_));
      // On repeated tokens each element keeps rounding to a side of its own, which `drift` misses
      // where the correction takes out only what lies along the key.
      settled_.add_to_diagonal(c, rounding_variance(unit * largest) +
                                      repeats_.ever * rounding_variance(noise_.per_step * largest));
      largest_state_ = std::max(largest_state_, largest);
    }
  }

  // Sets `update_` to u. Returns the square of what its roundings are relative to.
  double form_update(int64_t t) {
    if (corrects_) {
      state_.read(key_);
    }
    const double beta = corrects_ ? beta_[t] : 1;
    double largest = 0;
    for (int64_t e = 0; e < dv_; ++e) {
      const double v = v_[t * dv_ + e];
      update_[e] = corrects_ ? beta * (v - state_.sums[e]) : v;
      const double size = square(beta) * (square(v) + (corrects_ ? state_.typical(e) : 0));
      largest = std::max(largest, size);
      mean_sizes_ += size / static_cast<double>(dv_);
    }
    largest_sizes_ += largest;
    largest_state_ = std::max(largest_state_, std::sqrt(largest));
    largest_key_ = std::max(largest_key_, std::sqrt(inner(key_, key_)));
    return largest;
  }

  // The inverse also weighs the state, so each chunk passes on a share of the error before it.
  void note_feedback(double beta) {
    const double strength = std::abs(beta) * inner(key_, key_);
    // The squared length of a row of entries s·(1 − s)^i, which stop shrinking at s = 2.
    const double row = strength / std::max(2 - strength, 2.0 / kLongestChunk);
    feedback_ *= kKeptInChunk * std::ranges::max(factors_);
    feedback_ += std::min(repeats_.recent, 1.0) * noise_.operand_unit * strength * std::sqrt(row);
    largest_feedback_ = std::max(largest_feedback_, feedback_);
  }

  void absorb(int64_t t) {
    const double size = form_update(t);
    state_.add_outer(key_, update_);
    written_.add_outer(key_, update_);
    // Without beta, the roundings of a chunk's weights never reach the state.
    open_.release(1 / kMeanChunk, corrects_ ? &settled_ : nullptr);
    double fresh = noise_.operand * size;
    if (corrects_) {
      const double beta = beta_[t];
      // The inverse's entries weigh the chunk's earlier values, and those of β·k·kᵀ its updates.
      energy_.release(1 / kMeanChunk, nullptr);
      const double earlier = square(beta) * energy_.correct_and_add(key_, beta, size);
      repeats_ = counter_.count(t, key_, beta);
      note_feedback(beta);
      const double echo = square(beta) * open_.along(key_) / kRoundingsPerUpdate;
      fresh = noise_.operand * (kRoundingsPerUpdate * size + (1 + repeats_.recent) * earlier);
      settled_.correct_and_add(key_, beta, fresh + echo);
      drift_.read(key_);
      std::ranges::transform(drift_.sums, update_.begin(), [&](double x) { return -beta * x; });
      drift_.add_outer(key_, update_);
    }
    open_.add(key_, fresh);
    // The key, times its decay, is rounded channel by channel.
    for (int64_t c = 0; c < d_; ++c) {
      open_.add_to_diagonal(c, noise_.operand * size * square(key_[c]));
      if (!corrects_) {
        settled_.add_to_diagonal(c, noise_.summand * size * square(key_[c]));
      }
    }
  }

  // An underflow in an operand or in a decayed key, against the largest thing that it multiplies.
  double underflow(Role role, int64_t tokens, int64_t e) const {
    const double tiny = std::max(model_.format(role).tiny, model_.format(Role::state).tiny);
    return tiny * std::sqrt(static_cast<double>(d_ + tokens)) * (1 + largest_key_) *
           (1 + largest_state_ * units_[e]);
  }

  // `shared` is a variance from the common covariance, and `own` one of this element alone.
  void write(Allowance& to, int64_t position, double shared, double own, double floor) const {
    const double unit = units_[position % dv_];
    // The mean column's share of the noisiest one's. The floor allows for uneven sequences.
    const double mean_share =
        largest_sizes_ > 0 ? std::max(mean_sizes_ / largest_sizes_, 0.125) : 1;
    const double budget = kSigmas * unit * std::sqrt(shared + own) + floor;
    to.budget[position] = largest_feedback_ < 1 ? budget / (1 - largest_feedback_) : kUnjudged;
    to.sigma[position] = square(unit) * (mean_share * shared + own) + square(floor / 16);
  }

  void answer(const double* q, int64_t t, int64_t first, Allowance& out) {
    double largest_q = 0;
    for (int64_t c = 0; c < d_; ++c) {
      query_[c] = scale_ * q[c];
      largest_q = std::max(largest_q, std::abs(query_[c]));
    }
    const double shared = open_.along(query_) + settled_.along(query_);
    const double reach = std::max(1.0, std::abs(scale_)) + std::sqrt(inner(query_, query_));
    state_.read(query_);
    drift_.read(query_);
    written_.read(query_);
    double* magnitude = &out.magnitude[first];
    for (int64_t c = 0; c < d_; ++c) {
      const double* state = state_.row(c);
      const double factor = query_[c];
      for (int64_t e = 0; e < dv_; ++e) {
        magnitude[e] += std::abs(factor * state[e]);
      }
    }
    for (int64_t e = 0; e < dv_; ++e) {
      // The decayed query, and the state or a chunk's weights, are operands. The state before the
      // chunk and what the chunk wrote are read apart, and may cancel.
      const double parts = std::max(state_.typical(e), written_.typical(e));
      const double own = (2 * noise_.operand + noise_.query) * parts +
                         noise_.lean * square(state_.sums[e]) + drift_variance(drift_.typical(e));
      write(out, first + e, shared, own, reach * underflow(Role::operand, t, e));
      magnitude[e] *= units_[e];
      range.note(Role::intermediate, std::abs(state_.sums[e]) * units_[e]);
    }
    range.note(Role::query, largest_q);
    range.note(Role::operand, reach * largest_key_ / std::min(1.0, std::abs(scale_)));
  }

  // Roundings that lean one way throughout use about a third of their largest size.
  static double drift_variance(double squared_drift) { return squared_drift / 9; }

  void write_state(Allowance& final_s) {
    const double relative = (corrects_ ? 2 * noise_.operand : noise_.summand) + noise_.lean;
    const int64_t head = b_ * problem_.dim(state_heads(problem_)) + h_;
    for (int64_t c = 0; c < d_; ++c) {
      const double shared =
          std::max(settled_.diagonal(c) + (corrects_ ? open_.diagonal(c) : 0), 0.0);
      for (int64_t e = 0; e < dv_; ++e) {
        const int64_t position = (head * d_ + c) * dv_ + e;
        const double value = state_.row(c)[e];
        const double parts = std::max(square(value), square(written_.row(c)[e]));
        const double own = relative * parts + drift_variance(square(drift_.row(c)[e]));
        write(final_s, position, shared, own,
              underflow(corrects_ ? Role::operand : Role::summand, length_, e));
        final_s.magnitude[position] = std::abs(value) * units_[e];
      }
    }
    const double largest = largest_state_ * std::ranges::max(units_);
    for (const Role role : {Role::operand, Role::state, Role::accumulator}) {
      range.note(role, largest);
    }
    range.note(Role::operand, corrects_ ? square(largest_key_) : largest_key_);
  }

  const Problem& problem_;
  const ErrorModel& model_;
  Noise noise_;
  int64_t b_;
  int64_t h_;
  int64_t length_ = problem_.dim("L");
  int64_t d_ = problem_.dim("D");
  int64_t dv_ = problem_.dim("Dv");
  double scale_ = problem_.params.real("scale");
  bool corrects_ = problem_.find("beta") != nullptr;
  DeltaHeads heads_ = delta_heads_of(problem_, h_);
  int64_t out_heads_ = problem_.output_spec("out").shape[1];

  std::vector<Numbers> queries_;
  Numbers k_ = finite_values("k", heads_.key);
  Numbers v_ = finite_values("v", h_);
  Numbers beta_ = finite_values("beta", h_);
  Numbers log_decay_ = finite_values("log_decay", h_, kStandInForInfinity);
  Numbers units_ = Numbers(dv_);  // what each column is divided by

  Columns state_{d_, dv_};
  Columns drift_{d_, dv_};    // the state's error if every step errs to the same side
  Columns written_{d_, dv_};  // the part of the state that the longest chunk wrote
  RepeatCounter counter_;
  Repeats repeats_;  // of the last token
  // A chunkwise kernel leaves an error open, that is uncorrected, until its chunk ends.
  Moments open_{d_};
  Moments settled_{d_};
  Moments energy_{d_};  // of the chunk's values in the state

  Numbers key_;
  Numbers query_ = Numbers(d_);
  Numbers update_ = Numbers(dv_);
  Numbers factors_ = Numbers(d_, 1);
  Numbers decay_sums_ = Numbers(d_);
  double feedback_ = 0;
  double largest_feedback_ = 0;  // from 1 on, a chunkwise kernel may diverge
  double mean_sizes_ = 0;
  double largest_sizes_ = 0;
  double largest_state_ = 0;  // or update
  double largest_key_ = 0;    // in norm
};

double work(const Problem& problem) {
  const double gates = problem.find("log_decay") ? count_of(problem, "log_decay") : 0;
  const double passes = count_of(problem, "q") + 4 * count_of(problem, "k");
  const double states_per_key = size_of(problem, state_heads(problem)) / size_of(problem, "H");
  return passes * states_per_key * size_of(problem, "Dv") + gates * kFunctionWork;
}

}  // namespace
}  // namespace delta

ClosedForm gated_delta_budget(const Problem& problem, const Precision& precision) {
  const ErrorModel model(problem, precision);
  const int64_t per_item = problem.dim(state_heads(problem));
  const int64_t heads = problem.dim("B") * per_item;
  Allowances allowances;
  for (const TensorSpec& spec : problem.output_specs) {
    Allowance& allowance = allowances.outputs[spec.name] = allowance_for(spec);
    allowance.longest_sum = static_cast<double>(problem.dim("L") + problem.dim("D"));
    // All rows of a head read one state, and share its errors.
    allowance.independent_rows =
        static_cast<double>(heads * std::min(problem.dim("D"), problem.dim("Dv")));
  }
  std::vector<RangeWatch> ranges(heads);
  parallel_for(heads, [&](int64_t i) {
    delta::Head head(problem, model, i / per_item, i % per_item);
    head.run(allowances);
    ranges[i] = head.range;
  });
  RangeWatch range;
  for (const RangeWatch& part : ranges) {
    range.merge(part);
  }
  allowances.out_of_range = range.overflow(precision);
  return {std::move(allowances)};
}

Entry gated_delta_entry() {
  return {delta::work, gated_delta_budget, "propagated variance"};
}

}  // namespace attncheck::reference
