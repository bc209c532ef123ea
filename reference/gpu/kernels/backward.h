// The factors of the backward pass's products, and from their sums the gradients' answers.
#pragma once

#include "reference/gpu/kernels/scored_row.h"

namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET {

// A sum that enters the gradient of an option.
struct OptionSum {
  double value = 0;
  double error = 0;
  double size = 0;

  ATTNCHECK_IN_KERNEL void merge(const OptionSum& other) {
    value += other.value;
    error += other.error;
    size += other.size;
  }

  // Several rows may share the element.
  ATTNCHECK_IN_KERNEL void add_to(ElementAnswer& answer) const {
    add_atomically(answer.value, value);
    add_atomically(answer.budget, error);
    add_atomically(answer.magnitude, size);
  }
};

ATTNCHECK_IN_KERNEL OptionSum option_term(double value, double error) {
  return {value, error, std::abs(value)};
}

// Each step goes over the keys again, since it needs a sum from the step before.
class RowDifferentiator {
 public:
  ATTNCHECK_IN_KERNEL RowDifferentiator(const Differentiate& job, const ScoredRow& row,
                                        int64_t index)
      : job_(job), g_(job.model), row_(row), index_(index) {}

  ATTNCHECK_IN_KERNEL void run() {
    if (row_.top.keys > 0) {
      weighed_ = {row_.levels, row_.top.keys, std::log(row_.terms.total)};
      common_.over_queries = summation_variance(job_.queries, g_.units.u);
      common_.over_keys = summation_variance(row_.top.keys, g_.units.u);
      find_delta_and_lse();
      find_error_of_delta();
    } else if (job_.empty_rows.frees(0, row_.levels)) {
      look_for_a_gradient();
    }
    write_factors();
    if (lane_in_warp() == 0) {
      job_.deltas[index_] = common_.of_delta;
      if (job_.grad_sinks.exists() && row_.levels.has_sink() && row_.top.keys > 0) {
        const Rounded term = sink_gradient(g_, weighed_, common_);
        option_term(term.value, term.error).add_to(job_.grad_sinks.at(0, 0, 0, row_.h));
      }
    }
  }

 private:
  ATTNCHECK_IN_KERNEL ProductSums dp_at(int64_t column) const {
    const int64_t at = row_.place(column);
    return {job_.dp.values.wide[at], job_.dp.sizes.wide[at], job_.dp.squares.wide[at]};
  }

  ATTNCHECK_IN_KERNEL double grad_out(int64_t c) const {
    return job_.grad_out[index_ * job_.out.axes.width() + c];
  }

  ATTNCHECK_IN_KERNEL Pair weighed_pair(int64_t column) const {
    Pair pair = row_.pair_with_errors(g_.scores, column);
    pair.slope = pair.weight = std::exp(pair.score - row_.levels.top) / row_.terms.total;
    return pair;
  }

  ATTNCHECK_IN_KERNEL Pair whole_pair(int64_t column) const {
    Pair pair = weighed_pair(column);
    set_dp_error(g_, dp_at(column), pair);
    set_weight_error(g_, weighed_, common_.lse, pair);
    return pair;
  }

  ATTNCHECK_IN_KERNEL void find_delta_and_lse() {
    Total delta;
    LseError of_lse;
    for (int64_t column = lane_in_warp(); column < row_.columns(); column += kWarp) {
      if (row_.is_visible(column)) {
        const Pair pair = weighed_pair(column);
        delta.value += pair.weight * dp_at(column).value;
        of_lse.add(g_, weighed_, pair);
      }
    }
    common_.delta = merged_over_warp(delta).value;
    common_.lse = merged_over_warp(of_lse).spread(g_, weighed_);
  }

  ATTNCHECK_IN_KERNEL void find_error_of_delta() {
    DeltaError sums;
    for (int64_t column = lane_in_warp(); column < row_.columns(); column += kWarp) {
      if (row_.is_visible(column)) {
        sums.add_key(g_, weighed_, whole_pair(column), dp_at(column));
      }
    }
    for (int64_t c = lane_in_warp(); c < job_.out.axes.width(); c += kWarp) {
      sums.add_channel(g_, grad_out(c), job_.out.at(row_.b, row_.h, row_.i, c).value);
    }
    common_.of_delta = merged_over_warp(sums).spread(g_, weighed_, common_.delta, common_.lse);
  }

  ATTNCHECK_IN_KERNEL void look_for_a_gradient() const {
    for (int64_t c = lane_in_warp(); c < job_.out.axes.width(); c += kWarp) {
      raise_atomically(job_.findings[0].free_row_sends_gradient, grad_out(c));
    }
  }

  ATTNCHECK_IN_KERNEL void write_factors() const {
    const GradientFactors& factors = job_.factors;
    OptionSum of_slope;
    Largest operand;
    Largest intermediate;
    for (int64_t column = lane_in_warp(); column < row_.columns(); column += kWarp) {
      Pair pair{};
      PairGradient gradient{};
      if (row_.is_visible(column)) {
        pair = whole_pair(column);
        gradient = differentiate_pair(g_, common_, pair, dp_at(column).value);
        const double distance = row_.distance(pair.key);
        of_slope.merge(option_term(-gradient.ds * distance, gradient.ds_error * distance));
        operand.note(gradient.operand_size);
        intermediate.note(gradient.intermediate_size);
        if (job_.grad_bias.exists()) {
          option_term(gradient.ds, gradient.ds_error)
              .add_to(job_.grad_bias.at(row_.b, row_.h, row_.i, pair.key));
        }
      }
      const int64_t at = row_.place(column);
      factors.p.values.wide[at] = pair.weight;
      factors.p.errors.wide[at] = pair.weight_error;
      factors.p.variances.wide[at] = gradient.p_variance;
      factors.dt.values.wide[at] = gradient.dt;
      factors.dt.sizes.wide[at] = std::abs(gradient.dt);
      factors.dt.errors.wide[at] = gradient.dt_error;
      factors.dt.variances.wide[at] = gradient.dt_variance;
      factors.by_delta.wide[at] = gradient.by_delta;
      factors.errors_beside_delta.wide[at] = gradient.error_beside_delta;
      factors.variances_beside_delta.wide[at] = gradient.variance_beside_delta;
    }
    raise_atomically(job_.findings[0].operand, operand.value);
    raise_atomically(job_.findings[0].intermediate, intermediate.value);
    if (job_.grad_slopes.exists()) {
      of_slope = merged_over_warp(of_slope);
      if (lane_in_warp() == 0) {
        of_slope.add_to(job_.grad_slopes.at(0, 0, row_.b, row_.h));
      }
    }
  }

  const Differentiate& job_;
  const PairModel& g_;
  const ScoredRow& row_;
  int64_t index_;
  WeighedRow weighed_{};
  DifferentiatedRow common_;
};

ATTNCHECK_IN_KERNEL void run(const Differentiate& job, int64_t block) {
  const int64_t index = warp_in_grid(block);
  if (index < job.scores.pass.all_rows()) {
    const ScoredRow row(job.scores, job.model.softcap, index);
    RowDifferentiator(job, row, index).run();
  }
}

ATTNCHECK_IN_KERNEL void run(const FinishGradient& finish, int64_t block) {
  const int64_t at = thread_in_grid(block);
  if (at >= finish.elements()) {
    return;
  }
  const Sums& sums = finish.sums;
  const Output& gradient = finish.gradient;
  const int64_t index = at / gradient.axes.width();
  const int64_t c = at % gradient.axes.width();
  ElementAnswer answer{sums.values.wide[at], sums.errors.wide[at], sums.variances.wide[at],
                       sums.sizes.wide[at]};
  ElementAnswer* place = nullptr;
  if (finish.by == By::query) {
    const Row row(finish.pass, index);
    answer = grad_q_answer(finish.scale, answer, finish.mean_keys[at], finish.deltas[index]);
    place = &gradient.at(row.b, row.h, row.i, c);
  } else {
    const Head& head = finish.pass.heads[index / finish.pass.keys];
    place = &gradient.at(head.b, head.key_head, index % finish.pass.keys, c);
  }
  finish.last_sum.add_to(answer);
  *place = completed(answer, gradient, finish.findings[0]);
}

ATTNCHECK_IN_KERNEL void run(const FinishOption& finish, int64_t block) {
  const int64_t at = thread_in_grid(block);
  if (at < finish.gradient.answers.size) {
    ElementAnswer answer = finish.gradient.answers[at];
    finish.last_sum.add_to(answer);
    finish.gradient.answers[at] = completed(answer, finish.gradient, finish.findings[0]);
  }
}

}  // namespace attncheck::reference::gpu::ATTNCHECK_ORACLE_TARGET
