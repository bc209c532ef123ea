#include "reference/budgets/softmax_model.h"

#include <cfloat>
#include <span>
#include <utility>

#include "core/stored/stored.h"
#include "core/weighting.h"
#include "reference/selected_keys.h"

namespace attncheck::reference {
namespace {

// The last head's memory. In decoding, fresh pages would cost twice as much as all the arithmetic.
thread_local fast::AlignedValues spare_keys;
thread_local fast::AlignedValues spare_values;

void take_out_wild(fast::Moments& matrix, std::vector<WildValue>& wild) {
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
    if (is_wild(matrix.values[i])) {
      wild.push_back({i / matrix.columns, i % matrix.columns});
      matrix.values[i] = 0;
    }
  }
}

void add_sizes(fast::Moments& matrix) {
  matrix.sizes.resize(matrix.values.size());
  matrix.squares.resize(matrix.values.size());
  for (size_t i = 0; i < matrix.values.size(); ++i) {
    matrix.sizes[i] = std::abs(matrix.values[i]);
    matrix.squares[i] = square(matrix.values[i]);
  }
}

fast::Survey survey_tame(fast::Moments& matrix, std::vector<WildValue>& wild) {
  fast::Survey found = fast::survey(matrix);
  if (std::ranges::none_of(found.row_sizes, is_wild)) {
    return found;
  }
  take_out_wild(matrix, wild);
  return fast::survey(matrix);
}

double most_in_subnormals(const fast::Moments& matrix) {
  if (matrix.least >= FLT_MIN) {
    return 0;
  }
  double most = 0;
  for (size_t first = 0; first < matrix.values.size(); first += matrix.columns) {
    double sum = 0;
    for (const double value : std::span(matrix.values).subspan(first, matrix.columns)) {
      sum += std::abs(value) < FLT_MIN ? std::abs(value) : 0;
    }
    most = std::max(most, sum);
  }
  return most;
}

}  // namespace

fast::Moments moments_of(const Tensor& matrix, std::vector<WildValue>& wild, double factor) {
  fast::Moments moments{matrix.dim(1), fast::AlignedValues(matrix.size())};
  matrix.read_into(moments.values.data());
  for (double& value : moments.values) {
    value *= factor;
  }
  take_out_wild(moments, wild);
  add_sizes(moments);
  return moments;
}

KeyHead::KeyHead(const Problem& problem, int64_t b, int64_t h, Sizes sizes) {
  const Tensor* kv_len = problem.find("kv_len");
  keys = kv_len ? static_cast<int64_t>(kv_len->at({b})) : problem.dim("Lk");
  const auto read = [&](const char* name, fast::AlignedValues& spare) {
    const Tensor rows = problem.input(name).select(0, b).select(0, h).slice(0, 0, keys);
    fast::Moments matrix{rows.dim(1), std::exchange(spare, {})};
    matrix.values.resize(rows.size());
    rows.read_into(matrix.values.data());
    return matrix;
  };
  k = read("k", spare_keys);
  key_sizes = survey_tame(k, wild_k).row_sizes;
  flushable_key = problem.storage == DType::f64 ? 0 : most_in_subnormals(k);
  v = read("v", spare_values);
  fast::Survey of_values = survey_tame(v, wild_v);
  value_means = std::move(of_values.column_sums);
  for (double& mean : value_means) {
    mean /= static_cast<double>(std::max<int64_t>(keys, 1));
  }
  block_values = std::move(of_values.block_sizes);
  largest_value = v.largest;
  if (sizes == Sizes::kept) {
    add_sizes(k);
    add_sizes(v);
  }
}

KeyHead::~KeyHead() {
  // 8 MiB each, which a thread can afford to hold for good.
  constexpr size_t kMostKept = size_t{1} << 20;
  if (k.values.capacity() <= kMostKept && v.values.capacity() <= kMostKept) {
    spare_keys = std::move(k.values);
    spare_values = std::move(v.values);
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

bool has_many_scores(const Problem& problem) {
  constexpr double kManyScores = 1 << 21;
  const int64_t queries = problem.dim("B") * problem.dim("Hq") * problem.dim("Lq");
  return static_cast<double>(queries) * static_cast<double>(problem.dim("Lk")) >= kManyScores;
}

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

QueryRows::QueryRows(const Problem& problem, const KeyHead& head, int64_t b, int64_t h,
                     int64_t first)
    : QueryRows(problem, head.keys, b, h, first) {
  if (head.flushable_key == 0) {
    return;
  }
  const double scale = std::abs(problem.params.real("scale"));
  double largest = 0;
  for (const double q : of(problem.input("q")).values()) {
    largest = is_wild(scale * q) ? largest : std::max(largest, scale * std::abs(q));
  }
  // δ has a few times `a` of the base. A few times the most that is lost makes the expected error
  // cover it too.
  base += largest * head.flushable_key / (2 * format_of(DType::f32).unit);
}

Tensor QueryRows::of(const Tensor& tensor) const {
  return tensor.select(0, b_).select(0, h_).slice(0, first_, first_ + count);
}

std::vector<double> QueryRows::largest_seen(const KeyHead& head) const {
  const int64_t width = head.v.columns;
  const auto raise = [width](double* largest, const double* values) {
    for (int64_t c = 0; c < width; ++c) {
      largest[c] = std::max(largest[c], std::abs(values[c]));
    }
  };
  const bool hides = !mask_.empty() || !bias_.empty();
  const auto is_common = [&](int64_t j) { return sees(0, j) && sees(count - 1, j); };
  std::vector<double> own(count * width);
  // A row of these also counts for all later queries.
  std::vector<double> onward(count * width);
  for (int64_t j = first_visible(0); j < end_visible(count - 1); ++j) {
    const int64_t last = j + fast::kSurveyBlock - 1;
    if (!hides && j % fast::kSurveyBlock == 0 && is_common(j) && is_common(last)) {
      raise(onward.data(), head.block_values.data() + j / fast::kSurveyBlock * width);
      j = last;
      continue;
    }
    const double* values = head.v.values.data() + j * width;
    int64_t from = count;
    while (from > 0 && sees(from - 1, j)) {
      --from;
    }
    if (from < count) {
      raise(onward.data() + from * width, values);
    }
    for (int64_t i = 0; i < from; ++i) {
      if (sees(i, j)) {
        raise(own.data() + i * width, values);
      }
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    raise(onward.data(), onward.data() + i * width);
    raise(own.data() + i * width, onward.data());
  }
  return own;
}

}  // namespace attncheck::reference
