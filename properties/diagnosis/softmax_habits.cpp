// Habits of real softmax kernels that no parameter of a case describes.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/weighting.h"
#include "properties/diagnosis/hypotheses.h"
#include "properties/variants/softmax_mods.h"
#include "properties/variants/softmax_specialties.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

struct VisibleKey {
  int64_t key;
  double score;
};

int64_t key_head_of(const Problem& problem, int64_t head) {
  return head / (problem.dim("Hq") / problem.dim("Hkv"));
}

// `row` is a batch item, a head and a query.
std::vector<VisibleKey> visible_keys(const Problem& problem, const Shape& row) {
  const auto hidden_by = suite_for(problem.variant->name).hidden_by;
  const auto of_row = [&](const Tensor& tensor) {
    return tensor.select(0, row[0]).select(0, row[1]).select(0, row[2]).values();
  };
  const Shape scores = {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")};
  const std::vector<double> q = of_row(problem.input("q"));
  const std::vector<double> k =
      problem.input("k").select(0, row[0]).select(0, key_head_of(problem, row[1])).values();
  const std::vector<double> bias = problem.find("bias")
                                       ? of_row(problem.input("bias").broadcast_to(scores))
                                       : std::vector<double>(scores[3]);
  const double slope = suites::slope_of(problem, row);
  const double scale = problem.params.real("scale");
  const double cap = problem.params.real("softcap");
  const int64_t position = query_position(problem, row[0], row[2]);
  std::vector<VisibleKey> visible;
  for (int64_t key = 0; key < scores[3]; ++key) {
    if (!hidden_by(problem, row, key)) {
      const double raw = scale * std::inner_product(q.begin(), q.end(), &k[key * q.size()], 0.0);
      const double dot = suites::after_score_mod(problem, row, key, raw);
      const auto distance = static_cast<double>(std::abs(position - key));
      visible.push_back(
          {key, (cap > 0 ? cap * std::tanh(dot / cap) : dot) + bias[key] - slope * distance});
    }
  }
  return visible;
}

// An online softmax whose sum of weights is exact, and whose sums of values are stored in `dtype`.
std::vector<double> summed_in(DType dtype, const Problem& problem, const Shape& row,
                              const std::vector<VisibleKey>& keys) {
  const std::vector<double> v =
      problem.input("v").select(0, row[0]).select(0, key_head_of(problem, row[1])).values();
  std::vector<double> sums(problem.dim("Dv"));
  double top = -INFINITY;
  double total = 0;
  for (const auto& [key, score] : keys) {
    const double rescale = score > top ? std::exp(top - score) : 1;
    top = std::max(top, score);
    const double weight = std::exp(score - top);
    total = total * rescale + weight;
    for (size_t c = 0; c < sums.size(); ++c) {
      sums[c] =
          round_to(dtype, round_to(dtype, sums[c] * rescale) + weight * v[key * sums.size() + c]);
    }
  }
  if (const Tensor* sinks = problem.find("sinks")) {
    total += std::exp(sinks->at({row[1]}) - top);
  }
  std::ranges::transform(sums, sums.begin(), [&](double sum) { return sum / total; });
  return sums;
}

}  // namespace

// With slope·key in place of −slope·(position − key), each row's scores all move by one amount.
std::vector<Hypothesis> shifted_lse_readings(const Evidence& evidence) {
  const Problem& problem = evidence.witness.problem;
  const Tensor* slopes = problem.find("alibi_slopes");
  if (evidence.output != "lse" || slopes == nullptr) {
    return {};
  }
  const double base = problem.params.word("lse_base") == "2" ? std::numbers::log2e : 1;
  const Problem& part = evidence.judged_result.expectation().problem();
  std::vector<Hypothesis> all;
  for (const bool from_last_key : {false, true}) {
    std::vector<double> values(evidence.errors.got().begin(), evidence.errors.got().end());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const Shape row = evidence.errors.index_of(i);
      const int64_t origin = from_last_key ? part.dim("Lk") - 1 : 0;
      const auto position = static_cast<double>(query_position(problem, row[0], row[2]) - origin);
      values[i] -= base * suites::slope_of(problem, row) * position;
    }
    const std::string text =
        from_last_key
            ? "lse is shifted for each row, by the ALiBi slope times the query's distance from the "
              "last key: the kernel counts distances from that key"
            : "lse is shifted for each row, by the ALiBi slope times the query's position: under a "
              "causal mask, FlashAttention 2 adds slope·key in place of −slope·distance";
    all.push_back({text, text, problem.to_case(), with_values(evidence, values)});
  }
  return all;
}

std::optional<DType> narrow_accumulator(const Evidence& evidence) {
  // Other roundings give the same row by chance if it has few keys.
  constexpr size_t kLeastKeys = 32;
  // Of the squared error. A few roundings that go the other way leave some of it.
  constexpr double kMostLeft = 0.1;
  const Problem& problem = evidence.witness.problem;
  if (evidence.output != "out" || row_dim(problem) != "Lq" || has_sigmoid_weights(problem.params) ||
      dropout_rate(problem.params) > 0) {
    return std::nullopt;
  }
  const std::vector<VisibleKey> keys = visible_keys(problem, evidence.worst);
  const int64_t first = evidence.errors.worst_position(evidence.place) - evidence.worst.back();
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const std::vector<double> emulated = summed_in(dtype, problem, evidence.worst, keys);
    double left = 0;
    double error = 0;
    for (size_t c = 0; c < emulated.size(); ++c) {
      const double got = evidence.errors.got()[first + c];
      left += std::pow(got - emulated[c], 2);
      error += std::pow(got - evidence.errors.expected()[first + c], 2);
    }
    if (keys.size() >= kLeastKeys && left < kMostLeft * error) {
      return dtype;
    }
  }
  return std::nullopt;
}

}  // namespace attncheck
