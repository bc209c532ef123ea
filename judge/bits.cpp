#include "judge/bits.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "judge/score.h"
#include "reference/appended_codes.h"

namespace attncheck {
namespace {

// Of a contiguous tensor, on a little-endian machine.
uint64_t bits_at(const Tensor& tensor, int64_t position) {
  const int64_t width = byte_size(tensor.dtype());
  uint64_t bits = 0;
  std::memcpy(&bits, tensor.data() + position * width, width);
  return bits;
}

// Of two contiguous rows.
Shape differing_positions(const Tensor& got, const Tensor& expected) {
  Shape positions;
  if (same_bits(got, expected)) {
    return positions;
  }
  const std::vector<double> a = got.values();
  const std::vector<double> b = expected.values();
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    const bool is_same_number =
        same_value(a[i], b[i]) && (a[i] != 0 || std::signbit(a[i]) == std::signbit(b[i]));
    if (got.dtype() == expected.dtype() ? bits_at(got, i) != bits_at(expected, i)
                                        : !is_same_number) {
      positions.push_back(i);
    }
  }
  return positions;
}

// One NaN prints like another, so it gets its bits too.
std::string element_text(const Tensor& tensor, const Shape& index) {
  Tensor element = tensor;
  for (const int64_t i : index) {
    element = element.select(0, i);
  }
  const double value = tensor.at(index);
  return std::isnan(value) ? fmt::format("nan ({:#x})", bits_at(element, 0))
                           : fmt::format("{:.17g}", value);
}

}  // namespace

std::optional<BitDifference> compare_bits(const Tensor& got, const Tensor& expected) {
  // A pool may be gigabytes, so only this many elements are widened at a time.
  constexpr int64_t kPiece = 1 << 16;
  if (same_bits(got, expected)) {
    return std::nullopt;
  }
  const int64_t size = expected.size();
  const Tensor a = got.contiguous().reshape({size});
  const Tensor b = expected.contiguous().reshape({size});
  std::optional<BitDifference> difference;
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const int64_t end = std::min(begin + kPiece, size);
    const Shape positions = differing_positions(a.slice(0, begin, end), b.slice(0, begin, end));
    if (positions.empty()) {
      continue;
    }
    if (!difference) {
      difference = {unravel(begin + positions[0], expected.shape()), 0};
    }
    difference->count += std::ssize(positions);
  }
  return difference;
}

Judgement judge_bits(const Problem& problem, const TensorMap& got, const TensorMap& expected) {
  const TensorMap answers = reference::answers_nearest_to(got, problem, expected);
  Judgement judgement;
  for (const TensorSpec& spec : problem.output_specs) {
    const Tensor& result = got.at(spec.name);
    const Tensor& answer = answers.at(spec.name);
    OutputScore& score = judgement.scores.emplace_back(OutputScore{.output = spec.name});
    score.elements = score.exact = answer.size();
    const auto difference = compare_bits(result, answer);
    if (!difference) {
      continue;
    }
    score.over_budget = difference->count;
    score.worst_share = INFINITY;
    score.got = result.at(difference->first);
    score.expected = answer.at(difference->first);
    score.max_error = score.max_ulps = NAN;
    score.worst_index = difference->first;
    for (size_t axis = 0; axis < spec.axes.size(); ++axis) {
      score.worst_index[axis] += problem.first_along(spec.axes[axis]);
    }
    if (judgement.outcome == Outcome::pass) {
      judgement.outcome = Outcome::fail;
      judgement.symptom = spec.name;
      judgement.reason = fmt::format(
          "{}{} is {}, expected {} bit for bit ({} of {} elements are wrong)", spec.name,
          to_string(score.worst_index), element_text(result, difference->first),
          element_text(answer, difference->first), score.over_budget, score.elements);
    }
  }
  return judgement;
}

}  // namespace attncheck
