#include "reference/possible.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "reference/budgets/dropout_model.h"
#include "reference/budgets/linear_model.h"
#include "reference/budgets/softmax_model.h"
#include "reference/empty_rows.h"
#include "reference/quantized/softmax.h"

namespace attncheck::reference {
namespace {

// One row of `out`.
struct OutRow {
  int64_t index;
  std::span<const double> got;
  std::span<const double> expected;
  std::span<const double> budget;
  std::span<const double> magnitude;
  double lse;  // 0 where the variant has none
};

// The limits of one problem that is not packed. Positions count from the start of the row.
class RowLimits {
 public:
  RowLimits(const Problem& problem, const Precision& precision, bool may_overflow)
      : problem_(problem), model_(problem, precision), may_overflow_(may_overflow) {}
  virtual ~RowLimits() = default;

  virtual std::optional<Impossible> check(const OutRow& row) = 0;

 protected:
  // Widens the limits by the rounding of the output.
  std::optional<Impossible> outside(const OutRow& row, int64_t c, double least, double most,
                                    const char* limit) const {
    const double margin = output_.unit * std::max(-least, most) + output_.tiny;
    const double got = row.got[c];
    const bool is_past = got < least - margin || got > most + margin;
    if (is_past && std::isfinite(got) && std::isfinite(row.expected[c])) {
      return Impossible{c, least, most, limit};
    }
    return std::nullopt;
  }

  template <class Size>
  std::optional<Impossible> larger_than(const OutRow& row, Size size, const char* limit) const {
    for (int64_t c = 0; c < std::ssize(row.got); ++c) {
      const double most = size(c);
      if (auto found = outside(row, c, -most, most, limit)) {
        return found;
      }
    }
    return std::nullopt;
  }

  const Problem& problem_;
  ErrorModel model_;
  bool may_overflow_;
  Format output_ = model_.output();
};

// Weights are not negative and sum to about 1, so an output lies among the values. Dropout widens
// that range by its gain. Sigmoid weights are each at most 1, so there the values add up.
class SoftmaxLimits : public RowLimits {
 public:
  SoftmaxLimits(const Problem& problem, const Precision& precision, bool may_overflow,
                const Overshoot& overshoot)
      : RowLimits(problem, precision, may_overflow), overshoot_(overshoot) {}

  std::optional<Impossible> check(const OutRow& row) override {
    if (is_near_the_answer(row) || (std::isinf(row.lse) && frees_empty_rows(problem_))) {
      return std::nullopt;
    }
    const int64_t i = select(row.index);
    const auto keys = static_cast<double>(rows_->end_visible(i) - rows_->first_visible(i));
    slack_ =
        weight_sum_error(model_, std::max(keys, 0.0), row.lse) + dropout_rounding(problem_, model_);
    slack_ += (1 + slack_) * overshoot_.relative(std::max(keys, 0.0));
    // The answer is inside the range.
    least_.assign(row.expected.begin(), row.expected.end());
    if (is_sigmoid_) {
      std::ranges::fill(least_, 0);
    }
    most_ = least_;
    if (may_lose_weight(row)) {
      include(std::vector<double>(least_.size()).data());
    }
    // A few keys usually cover what a kernel gives.
    int64_t covered = 0;
    bool sees_a_key = false;
    for (int64_t j = rows_->first_visible(i); j < rows_->end_visible(i); ++j) {
      if (rows_->sees(i, j)) {
        sees_a_key = true;
        include(&values_[j * std::ssize(least_)]);
      }
      while (covered < std::ssize(least_) && !past_range(row, covered)) {
        ++covered;
      }
      if (covered == std::ssize(least_)) {
        return std::nullopt;
      }
    }
    // An empty row has no range. Its budget says what it may hold.
    for (int64_t c = covered; sees_a_key && c < std::ssize(least_); ++c) {
      if (past_range(row, c)) {
        return Impossible{c, least_[c], most_[c], limit()};
      }
    }
    return std::nullopt;
  }

