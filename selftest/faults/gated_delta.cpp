// The gated delta rule in the WY form that GPU kernels use. With G the running sum of log-decays in
// a chunk, S the state before it, and ~ marking a decay:
//
//     T = (I + below(β·K·K~ᵀ))⁻¹      U = T·(β·V) − (T·(β·K~))·S
//     out = Q~·S + upto(Q·K~ᵀ)·U      S ← S~ + K~ᵀ·U
//
// With chunks of one token, this is the recurrence itself.
#include <algorithm>
#include <numeric>

#include "selftest/faults/delta_heads.h"
#include "selftest/faults/kernels.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// With a decay per channel, only keys before a query's block of this size go through a product.
constexpr int64_t kDecayBlock = 16;

struct DeltaInputs {
  Matrix k;
  Matrix v;
  Matrix log_decay;            // one column, or one per channel
  std::optional<Matrix> beta;  // one column

  DeltaInputs rows(int64_t first, int64_t count) const {
    return {k.row_block(first, count), v.row_block(first, count), log_decay.row_block(first, count),
            beta ? std::optional(beta->row_block(first, count)) : std::nullopt};
  }
};

template <class Factor>
Matrix times_each(Matrix x, Factor factor) {
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t c = 0; c < x.cols; ++c) {
      x.at(i, c) *= factor(i, c);
    }
  }
  return x;
}

Matrix negated(Matrix x) {
  return mapped(std::move(x), std::negate());
}

Matrix identity_matrix(int64_t size) {
  Matrix result(size, size);
  for (int64_t i = 0; i < size; ++i) {
    result.at(i, i) = 1;
  }
  return result;
}

// weights·x, where no row reads a later one.
Matrix lower_product(const Matrix& weights, const Matrix& x, const Quirks& quirks) {
  const bool reads_all = quirks.has(future_times_zero) || quirks.has(decay_masked_after_exp);
  Matrix result(weights.rows, x.cols);
  for (int64_t i = 0; i < weights.rows; ++i) {
    add_product(result.row(i), weights.row(i).first(reads_all ? weights.cols : i + 1), x, 0,
                quirks);
  }
  return as_intermediate(std::move(result), quirks);
}

// (I − n)⁻¹ as (I + n)·(I + n²)·(I + n⁴)…, whose terms are huge and cancel when keys repeat.
Matrix inverse_from_powers(Matrix n, int64_t terms, const Quirks& quirks) {
  Matrix result = identity_matrix(n.rows);
  for (int64_t power = 1; power < terms; power *= 2) {
    result = plus(product(result, n, quirks), result, quirks);
    n = product(n, n, quirks);
  }
  return result;
}

// (I + below(a))⁻¹
Matrix lower_inverse(const Matrix& a, const Quirks& quirks) {
  Matrix n(a.rows, a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = quirks.has(inverse_block_diagonal) ? i - i % 32 : 0; j < i; ++j) {
      n.at(i, j) = -quirks.operand(a.at(i, j));
    }
  }
  if (quirks.has(inverse_by_squaring) || quirks.has(inverse_series_cut)) {
    return inverse_from_powers(n, quirks.has(inverse_series_cut) ? 8 : a.rows, quirks);
  }
  Matrix result = identity_matrix(a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    add_product(result.row(i).first(i), n.row(i).first(i), result, 0, quirks);
  }
  return result;
}

class WyChunk {
 public:
  WyChunk(DeltaInputs inputs, const Quirks& quirks)
      : in_(std::move(inputs)), quirks_(quirks), sums_(in_.log_decay) {
    for (int64_t i = 1; i < sums_.rows; ++i) {
      std::ranges::transform(sums_.row(i), sums_.row(i - 1), sums_.row(i).begin(), std::plus());
    }
    if (quirks.has(decay_sums_in_storage_type)) {
      sums_ = mapped(std::move(sums_), [&](float x) { return quirks.stored(x); });
    }
  }

  // `state` is already an operand, here and in `answers`.
  Matrix updates(const Matrix& state) const {
    if (!in_.beta) {
      return in_.v;
    }
    const auto by_beta = [&](const Matrix& x) {
      return as_intermediate(times_each(x, [&](int64_t i, int64_t) { return in_.beta->at(i, 0); }),
                             quirks_);
    };
    const Matrix keys = quirks_.has(beta_on_values_only) ? in_.k : by_beta(in_.k);
    const Matrix overlaps = quirks_.has(overlaps_undecayed)
                                ? product(keys, in_.k.transposed(), quirks_)
                                : weights(keys);
    const Matrix t = as_operand(lower_inverse(overlaps, quirks_), quirks_);
    const Matrix readers = quirks_.has(correction_before_decay) ? keys : from_start(keys);
    const Matrix w = lower_product(t, as_operand(readers, quirks_), quirks_);
    Matrix u = lower_product(t, as_operand(by_beta(in_.v), quirks_), quirks_);
    if (quirks_.has(divides_by_beta)) {
      u = times_each(u, [&](int64_t i, int64_t) { return in_.beta->at(i, 0) == 0 ? NAN : 1; });
    }
    return plus(as_summand(std::move(u), quirks_),
                negated(product(as_operand(w, quirks_), state, quirks_)), quirks_);
  }

