// A kernel's result against the answers: the sums that the judge takes over the elements.
#pragma once

#include "core/hash.h"
#include "reference/gpu/kernels/common.h"

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

// One row of a result, with its answers.
struct JudgedRow {
  ATTNCHECK_IN_KERNEL JudgedRow(const Judged& judged, int64_t head, int64_t row)
      : got(line_of(judged.got, head, row)),
        answers(judged.answers),
        width(judged.got.axes.width()),
        index(head * judged.got.axes.rows() + row) {}

  ATTNCHECK_IN_KERNEL int64_t position(int64_t c) const { return index * width + c; }
  ATTNCHECK_IN_KERNEL const ElementAnswer& answer(int64_t c) const { return answers[position(c)]; }

  Line got;
  Span<ElementAnswer> answers;
  int64_t width;
  int64_t index;
};

ATTNCHECK_IN_KERNEL void tally_element(const TallyRows& job, const JudgedRow& row, int64_t c,
                                       double row_size, RowTally& of_row, Tally& tally) {
  const double got = row.got[c];
  const ElementAnswer answer = row.answer(c);
  const double expected = answer.value;
  const double share = error_share(got, expected, answer.budget);
  ++tally.elements;
  tally.over_budget += share > 1 ? 1 : 0;
  tally.worst.merge({row.position(c), share, got});
  ATTNCHECK_UNROLLED
  for (int edge = 0; edge < kShareEdgeCount; ++edge) {
    tally.within[edge] += share <= job.edges.at[edge] ? 1 : 0;
  }
  if (!std::isfinite(expected) || (row_size == 0 && std::isfinite(answer.budget))) {
    ++tally.exact;
  } else if (!(answer.budget <= kInformativeShare * row_size)) {
    ++tally.uninformative;
  }
  const double error = same_value(got, expected) ? 0 : got - expected;
  tally.max_error = larger_or_nan(tally.max_error, std::abs(error));
  tally.max_ulps = larger_or_nan(tally.max_ulps, std::abs(error) / step_at(job.steps, expected));
  tally.sizes += std::abs(expected);
  tally.squared_values += square(expected);
  tally.squared_errors += square(error);
  // In f32, so that the oracle's own rounding does not tell equal rows apart.
  const uint64_t size_bits = bits_as<uint32_t>(static_cast<float>(std::abs(expected)));
  of_row.fingerprint += mix(0, size_bits);
  if (answer.sigma > 0 && std::isfinite(error)) {
    const double per_sigma = 1 / answer.sigma;
    of_row.squares += square(error * per_sigma);
    ++of_row.graded;
    // On values with few bits, even exact rounding can lean.
    const double lean = (got - nearest_in(job.steps, expected)) * per_sigma;
    tally.lean += std::copysign(1.0, expected) * lean;
  }
}

ATTNCHECK_IN_KERNEL void run(const TallyRows& job, int64_t block) {
  const int64_t index = warp_in_grid(block);
  if (index >= job.runs.size) {
    return;
  }
  const int64_t rows = job.judged.got.axes.rows();
  int64_t head = index;
  const int64_t first = take_coordinate(head, parts_of(rows, job.rows_per_run)) * job.rows_per_run;
  Tally tally;
  for (int64_t i = first; i < std::min(first + job.rows_per_run, rows); ++i) {
    const JudgedRow row(job.judged, head, i);
    Largest size;
    for (int64_t c = lane_in_warp(); c < row.width; c += kWarp) {
      size.note(row.answer(c).magnitude);
    }
    size = merged_over_warp(size);
    RowTally of_row;
    for (int64_t c = lane_in_warp(); c < row.width; c += kWarp) {
      tally_element(job, row, c, size.value, of_row, tally);
    }
    of_row = merged_over_warp(of_row);
    if (lane_in_warp() == 0) {
      job.rows[row.index] = of_row;
    }
  }
  tally = merged_over_warp(tally);
  if (lane_in_warp() == 0) {
    job.runs[index] = tally;
  }
}

ATTNCHECK_IN_KERNEL void run(const SumChannels& job, int64_t block) {
  const int64_t index = thread_in_grid(block);
  if (index >= job.sums.size) {
    return;
  }
  const Axes& axes = job.judged.got.axes;
  int64_t head = index;
  const int64_t c = take_coordinate(head, axes.width());
  const int64_t runs = parts_of(axes.rows(), SumChannels::kRowsPerRun);
  const int64_t first = take_coordinate(head, runs) * SumChannels::kRowsPerRun;
  ChannelSums sums;
  for (int64_t i = first; i < std::min(first + SumChannels::kRowsPerRun, axes.rows()); ++i) {
    const JudgedRow row(job.judged, head, i);
    sums.add(row.got[c], row.answer(c).value, row.answer(c).sigma);
  }
  job.sums[index] = sums;
}

ATTNCHECK_IN_KERNEL void hand_in(const RowFit& own, RowFit& place) {
  const RowFit fit = merged_over_warp(own);
  if (lane_in_warp() == 0) {
    place = fit;
  }
}