 private:
  const char* limit() const {
    if (is_sigmoid_) {
      return "what the values that its query sees can add up to";
    }
    return gain_ > 1 ? "the range of the values that its query sees, over 1 - dropout_p"
                     : "the range of the values that its query sees";
  }

  bool is_near_the_answer(const OutRow& row) const {
    const double slack = weight_sum_error(model_, 1, row.lse) + output_.unit;
    for (size_t c = 0; c < row.got.size(); ++c) {
      if (std::abs(row.got[c] - row.expected[c]) > slack * row.magnitude[c]) {
        return false;
      }
    }
    return true;
  }

  // A sink takes weight, faint weights may be flushed, and a row whose scores overflow looks empty.
  bool may_lose_weight(const OutRow& row) const {
    const bool is_huge = model_.a * std::abs(row.lse) >= 1;
    return may_overflow_ || is_huge || gain_ > 1 || overshoot_.loses_weight ||
           rows_->sink != -INFINITY || model_.format(Role::operand).flushes;
  }

  // Returns the row's place among `rows_`.
  int64_t select(int64_t index) {
    const int64_t head = index / problem_.dim("Lq");
    const int64_t query = index % problem_.dim("Lq");
    const int64_t first = query / fast::kPanelWidth * fast::kPanelWidth;
    const int64_t b = head / problem_.dim("Hq");
    const int64_t h = head % problem_.dim("Hq");
    const Origin heads = problem_.origin("Hq");
    const int64_t key_head = (heads.first + h) / (heads.whole / problem_.dim("Hkv"));
    const Tensor* kv_len = problem_.find("kv_len");
    const int64_t keys = kv_len ? static_cast<int64_t>(kv_len->at({b})) : problem_.dim("Lk");
    if (std::exchange(values_of_, {b, key_head}) != std::pair(b, key_head)) {
      values_ = problem_.input("v").select(0, b).select(0, key_head).values();
    }
    if (std::exchange(rows_of_, {head, first}) != std::pair(head, first)) {
      rows_.emplace(problem_, keys, b, h, first);
    }
    return query - first;
  }

  void include(const double* value) {
    for (size_t c = 0; c < least_.size(); ++c) {
      const double term = gain_ * value[c];
      least_[c] = std::min(least_[c], is_sigmoid_ ? least_[c] + term : term);
      most_[c] = std::max(most_[c], is_sigmoid_ ? most_[c] + term : term);
    }
  }

  bool past_range(const OutRow& row, int64_t c) const {
    const double narrow_sum = model_.unit(Role::values) > 0 ? model_.format(Role::values).tiny : 0;
    const double margin = slack_ * std::max(-least_[c], most_[c]) + overshoot_.absolute +
                          narrow_sum * static_cast<double>(problem_.dim("Lk"));
    return outside(row, c, least_[c] - margin, most_[c] + margin, limit()).has_value();
  }

  Overshoot overshoot_;
  std::pair<int64_t, int64_t> values_of_ = {-1, -1};
  std::vector<double> values_;
  std::pair<int64_t, int64_t> rows_of_ = {-1, -1};
  std::optional<QueryRows> rows_;
  bool is_sigmoid_ = has_sigmoid_weights(problem_.params);
  double gain_ = dropout_gain(problem_);
  double slack_ = 0;
  std::vector<double> least_;
  std::vector<double> most_;
};

// A sum of products overflows to Inf or NaN, never to a larger number.
class SumLimits : public RowLimits {
 public:
  using RowLimits::RowLimits;

  std::optional<Impossible> check(const OutRow& row) override {
    const auto size = [&](int64_t c) { return row.magnitude[c] + row.budget[c]; };
    return larger_than(row, size, "the sum of its terms' sizes");
  }
};

// With positive features, a normalized output is a mean of the values and of the state's S/z.
class MeanLimits : public RowLimits {
 public:
  using RowLimits::RowLimits;

  std::optional<Impossible> check(const OutRow& row) override {
    // Each magnitude is a mean of the values' sizes, so most rows need no look at the inputs.
    const auto at_least = [&](int64_t c) { return kMostGain * row.magnitude[c]; };
    if (!larger_than(row, at_least, "") || !has_clear_denominator(row.index)) {
      return std::nullopt;
    }
    const std::vector<double> largest = largest_values(row.index);
    const auto size = [&](int64_t c) { return kMostGain * largest[c]; };
    return larger_than(row, size, "8 times the largest value that it averages");
  }

