#include "reference/fast/softmax_sweep.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "reference/fast/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/fast/softmax_sweep.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "reference/fast/floor_sweep-inl.h"
#include "reference/fast/narrow_sweep-inl.h"
#include "reference/fast/wide_sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attncheck::reference::fast::HWY_NAMESPACE {

// Nothing if a row's top score is too large for PanelTerms.
std::optional<SweepResult> sweep_for_answers(const SweepInput& input) {
  SweepResult result = {};
  RowTotals rows;
  const PanelTerms terms(input, result, rows);
  for (int64_t i = 0; i < input.count; ++i) {
    if (result.keys[i] > 0 && !(std::abs(result.top[i]) < kLargestSize)) {
      return std::nullopt;
    }
  }
  const int64_t size = input.v.columns * kPanelWidth;
  for (Panel* panel : {&result.out, &result.sizes, &result.spread, &result.variance}) {
    *panel = zero_panel(size);
  }
  const int64_t keys = input.end_key - input.first_key;
  for (int64_t first = 0; first < keys; first += kKeyTile) {
    const Strided values = input.tile_of(input.v, first, std::min(kKeyTile, keys - first));
    multiply_panel(values.transposed(), terms.terms(first), kPanelWidth, result.out.get(),
                   Into::add);
  }
  for (int64_t at = 0; at < size; ++at) {
    result.out[at] *= rows.inverse_total[at % kPanelWidth];
  }
  return result;
}

SweepResult run_sweep(const SweepInput& input) {
  if (input.wants_only_answers && input.width == kPanelWidth && !input.modify && !input.factors) {
    if (auto result = sweep_for_answers(input)) {
      return std::move(*result);
    }
  }
  if (FloorSweep::suits(input)) {
    if (auto result = FloorSweep(input).run()) {
      return std::move(*result);
    }
  }
  if (fits_f32(input)) {
    if (auto result = NarrowSweep(input).run()) {
      return std::move(*result);
    }
  }
  return WideSweep(input).run();
}

// Goes down each vector of columns, so that their sums stay in registers. Returns the least size
// that is not 0.
double survey_block(const Moments& matrix, int64_t first, int64_t rows, Survey& found) {
  const int64_t columns = matrix.columns;
  const double* block = &matrix.values[first * columns];
  double* sums = found.column_sums.data();
  double* largest = &found.block_sizes[first / kSurveyBlock * columns];
  Vec row_lanes[kSurveyBlock];
  std::fill_n(row_lanes, rows, all(0));
  Vec least_lanes = all(INFINITY);
  int64_t c = 0;
  for (; c + kLanes <= columns; c += kLanes) {
    Vec sum = get(sums + c);
    Vec most = all(0);
    Vec fewest = all(INFINITY);
    for (int64_t j = 0; j < rows; ++j) {
      const Vec value = get(block + j * columns + c);
      const Vec size = hn::Abs(value);
      row_lanes[j] = row_lanes[j] + size;
      sum = sum + value;
      most = hn::Max(most, size);
      fewest = hn::Min(fewest, hn::IfThenElse(size == all(0), all(INFINITY), size));
    }
    put(sum, sums + c);
    put(most, largest + c);
    least_lanes = hn::Min(least_lanes, fewest);
  }
  double least = hn::GetLane(hn::MinOfLanes(Doubles(), least_lanes));
  for (int64_t j = 0; j < rows; ++j) {
    double row_size = sum_of(row_lanes[j]);
    for (int64_t tail = c; tail < columns; ++tail) {
      const double value = block[j * columns + tail];
      const double size = std::abs(value);
      row_size += size;
      least = size == 0 ? least : std::min(least, size);
      sums[tail] += value;
      largest[tail] = std::max(largest[tail], size);
    }
    found.row_sizes[first + j] = row_size;
  }
  return least;
}

Survey run_survey(Moments& matrix) {
  const int64_t columns = matrix.columns;
  const int64_t rows = std::ssize(matrix.values) / std::max<int64_t>(columns, 1);
  Survey found{std::vector<double>(rows), std::vector<double>(columns),
               std::vector<double>((rows + kSurveyBlock - 1) / kSurveyBlock * columns)};
  matrix.least = INFINITY;
  for (int64_t first = 0; first < rows; first += kSurveyBlock) {
    const double least = survey_block(matrix, first, std::min(kSurveyBlock, rows - first), found);
    matrix.least = std::min(matrix.least, least);
  }
  matrix.largest = found.block_sizes.empty() ? 0 : std::ranges::max(found.block_sizes);
  return found;
}

std::vector<float> in_f32(const AlignedValues& values) {
  std::vector<float> singles(values.size());
  int64_t i = 0;
  for (; i + kLanes <= std::ssize(values); i += kLanes) {
    put(get(&values[i]), &singles[i]);
  }
  std::copy(values.begin() + i, values.end(), singles.begin() + i);
  return singles;
}

Singles make_singles(const Moments& k, const Moments& v) {
  double longest = 0;
  for (auto row = k.values.begin(); row != k.values.end(); row += k.columns) {
    longest = std::max(longest, std::transform_reduce(row, row + k.columns, row, 0.0));
  }
  return {in_f32(k.values), in_f32(v.values), std::sqrt(longest)};
}

}  // namespace attncheck::reference::fast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attncheck::reference::fast {

HWY_EXPORT(run_sweep);
HWY_EXPORT(run_survey);
HWY_EXPORT(make_singles);

SweepResult sweep_softmax(const SweepInput& input) {
  return HWY_DYNAMIC_DISPATCH(run_sweep)(input);
}

Survey survey(Moments& matrix) {
  return HWY_DYNAMIC_DISPATCH(run_survey)(matrix);
}

Singles singles_of(const Moments& k, const Moments& v) {
  return HWY_DYNAMIC_DISPATCH(make_singles)(k, v);
}

}  // namespace attncheck::reference::fast
#endif
