#include "selftest/faults/linear.h"

#include <algorithm>

#include "selftest/faults/kernels.h"

namespace attncheck::faults {
namespace {

using enum Fault;
using Normalize = LinearOptions::Normalize;

constexpr int64_t kChunk = 32;

void absorb(LinearState& state, const Matrix& b, const Matrix& v, const Quirks& quirks) {
  const Matrix keys = as_summand(b, quirks).transposed();
  const Matrix ones = mapped(Matrix(b.rows, 1), [](float) { return 1.0F; });
  state.s = plus(std::move(state.s), product(keys, as_summand(v, quirks), quirks), quirks);
  state.z = plus(std::move(state.z), product(keys, ones, quirks), quirks);
  if (quirks.has(state_in_storage_type)) {
    state.s = mapped(std::move(state.s), [&](float x) { return quirks.stored(x); });
  }
}

// A chunk's queries against the state and against the first tokens of the chunk itself.
Matrix attend_chunk(const Matrix& a, const Matrix& b, const Matrix& v, const LinearState& state,
                    const LinearOptions& options, const Quirks& quirks) {
  const Matrix queries = as_operand(a, quirks);
  const Matrix values = as_operand(v, quirks);
  const Matrix weights = product(queries, as_operand(b, quirks).transposed(), quirks);
  const Matrix carried = product(queries, state.z, quirks);
  Matrix out = product(queries, as_operand(state.s, quirks), quirks);
  std::vector<Term> terms;
  for (int64_t i = 0; i < a.rows; ++i) {
    const int64_t seen = options.causal ? i + (quirks.has(own_token_left_out) ? 0 : 1) : b.rows;
    float den = carried.at(i, 0);
    terms.clear();
    for (int64_t j = 0; j < seen; ++j) {
      den += quirks.summand(weights.at(i, j));
      terms.push_back({quirks.operand(weights.at(i, j)), values.row(j).data()});
    }
    for (int64_t j = seen; quirks.has(future_times_zero) && j < b.rows; ++j) {
      terms.push_back({0 * weights.at(i, j), values.row(j).data()});
    }
    add_terms(out.row(i), terms, quirks);
    for (float& element : out.row(i)) {
      element = linear_normalized(quirks.intermediate(element), quirks.intermediate(den), options,
                                  quirks);
    }
  }
  return as_intermediate(std::move(out), quirks);
}

void spoil_initial_state(LinearState& state, int64_t length, const Quirks& quirks) {
  const bool forgets = (quirks.has(state_only_for_one_token) && length > 1) ||
                       (quirks.has(empty_call_clears_state) && length == 0);
  if (forgets) {
    state.s = Matrix(state.s.rows, state.s.cols);
  }
  if (forgets || quirks.has(z_restarted)) {
    state.z = Matrix(state.z.rows, 1);
  }
  if (quirks.has(square_state_transposed) && state.s.rows == state.s.cols) {
    state.s = state.s.transposed();
  }
}

}  // namespace

Matrix linear_features(const Matrix& x, float offset, float scale, bool use_elu1,
                       const Quirks& quirks) {
  return mapped(x, [&](float value) {
    const float shifted = quirks.intermediate(value + offset);
    return quirks.intermediate(scale * (use_elu1 ? elu1(shifted, quirks) : shifted));
  });
}

float linear_normalized(float num, float den, const LinearOptions& options, const Quirks& quirks) {
  if (options.normalize == Normalize::none) {
    return num;
  }
  if (options.normalize == Normalize::epsilon) {
    const bool clamps = quirks.has(epsilon_as_floor) && den >= 0;
    return num / (clamps ? std::max(den, options.epsilon) : den + options.epsilon);
  }
  const float size = quirks.has(guard_without_abs) ? den : std::abs(den);
  const float threshold = quirks.has(guard_too_eager) ? 1e-6F : 1e-10F;
  return size <= threshold && !quirks.has(guard_missing) ? 0 : num / (den + 1e-20F);
}

LinearOptions linear_options(const Params& params, const Quirks& quirks) {
  LinearOptions options{.elu1 = params.word("feature_map") == "elu1",
                        .offset = static_cast<float>(params.real("offset")),
                        .scale = static_cast<float>(params.real("scale")),
                        .causal = params.flag("causal"),
                        .epsilon = static_cast<float>(params.real("epsilon"))};
  if (params.word("normalize") != "guard") {
    options.normalize = params.word("normalize") == "none" ? Normalize::none : Normalize::epsilon;
  }
  if (quirks.has(scale_assumed_to_cancel) && options.normalize != Normalize::none) {
    options.scale = 1;
  }
  return options;
}

LinearStates::LinearStates(const Tensor* s, const Tensor* z, int64_t heads, int64_t channels,
                           int64_t value_channels)
    : channels_(channels),
      all_{Matrix(heads * channels, value_channels), Matrix(heads * channels, 1)} {
  if (s != nullptr) {
    all_.s.values = s->values<float>();
  }
  if (z != nullptr) {
    all_.z.values = z->values<float>();
  }
}

LinearState LinearStates::get(int64_t head) const {
  return {all_.s.row_block(head * channels_, channels_),
          all_.z.row_block(head * channels_, channels_)};
}

void LinearStates::set(int64_t head, const LinearState& state) {
  all_.s.paste(state.s, head * channels_);
  all_.z.paste(state.z, head * channels_);
}

void LinearStates::write(const TensorMap& outputs, const Quirks& quirks) const {
  store(outputs.at("final_s"), all_.s, quirks);
  store(outputs.at("final_z"), all_.z, quirks);
}

float elu1(float x, const Quirks& quirks) {
  if (x > 0) {
    return x + 1 + (quirks.has(elu1_blends_branches) ? 0 * std::exp(x) : 0);
  }
  return quirks.has(elu1_cancels) ? quirks.stored(std::exp(x) - 1) + 1
                                  : quirks.flushed(std::exp(x));
}

Matrix attend_linear(const Matrix& q, const Matrix& k, const Matrix& v, LinearState& state,
                     const LinearOptions& options, const Quirks& quirks) {
  const int64_t length = q.rows;
  const float key_offset = quirks.has(offset_on_queries_only) ? 0 : options.offset;
  const Matrix a = linear_features(q, options.offset, options.scale, options.elu1, quirks);
  const Matrix b = linear_features(k, key_offset, 1, options.elu1, quirks);
  const bool chunk_by_chunk = options.causal || quirks.has(global_sum_stops_at_chunk);
  spoil_initial_state(state, length, quirks);

  Matrix out(length, v.cols);
  for (int64_t first = 0; first < length; first += kChunk) {
    const int64_t count = std::min(kChunk, length - first);
    const Matrix keys = b.row_block(first, count);
    const Matrix values = v.row_block(first, count);
    if (chunk_by_chunk) {
      out.paste(attend_chunk(a.row_block(first, count), keys, values, state, options, quirks),
                first);
    }
    if (!(quirks.has(short_chunk_missing_from_state) && first > 0 && count < kChunk)) {
      absorb(state, keys, values, quirks);
    }
  }
  if (!chunk_by_chunk) {
    out = attend_chunk(a, Matrix(0, b.cols), Matrix(0, v.cols), state, options, quirks);
  }
  if (quirks.has(chunk_padding_enters_state) && length > kChunk) {
    const Matrix padding(round_up(length, kChunk) - length, k.cols);
    absorb(state, linear_features(padding, key_offset, 1, options.elu1, quirks),
           Matrix(padding.rows, v.cols), quirks);
  }
  return out;
}

void run_linear(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const LinearOptions options = linear_options(problem.params, quirks);
  const int64_t heads = problem.dim("B") * problem.dim("H");
  const int64_t length = problem.dim("L");
  const Matrix q(problem.input("q"));
  const Matrix k(problem.input("k"));
  const Matrix v(problem.input("v"));
  const Tensor* initial = problem.find("state_s");
  LinearStates states(initial, problem.find("state_z"), heads, q.cols, v.cols);
  Matrix out(v.rows, v.cols);
  for (int64_t head = 0; head < heads; ++head) {
    const int64_t first = head * length;
    LinearState state = states.get(head);
    out.paste(attend_linear(q.row_block(first, length), k.row_block(first, length),
                            v.row_block(first, length), state, options, quirks),
              first);
    states.set(head, state);
  }
  store(outputs.at("out"), std::move(out), quirks);
  states.write(outputs, quirks);
  if (quirks.has(state_updated_in_place) && initial != nullptr) {
    initial->copy_from(outputs.at("final_s"));
  }
}

}  // namespace attncheck::faults