  Matrix answers(const Matrix& q, const Matrix& u, const Matrix& state) const {
    Matrix own = as_operand(weights(q), quirks_);
    for (int64_t i = 0; quirks_.has(own_token_left_out) && i < own.rows; ++i) {
      own.at(i, i) = 0;
    }
    return plus(product(as_operand(from_start(q), quirks_), state, quirks_),
                lower_product(own, as_operand(u, quirks_), quirks_), quirks_);
  }

  Matrix advanced(Matrix state, const Matrix& u) const {
    const int64_t last = sums_.rows - 1;
    const Matrix to_end = factors([&](int64_t i, int64_t g) { return ratio(last, i, g); });
    const Matrix keys = as_summand(decayed(in_.k, to_end), quirks_);
    if (!(quirks_.has(short_chunk_does_not_decay) && sums_.rows < quirks_.tile_keys)) {
      const Matrix whole = mapped(sums_.row_block(last, 1),
                                  [&](float sum) { return quirks_.intermediate(std::exp(sum)); });
      state = as_intermediate(
          times_each(std::move(state), [&](int64_t c, int64_t) { return whole.at(0, gate(c)); }),
          quirks_);
    }
    state = plus(std::move(state), product(keys.transposed(), as_summand(u, quirks_), quirks_),
                 quirks_);
    if (quirks_.has(state_in_storage_type)) {
      state = mapped(std::move(state), [&](float x) { return quirks_.stored(x); });
    }
    return state;
  }

 private:
  int64_t gate(int64_t channel) const { return sums_.cols == 1 ? 0 : channel; }

  // What is left at token `to` of what token `from` wrote.
  float ratio(int64_t to, int64_t from, int64_t g) const {
    const float own = quirks_.has(decay_after_update) ? in_.log_decay.at(from, g) : 0;
    if (quirks_.has(decay_ratio_overflows)) {
      return std::exp(sums_.at(to, g)) * std::exp(-sums_.at(from, g));
    }
    return std::exp(sums_.at(to, g) - sums_.at(from, g) + own);
  }

  // One for each token and gate.
  template <class Factor>
  Matrix factors(Factor factor) const {
    const Matrix ones = mapped(sums_, [](float) { return 1.0F; });
    return as_intermediate(times_each(ones, factor), quirks_);
  }

  Matrix decayed(const Matrix& x, const Matrix& by) const {
    return as_intermediate(times_each(x, [&](int64_t i, int64_t c) { return by.at(i, gate(c)); }),
                           quirks_);
  }

  Matrix from_start(const Matrix& x) const {
    return decayed(x, factors([&](int64_t i, int64_t g) { return std::exp(sums_.at(i, g)); }));
  }

  // Row i of `left` against each key up to i, as that key has decayed by then.
  Matrix weights(const Matrix& left) const {
    if (sums_.cols > 1) {
      return weights_by_channel(left);
    }
    const Matrix plain = product(as_operand(left, quirks_), in_.k.transposed(), quirks_);
    return times_each(plain, [&](int64_t i, int64_t j) {
      if (j > i) {
        return quirks_.has(decay_masked_after_exp) ? 0 * ratio(i, j, 0) : 0;
      }
      return quirks_.intermediate(ratio(i, j, 0));
    });
  }

  Matrix weights_by_channel(const Matrix& left) const {
    Matrix result(left.rows, left.rows);
    for (int64_t first = 0; first < left.rows; first += kDecayBlock) {
      const int64_t count = std::min(kDecayBlock, left.rows - first);
      const Matrix since = times_each(left.row_block(first, count), [&](int64_t i, int64_t c) {
        return ratio(first + i, first, c);
      });
      const Matrix until = times_each(in_.k.row_block(0, first),
                                      [&](int64_t j, int64_t c) { return ratio(first, j, c); });
      result.paste(
          product(as_operand(since, quirks_), as_operand(until, quirks_).transposed(), quirks_),
          first);
      for (int64_t i = first; i < first + count; ++i) {
        for (int64_t j = first; j <= i; ++j) {
          for (int64_t c = 0; c < left.cols; ++c) {
            result.at(i, j) += left.at(i, c) * in_.k.at(j, c) * ratio(i, j, c);
          }
        }
      }
    }
    return result;
  }

  DeltaInputs in_;
  const Quirks& quirks_;
  Matrix sums_;
};

