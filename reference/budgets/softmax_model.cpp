#include "reference/budgets/softmax_model.h"

#include <numeric>
#include <ranges>

#include "core/stored/stored.h"
#include "core/weighting.h"
#include "reference/selected_keys.h"

namespace attncheck::reference {
namespace {

void add_narrow_copies(fast::Moments& moments) {
  if (std::ranges::all_of(moments.sizes, fast::is_moderate)) {
    moments.narrow_sizes.assign(moments.sizes.begin(), moments.sizes.end());
    moments.narrow_squares.assign(moments.squares.begin(), moments.squares.end());
  }
}

}  // namespace

fast::Moments moments_of(const Tensor& matrix, std::vector<WildValue>& wild, double factor) {
  fast::Moments moments{matrix.dim(1), matrix.values()};
  moments.sizes.resize(moments.values.size());
  moments.squares.resize(moments.values.size());
  for (int64_t i = 0; i < std::ssize(moments.values); ++i) {
    double& value = moments.values[i] *= factor;
    if (is_wild(value)) {
      wild.push_back({i / moments.columns, i % moments.columns});
      value = 0;
    }
    moments.sizes[i] = std::abs(value);
    moments.squares[i] = square(value);
  }
  return moments;
}

KeyHead::KeyHead(const Problem& problem, int64_t b, int64_t h) {
  const Tensor* kv_len = problem.find("kv_len");
  keys = kv_len ? static_cast<int64_t>(kv_len->at({b})) : problem.dim("Lk");
  k = moments_of(problem.input("k").select(0, b).select(0, h).slice(0, 0, keys), wild_k);
  v = moments_of(problem.input("v").select(0, b).select(0, h).slice(0, 0, keys), wild_v);
  for (auto row = k.sizes.begin(); row != k.sizes.end(); row += k.columns) {
    key_sizes.push_back(std::accumulate(row, row + k.columns, 0.0));
  }
  value_means.resize(v.columns);
  for (auto row = v.values.begin(); row != v.values.end(); row += v.columns) {
    for (int64_t c = 0; c < v.columns; ++c) {
      value_means[c] += row[c] / static_cast<double>(keys);
    }
  }
  largest_value = v.sizes.empty() ? 0 : std::ranges::max(v.sizes);
  // From here on, the copies take less time than they save. f64 kernels need a finer bound.
  constexpr int64_t kManyRows = 512;
  if (keys >= kManyRows && problem.dim("Lq") >= kManyRows && problem.storage != DType::f64) {
    add_narrow_copies(k);
    add_narrow_copies(v);
  }
}

fast::ScoreErrors score_errors(const Problem& problem, const ErrorModel& model) {
  const double depth = static_cast<double>(problem.dim("D")) + 2;
  // An eager kernel may scale k as well as q.
  const double operands[] = {model.unit(Role::query), model.unit(Role::intermediate),
                             model.narrowing("q"), model.narrowing("k")};
  const double tanh = problem.params.real("softcap") > 0 ? model.unit(Role::tanh) : 0;
  fast::ScoreErrors errors{.per_size = model.a * depth,
                           .per_key_size = one_underflow(model.format(Role::query)),
                           .plain = kFew * model.a,
                           .stored = model.unit(Role::score),
                           .tanh = tanh,
                           .exp = model.unit(Role::exp),
                           .per_square = 0,
                           .per_peak = summation_variance(depth, model.u),
                           .plain_variance = kFew * rounding_variance(model.u),
                           .stored_variance = rounding_variance(model.unit(Role::score)),
                           .tanh_variance = square(tanh),
                           .exp_variance = rounding_variance(model.unit(Role::exp))};
  for (const double unit : operands) {
    errors.per_size += unit * (1 + unit);
    (model.format(Role::operand).truncates ? errors.per_peak : errors.per_square) +=
        rounding_variance(unit);
  }
  return errors;
}

SoftmaxUnits::SoftmaxUnits(const ErrorModel& model)
    : u(model.u),
      a(model.a),
      summand(model.unit(Role::summand)),
      score(model.unit(Role::score)),
      tanh(model.unit(Role::tanh)),
      intermediate(model.unit(Role::intermediate)),
      exp(model.unit(Role::exp)),
      values(model.unit(Role::values)),
      weight_rounding(model.unit(Role::operand) + model.narrowing("v") + 2 * intermediate),
      operand_format(plain_format(model.format(Role::operand))),
      summand_format(plain_format(model.format(Role::summand))),
      intermediate_format(plain_format(model.format(Role::intermediate))),
      values_format(plain_format(model.format(Role::values))) {}

bool weights_may_lean(const Problem& problem, const ErrorModel& model) {
  if (problem.mods.score && rounds_coarsely(*problem.mods.score, model)) {
    return true;
  }
  const bool has_tanh = problem.params.real("softcap") > 0 || has_sigmoid_weights(problem.params);
  // A few codes stand for all values, so their roundings are the same few over and over.
  const auto repeats_roundings = [&](const char* input) {
    return has_scales(problem, input) && model.narrowing(input) > 0;
  };
  // A weight of 1 times dropout's gain rounds alike in every row, unless that is a power of two.
  int exponent = 0;
  const bool gain_rounds = std::frexp(1 - dropout_rate(problem.params), &exponent) != 0.5;
  if (gain_rounds || std::ranges::any_of(std::array{"q", "k", "v"}, repeats_roundings)) {
    return true;
  }
  return (has_tanh && model.unit(Role::tanh) > 0) || model.unit(Role::exp) > 0 ||
         model.unit(Role::values) > 0;
}

QueryRows::QueryRows(const Problem& problem, int64_t keys, int64_t b, int64_t h, int64_t first)
    : count(std::min(fast::kPanelWidth, problem.dim("Lq") - first)),
      b_(b),
      h_(h),
      first_(first),
      keys_in_case_(problem.dim("Lk")),
      first_pair_(position_in_case(problem, b, h, first)) {
  const Params& params = problem.params;
  const Origin queries = problem.origin("Lq");
  const bool from_end = params.word("align") == "bottom_right";
  first_position_ = queries.first + first + (from_end ? keys - queries.whole : 0);

  const Shape full = {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), keys_in_case_};
  if (const Tensor* mask = problem.find("mask")) {
    mask_ = of(mask->broadcast_to(full)).values();
  }
  const std::vector<uint8_t> selected = selected_keys(problem, b, h, {first, first + count});
  if (!selected.empty()) {
    mask_.resize(selected.size(), 1);
    std::ranges::transform(mask_, selected, mask_.begin(), std::multiplies());
  }
  if (const Tensor* bias = problem.find("bias")) {
    bias_ = of(bias->broadcast_to(full)).values();
    const Shape strides = row_major_strides(bias->shape());
    for (int axis = 0; axis < bias->rank(); ++axis) {
      bias_steps_[4 - bias->rank() + axis] = bias->dim(axis) == 1 ? 0 : strides[axis];
    }
    first_in_bias_ = b * bias_steps_[0] + h * bias_steps_[1] + first * bias_steps_[2];
  }
  if (const Tensor* slopes = problem.find("alibi_slopes")) {
    slope_ = slopes->rank() == 2 ? slopes->at({b, h}) : slopes->at({h});
  }
  sink = problem.find("sinks") ? problem.input("sinks").at({h}) : -INFINITY;
  if (is_wild(slope_) || (sink != -INFINITY && is_wild(std::max(sink, 0.0)))) {
    has_wild_options = true;
    slope_ = sink = 0;
  }
  span = static_cast<double>(std::abs(first_position_) + count + keys);
  base = base_of_scores(params.real("softcap"), slope_, span);

