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

Survey run_survey(Moments& matrix) {
  const int64_t columns = matrix.columns;
  const int64_t rows = std::ssize(matrix.values) / std::max<int64_t>(columns, 1);
  Survey found{std::vector<double>(rows), std::vector<double>(columns),
               std::vector<double>((rows + kSurveyBlock - 1) / kSurveyBlock * columns)};
  double* sums = found.column_sums.data();
  Vec least_lanes = all(INFINITY);
  double least = INFINITY;
  for (int64_t j = 0; j < rows; ++j) {
    const double* row = &matrix.values[j * columns];
    double* largest = &found.block_sizes[j / kSurveyBlock * columns];
    Vec size_lanes = all(0);
    Vec least_in_row = all(INFINITY);
    int64_t c = 0;
    for (; c + kLanes <= columns; c += kLanes) {
      const Vec size = hn::Abs(get(row + c));
      size_lanes = size_lanes + size;
      least_in_row = hn::Min(least_in_row, hn::IfThenElse(size == all(0), all(INFINITY), size));
      put(get(sums + c) + get(row + c), sums + c);
      put(hn::Max(get(largest + c), size), largest + c);
    }
    least_lanes = hn::Min(least_lanes, least_in_row);
    found.row_sizes[j] = sum_of(size_lanes);
    for (; c < columns; ++c) {
      const double size = std::abs(row[c]);
      found.row_sizes[j] += size;
      least = size == 0 ? least : std::min(least, size);
      sums[c] += row[c];
      largest[c] = std::max(largest[c], size);
    }
  }
  matrix.least = std::min(least, hn::GetLane(hn::MinOfLanes(Doubles(), least_lanes)));
  matrix.largest = found.block_sizes.empty() ? 0 : std::ranges::max(found.block_sizes);
  return found;
}

std::vector<float> in_f32(const std::vector<double>& values) {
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