 private:
  // A narrow S and z stall apart. A term adds at most twice its size to S, and at least half of it
  // to z until both stall. Another factor of 2 covers the operands and underflow.
  static constexpr double kMostGain = 8;

  Tensor head_of(const char* name, int64_t row) const {
    const int64_t head = row / problem_.dim("L");
    return problem_.input(name)
        .select(0, head / problem_.dim("H"))
        .select(0, head % problem_.dim("H"));
  }

  std::vector<double> seen_by(const char* name, int64_t row) const {
    const int64_t length = problem_.dim("L");
    const int64_t tokens = problem_.params.flag("causal") ? row % length + 1 : length;
    return head_of(name, row).slice(0, 0, tokens).values();
  }

  // Underflow can take no more than a quarter of it.
  bool has_clear_denominator(int64_t row) const {
    const FeatureModel feature(problem_.params, model_);
    const double scale = problem_.params.real("scale");
    const double tiny = model_.format(Role::operand).tiny;
    const std::vector<double> q = head_of("q", row).select(0, row % problem_.dim("L")).values();
    const std::vector<double> k = seen_by("k", row);
    double denominator = 0;
    double underflow = 0;
    for (size_t i = 0; i < k.size(); ++i) {
      const double a = scale * feature.of(q[i % q.size()]).value;
      const double b = feature.of(k[i]).value;
      denominator += a * b;
      underflow += tiny * (1 + scale) * (1 + a + b);
    }
    return scale > 0 && denominator > 4 * underflow;
  }

  std::vector<double> largest_values(int64_t row) const {
    const auto width = static_cast<size_t>(problem_.dim("Dv"));
    std::vector<double> largest(width);
    const std::vector<double> v = seen_by("v", row);
    for (size_t i = 0; i < v.size(); ++i) {
      largest[i % width] = std::max(largest[i % width], std::abs(v[i]));
    }
    const auto state = [&](const char* name, size_t size) {
      return problem_.find(name) ? head_of(name, row).values() : std::vector<double>(size);
    };
    const std::vector<double> z = state("state_z", problem_.dim("D"));
    const std::vector<double> s = state("state_s", z.size() * width);
    for (size_t i = 0; i < s.size(); ++i) {
      const double weight = z[i / width];
      if (s[i] != 0 || weight != 0) {
        largest[i % width] =
            std::max(largest[i % width], weight > 0 ? std::abs(s[i]) / weight : INFINITY);
      }
    }
    return largest;
  }
};

// A rotation keeps a pair's length, up to its attention factor, however wrong its angle is.
class RotationLimits : public RowLimits {
 public:
  using RowLimits::RowLimits;

  std::optional<Impossible> check(const OutRow& row) override {
    const double gain = 1 + 3 * model_.unit(Role::intermediate) + roundings_ * model_.a;
    const double underflow = model_.format(Role::intermediate).tiny;
    const auto size = [&](int64_t c) { return (gain + underflow) * row.magnitude[c] + underflow; };
    return larger_than(row, size, "the length of its pair");
  }

 private:
  double roundings_ = problem_.params.real("attention_factor") == 1 ? kFew : kFew + 1;
};

// Squares that overflow give 0. Otherwise no element is above √C times the root mean square.
class NormLimits : public RowLimits {
 public:
  using RowLimits::RowLimits;

  std::optional<Impossible> check(const OutRow& row) override {
    // Squares that underflow could give anything, and the budget alone judges those.
    if (!may_overflow_) {
      return std::nullopt;
    }
    const double gain = 1 + kFew * (model_.unit(Role::intermediate) + model_.a);
    const double root = std::sqrt(static_cast<double>(weight_.size()));
    const auto size = [&](int64_t c) { return gain * root * std::abs(weight_[c]) + row.budget[c]; };
    return larger_than(row, size, "its weight times the root of the width");
  }