  const auto left = params.optional_integer("window_left");
  const auto right = params.flag("causal") ? 0 : params.optional_integer("window_right");
  for (int64_t i = 0; i < count; ++i) {
    const int64_t pos = first_position_ + i;
    first_visible_[i] = std::clamp<int64_t>(left ? pos - *left : 0, 0, keys);
    end_visible_[i] = std::clamp<int64_t>(right ? pos + *right + 1 : keys, 0, keys);
    if (const auto chunk = params.optional_integer("attention_chunk")) {
      const Range own = chunk_around(pos, *chunk);
      first_visible_[i] = std::clamp(own.begin, first_visible_[i], keys);
      end_visible_[i] = std::clamp<int64_t>(own.end, 0, end_visible_[i]);
    }
  }
}

Tensor QueryRows::of(const Tensor& tensor) const {
  return tensor.select(0, b_).select(0, h_).slice(0, first_, first_ + count);
}

std::vector<double> QueryRows::largest_seen(const fast::Moments& v) const {
  const auto raise = [&](double* largest, const double* sizes) {
    std::transform(sizes, sizes + v.columns, largest, largest, std::ranges::max);
  };
  std::vector<double> own(count * v.columns);
  std::vector<double> common(v.columns);
  for (int64_t j = first_visible(0); j < end_visible(count - 1); ++j) {
    const double* sizes = v.sizes.data() + j * v.columns;
    const auto sees_key = [&](int64_t i) { return sees(i, j); };
    const bool is_common = has_offsets()
                               ? std::ranges::all_of(std::views::iota(int64_t{0}, count), sees_key)
                               : sees_key(0) && sees_key(count - 1);
    if (is_common) {
      raise(common.data(), sizes);
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      if (sees_key(i)) {
        raise(own.data() + i * v.columns, sizes);
      }
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    raise(own.data() + i * v.columns, common.data());
  }
  return own;
}

}  // namespace attncheck::reference