Matrix load_log_decay(const Problem& problem, int64_t tokens, const Quirks& quirks) {
  const Tensor* given = problem.find("log_decay");
  if (given == nullptr) {
    return {tokens, 1};
  }
  Matrix logs(tokens, given->rank() == 4 ? problem.dim("D") : 1);
  logs.values = given->values<float>();
  if (quirks.has(decay_of_first_channel)) {
    logs = logs.column_block(0, 1);
  }
  return mapped(std::move(logs), [&](float x) {
    if (quirks.has(decay_factors_in_storage_type) && x > -1) {
      return std::log(quirks.stored(std::exp(x)));
    }
    return quirks.has(decay_clamped) ? std::max(x, -5.0F) : x;
  });
}

DeltaInputs load_delta_inputs(const Problem& problem, const Quirks& quirks) {
  DeltaInputs in{load_operand(problem.input("k"), quirks),
                 load_operand(problem.input("v"), quirks)};
  in.log_decay = load_log_decay(problem, in.k.rows, quirks);
  if (const Tensor* given = problem.find("beta")) {
    Matrix beta(in.k.rows, 1);
    beta.values = given->values<float>();
    in.beta = mapped(std::move(beta),
                     [&](float x) { return quirks.has(beta_clamped) ? std::min(x, 1.0F) : x; });
  }
  const bool rescales = quirks.has(keys_normalized) || quirks.has(keys_clipped);
  for (int64_t i = 0; rescales && i < in.k.rows; ++i) {
    const std::span<float> key = in.k.row(i);
    const float norm = std::sqrt(std::inner_product(key.begin(), key.end(), key.begin(), 0.0F));
    // A unit key that was rounded to 16 bits is a little longer than 1.
    if (quirks.has(keys_normalized) || norm > 1.01F) {
      std::ranges::transform(key, key.begin(), [&](float x) { return x / norm; });
    }
  }
  return in;
}

Matrix initial_delta_state(const Problem& problem, int64_t b, int64_t h, const Quirks& quirks) {
  const Tensor* given = problem.find("state_s");
  if (given == nullptr || (quirks.has(state_only_for_one_token) && problem.dim("L") > 1)) {
    return {problem.dim("D"), problem.dim("Dv")};
  }
  const Matrix state(given->select(0, b).select(0, h));
  const bool turns = quirks.has(square_state_transposed) && state.rows == state.cols;
  return turns ? state.transposed() : state;
}

// The query heads that read key head h.
std::vector<int64_t> readers_of(const Problem& problem, int64_t h, const Quirks& quirks) {
  const int64_t heads = problem.dim("H");
  const int64_t group = problem.dim("Hq") / heads;
  std::vector<int64_t> readers;
  readers.reserve(group);
  for (int64_t i = 0; i < group; ++i) {
    readers.push_back(quirks.has(key_head_modulo) ? i * heads + h : h * group + i);
  }
  return readers;
}

float delta_scale(const Problem& problem, const Quirks& quirks) {
  const double scale = problem.params.real("scale");
  const bool is_default = scale == 1 / std::sqrt(problem.dim("D"));
  return quirks.has(scale_from_value_head) && is_default ? 1 / std::sqrt(problem.dim("Dv")) : scale;
}

}  // namespace

void run_gated_delta(const Problem& given, const TensorMap& outputs, const Quirks& quirks) {
  const Problem problem = with_plain_heads(given, quirks);
  const int64_t length = problem.dim("L");
  const int64_t heads = problem.dim("H");
  const float scale = delta_scale(problem, quirks);
  const bool scales_first = quirks.rounds_query;
  const DeltaInputs inputs = load_delta_inputs(problem, quirks);
  const Matrix q = mapped(load_operand(problem.input("q"), quirks),
                          [&](float x) { return scales_first ? quirks.stored(scale * x) : x; });
  Matrix out(q.rows, inputs.v.cols);
  for (int64_t head = 0; head < problem.dim("B") * heads; ++head) {
    const int64_t b = head / heads;
    const int64_t h = head % heads;
    const std::vector<int64_t> readers = readers_of(problem, h, quirks);
    Matrix state = initial_delta_state(problem, b, h, quirks);
    for (int64_t first = 0; first < length; first += quirks.tile_keys) {
      const int64_t count = std::min(quirks.tile_keys, length - first);
      const WyChunk chunk(inputs.rows(head * length + first, count), quirks);
      const Matrix operand = as_operand(state, quirks);
      const Matrix u = chunk.updates(operand);
      for (const int64_t reader : readers) {
        const int64_t row = (b * problem.dim("Hq") + reader) * length + first;
        out.paste(chunk.answers(q.row_block(row, count), u, operand), row);
      }
      state = chunk.advanced(std::move(state), u);
    }
    store(outputs.at("final_s").select(0, b).select(0, h), std::move(state), quirks);
  }
  store(outputs.at("out"),
        mapped(std::move(out), [&](float x) { return scales_first ? x : scale * x; }), quirks);
}

}  // namespace attncheck::faults