ATTNCHECK_IN_KERNEL void run(const FitScale& job, int64_t block) {
  const int64_t index = warp_in_grid(block);
  if (index >= job.fits.size) {
    return;
  }
  const int64_t first_row = job.judged.got.axes.rows() - job.rows;
  const JudgedRow row(job.judged, index / job.rows, first_row + index % job.rows);
  RowFit fit;
  for (int64_t c = lane_in_warp(); c < row.width; c += kWarp) {
    const ElementAnswer& answer = row.answer(c);
    if (answer.sigma > 0) {
      const double nudged =
          job.nudged.exists() ? job.nudged[index * row.width + c].value : answer.value;
      fit.add((row.got[c] - nearest_in(job.steps, answer.value)) / answer.sigma,
              (nudged - answer.value) / job.nudge / answer.sigma);
    }
  }
  hand_in(fit, job.fits[index]);
}

ATTNCHECK_IN_KERNEL void run(const FitDelta& job, int64_t block) {
  const int64_t index = warp_in_grid(block);
  if (index >= job.fits.size) {
    return;
  }
  const int64_t rows = job.judged.got.axes.rows();
  const JudgedRow row(job.judged, index / rows, index % rows);
  const Line grad_out = line_of(job.grad_out, index / rows, index % rows);
  const int64_t channels = job.grad_out.axes.width();
  Total delta;
  for (int64_t c = lane_in_warp(); c < channels; c += kWarp) {
    delta.value += grad_out[c] * job.out[index * channels + c].value;
  }
  delta = merged_over_warp(delta);
  RowFit fit;
  for (int64_t c = lane_in_warp(); c < row.width; c += kWarp) {
    const ElementAnswer& answer = row.answer(c);
    if (answer.sigma > 0) {
      const double mean_key = job.mean_keys.exists() ? job.mean_keys[row.position(c)].value : 0;
      fit.add((row.got[c] - answer.value) / answer.sigma,
              -job.scale * delta.value * mean_key / answer.sigma);
    }
  }
  hand_in(fit, job.fits[index]);
}

// The values that an element of `out` may lie among, with the rounding around them.
struct PossibleRange {
  double least;
  double most;
  double slack;
  double absolute;

  ATTNCHECK_IN_KERNEL void include(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }

  ATTNCHECK_IN_KERNEL bool holds(double got, const PlainFormat& output) const {
    const double size = std::max(-least, most);
    const double margin = slack * size + absolute;
    const double reach = margin + output.unit * (size + margin) + output.tiny;
    return got >= least - reach && got <= most + reach;
  }
};

ATTNCHECK_IN_KERNEL void run(const FindImpossible& job, int64_t block) {
  const int64_t index = thread_in_grid(block) / job.out.axes.width();
  const int64_t c = thread_in_grid(block) % job.out.axes.width();
  if (index >= job.pass.all_rows()) {
    return;
  }
  const Row row(job.pass, index);
  const SoftmaxUnits& units = job.units;
  const double got = line_of(job.got, row.b, row.h, row.i)[c];
  const ElementAnswer& answer = job.out.at(row.b, row.h, row.i, c);
  // The magnitude is inside the range, and no row has less slack than this.
  const double near = (units.weight_rounding + job.out.format.unit) * answer.magnitude;
  if (!std::isfinite(got) || std::abs(got - answer.value) <= near) {
    return;
  }
  const double any_lse = job.lse.at(0, row.b, row.h, row.i).value;
  const double lse = std::isfinite(any_lse) ? any_lse : 0;
  const KeyRange band = row.query.band;
  const double narrow_sum = units.values > 0 ? units.values_format.tiny : 0;
  PossibleRange range{answer.value, answer.value,
                      weight_sum_error(units, std::max<double>(band.size(), 0), lse),
                      narrow_sum * static_cast<double>(job.pass.keys)};
  if (job.may_overflow || units.a * std::abs(lse) >= 1 || row.sink(job.masking) != -INFINITY) {
    range.include(0);
  }
  const int64_t key_head = job.pass.heads[row.slot].key_head;
  bool sees_a_key = false;
  for (int64_t key = band.begin; key < band.end && !range.holds(got, job.out.format); ++key) {
    if (row.sees(job.masking, key)) {
      sees_a_key = true;
      range.include(line_of(job.values, row.b, key_head, key)[c]);
    }
  }
  if (sees_a_key && !range.holds(got, job.out.format)) {
    const int64_t position = &answer - job.out.answers.data;
    raise_atomically(job.from_end[0], static_cast<double>(job.out.answers.size - position));
  }
}

ATTNCHECK_IN_KERNEL void run(const MeasureGap& job, int64_t block) {
  const int64_t position = thread_in_grid(block);
  if (position >= job.first.answers.size) {
    return;
  }
  const Axes& axes = job.first.got.axes;
  int64_t head = position;
  const int64_t c = take_coordinate(head, axes.width());
  const int64_t row = take_coordinate(head, axes.rows());
  const double a = line_of(job.first.got, head, row)[c];
  const double b = line_of(job.second.got, head, row)[c];
  if (!same_value(a, b)) {
    const double budget = job.first.answers[position].budget + job.second.answers[position].budget;
    raise_atomically(job.gap[0].difference, a - b);
    raise_atomically(job.gap[0].share, std::isfinite(budget) ? error_share(a, b, budget) : 0);
  }
}

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