 private:
  std::vector<double> weight_ = problem_.input("weight").values();
};

// Null where a variant has no such limits.
std::unique_ptr<RowLimits> limits_for(const Problem& problem, const Precision& precision,
                                      bool may_overflow, const Overshoot& overshoot) {
  const std::string& variant = problem.variant->name;
  const bool is_linear = variant == "linear";
  if (variant == "softmax") {
    return std::make_unique<SoftmaxLimits>(problem, precision, may_overflow, overshoot);
  }
  if ((is_linear && problem.params.word("normalize") == "none") ||
      (variant == "axial_contract" && problem.find("valid") == nullptr)) {
    return std::make_unique<SumLimits>(problem, precision, may_overflow);
  }
  if (is_linear && problem.params.word("feature_map") == "elu1") {
    return std::make_unique<MeanLimits>(problem, precision, may_overflow);
  }
  if (variant == "rope") {
    return std::make_unique<RotationLimits>(problem, precision, may_overflow);
  }
  if (variant == "rmsnorm") {
    return std::make_unique<NormLimits>(problem, precision, may_overflow);
  }
  return nullptr;
}

// The rows of a whole `out`, whose sequences are searched one at a time.
class RowSearch {
 public:
  RowSearch(Expectation& expectation, const Contract& contract, std::span<const double> out,
            const std::function<bool(int64_t)>& is_judged)
      : whole_(expectation.problem()),
        precision_(contract.for_storage(whole_.storage)),
        allowances_(expectation.allowances(contract)),
        outputs_(expectation.outputs()),
        out_(out),
        is_judged_(is_judged) {}

  // `tokens` is where the part's rows stand in each head of the whole.
  std::optional<Impossible> in(const Problem& part, std::optional<Range> tokens) const {
    const auto limits =
        limits_for(part, precision_, allowances_.out_of_range.has_value(), overshoot_);
    const TensorSpec& spec = part.output_specs[0];
    const int64_t rows = limits ? element_count(spec.shape) / width_ : 0;
    for (int64_t index = 0; index < rows; ++index) {
      const int64_t in_whole = tokens ? index / tokens->size() * whole_.output_specs[0].shape[2] +
                                            tokens->begin + index % tokens->size()
                                      : index;
      if (!is_judged_(in_whole * width_)) {
        continue;
      }
      if (auto found = limits->check(row_at(in_whole, index))) {
        found->position += in_whole * width_;
        return found;
      }
    }
    return std::nullopt;
  }

 private:
  const double* exact(const char* output) const {
    return outputs_.contains(output) ? reinterpret_cast<const double*>(outputs_.at(output).data())
                                     : nullptr;
  }

  OutRow row_at(int64_t in_whole, int64_t index) const {
    const auto of = [&](const double* values) {
      return std::span(values + in_whole * width_, width_);
    };
    const double lse = lse_ != nullptr && std::isfinite(lse_[in_whole]) ? lse_[in_whole] : 0;
    return {index,
            of(out_.data()),
            of(expected_),
            of(allowance_.budget.data()),
            of(allowance_.magnitude.data()),
            lse};
  }

  const Problem& whole_;
  Precision precision_;
  const Allowances& allowances_;
  const TensorMap& outputs_;
  std::span<const double> out_;
  const std::function<bool(int64_t)>& is_judged_;
  Overshoot overshoot_ = Overshoot(whole_, precision_);
  const Allowance& allowance_ = allowances_.outputs.at("out");
  const double* expected_ = exact("out");
  const double* lse_ = exact("lse");
  int64_t width_ = whole_.output_specs[0].shape.back();
};

}  // namespace

std::optional<Impossible> find_impossible(Expectation& expectation, const Contract& contract,
                                          std::span<const double> out,
                                          const std::function<bool(int64_t)>& is_judged) {
  const RowSearch search(expectation, contract, out, is_judged);
  if (!is_packed(expectation.problem())) {
    return search.in(expectation.problem(), std::nullopt);
  }
  for (const Sequence& sequence : sequences_of(expectation.problem())) {
    if (auto found = search.in(sequence.problem, sequence.queries)) {
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace attncheck::reference
