#include "reference/budgets/softmax_panel.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/slicing.h"
#include "core/vector_loops.h"
#include "reference/budgets/dropout_model.h"

namespace attncheck::reference {
namespace {

using fast::kPanelWidth;

// One query's column of each panel of sums, and what goes with each channel.
struct RowSums {
  const double* out;
  const double* sizes;
  const double* spread;
  const double* variance;
  int64_t width;
  int64_t channels;
  double top_factor;
  const double* top_values;
  const double* largest_seen;
  const double* mean_values;
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): copies let the loop vectorize.
void answer_row(ForwardModel model, OutTerms terms, RowSums row, double* __restrict values,
                double* __restrict budgets, double* __restrict sigmas,
                double* __restrict magnitudes) {
  for (int64_t c = 0; c < row.channels; ++c) {
    const int64_t at = c * row.width;
    const SweptElement element{.out = row.out[at],
                               .sizes = row.sizes[at],
                               .spread = row.spread[at],
                               .variance = row.variance[at],
                               .top_value = row.top_factor * row.top_values[c],
                               .largest_seen = row.largest_seen[c],
                               .mean_value = row.mean_values[c]};
    const ElementAnswer answer = out_answer(model, terms, element);
    values[c] = answer.value;
    budgets[c] = answer.budget;
    sigmas[c] = answer.sigma;
    magnitudes[c] = answer.magnitude;
  }
}

// Up to kPanelWidth queries of one head.
class QueryPanel {
 public:
  QueryPanel(ForwardSweep& shared, const KeyHead& head, int64_t b, int64_t h, int64_t first)
      : shared_(shared),
        problem_(shared.problem),
        forward_(shared.forward),
        head_(head),
        rows_(problem_, head, b, h, first),
        count_(rows_.count),
        width_(fast::panel_width_for(count_)),
        first_(first),
        first_row_((b * problem_.dim("Hq") + h) * problem_.dim("Lq") + first) {
    wild_rows_.fill(rows_.has_wild_options);
    load_queries(rows_.of(problem_.input("q")).values());
  }

  void run() {
    fast::SweepInput input{head_.k, head_.v, head_.key_sizes, queries_.data(), width_};
    input.first_key = rows_.first_visible(0);
    input.end_key = std::max(input.first_key, rows_.end_visible(count_ - 1));
    for (int64_t i = 0; i < count_; ++i) {
      input.first_visible[i] = static_cast<double>(rows_.first_visible(i));
      input.end_visible[i] = static_cast<double>(rows_.end_visible(i));
    }
    if (const auto& score_mod = problem_.mods.score) {
      score_mod_.emplace(*score_mod, std::vector{score_mod->result}, StepRounding(shared_.model));
      input.modify = [this](int64_t first, int64_t count, const fast::ScoreTile& tile) {
        for (int64_t i = 0; i < count_; ++i) {
          modify_row(*score_mod_, i, {first, first + count}, tile);
        }
      };
    }
    if (rows_.has_offsets() || input.modify) {
      input.offsets = [this](int64_t first, int64_t count, double* panel) {
        fill_offsets(first, count, panel);
      };
    }
    if (dropout_.any()) {
      input.factors = [this](int64_t first, int64_t count, double* panel) {
        fill_factors(first, count, panel);
      };
    }
    const SoftmaxUnits& units = forward_.units;
    input.softcap = forward_.softcap;
    input.sink = rows_.sink;
    input.base = rows_.base;
    input.errors = forward_.scores;
    input.weight_variance = [this](double keys) { return forward_.weight_variance(keys); };
    input.tiny = gradual_underflow(units.operand_format);
    input.least_term =
        std::max(flush_threshold(units.operand_format), flush_threshold(units.summand_format));
    input.least_weight = flush_threshold(units.intermediate_format);
    input.count = count_;
    if (has_many_scores(problem_)) {
      input.rounding = [this](double keys) {
        return forward_.weight_rounding() + forward_.units.a * (keys + kFew);
      };
    }
    input.singles = head_.singles ? &*head_.singles : nullptr;
    input.wants_slopes = first_ + count_ > fitted_.begin;
    input.wants_only_answers = shared_.wanted == Wanted::answers;
    const fast::SweepResult sums = fast::sweep_softmax(input);
    if (sums.is_floor) {
      shared_.is_floor = true;
    }
    for (int64_t i = 0; i < count_; ++i) {
      write_out(sums, i);
      write_slopes(sums, i);
      write_lse(sums, i);
      mark_wild(i);
      note_raw_score(sums.largest_score[i]);
      range_.note(Role::score, sums.keys[i] > 0 ? std::abs(sums.top[i]) : 0);
    }
    const std::lock_guard lock(shared_.mutex);
    shared_.range.merge(range_);
  }

 private:
  void load_queries(const std::vector<double>& q) {
    const int64_t d = head_.k.columns;
    queries_.resize(d * width_);
    double largest = 0;
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t c = 0; c < d; ++c) {
        const double scaled = forward_.scale * q[i * d + c];
        wild_rows_[i] = wild_rows_[i] || is_wild(scaled);
        queries_[c * width_ + i] = is_wild(scaled) ? 0 : scaled;
        // A kernel that uses exp2 folds log2(e) into the scale.
        const double size = std::abs(scaled) * std::numbers::log2e;
        largest = size > largest && size < INFINITY ? size : largest;
      }
    }
    range_.note(Role::query, largest);
  }

  void fill_offsets(int64_t first, int64_t count, double* panel) {
    std::fill_n(panel, count * width_, -INFINITY);
    for (int64_t i = 0; i < count_; ++i) {
      for (int64_t j = first; j < first + count; ++j) {
        if (!rows_.sees(i, j)) {
          continue;
        }
        const double offset = rows_.offset(i, j);
        wild_rows_[i] = wild_rows_[i] || std::isnan(offset);
        panel[(j - first) * width_ + i] = std::isnan(offset) ? 0 : offset;
      }
    }
  }

  void fill_factors(int64_t first, int64_t count, double* panel) const {
    for (int64_t at = 0; at < count * width_; ++at) {
      panel[at] = at % width_ < count_ ? dropout_.factor(at % width_, first + at / width_) : 0;
    }
  }

  void note_raw_score(double size) { range_.note(Role::score, forward_.stored_size(size)); }

  void modify_row(RunningError& score_mod, int64_t i, Range keys, const fast::ScoreTile& tile) {
    const auto place = [&, first = keys.begin](int64_t j) { return (j - first) * width_ + i; };
    while (keys.size() > 0 && !rows_.sees(i, keys.begin)) {
      ++keys.begin;
    }
    raw_scores_.clear();
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      const int64_t at = place(j);
      raw_scores_.push_back({tile.scores[at], tile.errors[at], std::sqrt(tile.variances[at])});
    }
    score_mod.evaluate(rows_.position(i, keys.begin), raw_scores_);
    for (int64_t j = keys.begin; j < keys.end; ++j) {
      if (!rows_.sees(i, j)) {
        continue;
      }
      const int64_t at = place(j);
      note_raw_score(std::abs(tile.scores[at]));
      const Rounded& result = score_mod.at(problem_.mods.score->result, j - keys.begin);
      unbounded_rows_[i] = unbounded_rows_[i] || !result.is_bounded();
      const bool counts = result.is_bounded() && result.value != -INFINITY;
      tile.scores[at] = counts ? std::max(result.value, kLowestScore) : 0;
      tile.errors[at] = counts ? result.error : 0;
      tile.variances[at] = counts ? square(result.sigma) : 0;
      tile.offsets[at] = counts ? tile.offsets[at] : -INFINITY;
    }
  }

  SweptRow row_of(const fast::SweepResult& sums, int64_t i) const {
    return {.levels = {sums.top[i], rows_.sink, rows_.base},
            .keys = sums.keys[i],
            .total = sums.total[i],
            .top_key = sums.top_key[i],
            .top_error = sums.top_error[i],
            .top_delta = sums.top_delta[i],
            .challenge = sums.challenge[i],
            .errors = sums.errors[i],
            .flushed = sums.flushed[i],
            .mean_delta = sums.mean_delta[i],
            .mean_sigma = sums.mean_sigma[i]};
  }

  double* values_of(const char* output) const {
    return reinterpret_cast<double*>(shared_.form.values.at(output).data());
  }

  void write_out(const fast::SweepResult& sums, int64_t i) {
    if (sums.keys[i] == 0) {
      return;
    }
    Allowance& out = shared_.form.allowances.outputs.at("out");
    const int64_t dv = head_.v.columns;
    const OutTerms terms = out_terms(forward_, row_of(sums, i), head_.largest_value);
    // The sink has no value, and so takes any key's with a factor of 0.
    const auto top_key = static_cast<int64_t>(std::max(sums.top_key[i], 0.0));
    const RowSums row{.out = &sums.out[i],
                      .sizes = &sums.sizes[i],
                      .spread = &sums.spread[i],
                      .variance = &sums.variance[i],
                      .width = width_,
                      .channels = dv,
                      .top_factor = sums.top_key[i] < 0 ? 0 : dropout_.factor(i, top_key),
                      .top_values = head_.v.values.data() + top_key * dv,
                      .largest_seen = largest_seen_.data() + i * dv,
                      .mean_values = head_.value_means.data()};
    const int64_t first = (first_row_ + i) * dv;
    double* values = values_of("out") + first;
    double* magnitudes = out.magnitude.data() + first;
    const double largest_size = vectorized([&] {
      answer_row(forward_, terms, row, values, out.budget.data() + first, out.sigma.data() + first,
                 magnitudes);
      return largest_finite({magnitudes, static_cast<size_t>(dv)});
    });
    range_.note(Role::accumulator, largest_size * sums.total[i]);
    range_.note(Role::values, terms.largest_sum());
  }

  void write_slopes(const fast::SweepResult& sums, int64_t i) {
    if (!sums.slopes || first_ + i < fitted_.begin) {
      return;
    }
    const int64_t row = first_row_ / fitted_.end * fitted_.size() + first_ + i - fitted_.begin;
    std::vector<double>& slopes = shared_.form.allowances.outputs.at("out").scale_slopes;
    for (int64_t c = 0; c < head_.v.columns; ++c) {
      slopes[row * head_.v.columns + c] = sums.slopes[c * width_ + i];
    }
  }

  void write_lse(const fast::SweepResult& sums, int64_t i) {
    store_answer(lse_answer(forward_, row_of(sums, i)), first_row_ + i, values_of("lse"),
                 shared_.form.allowances.outputs.at("lse"));
  }

  void mark_wild(int64_t i) {
    Allowance& out = shared_.form.allowances.outputs.at("out");
    const int64_t first = (first_row_ + i) * head_.v.columns;
    const auto seen = [&](const WildValue& wild) { return rows_.sees(i, wild.key); };
    if (wild_rows_[i] || std::any_of(head_.wild_k.begin(), head_.wild_k.end(), seen)) {
      shared_.read_wild = true;
      std::fill_n(out.budget.begin() + first, head_.v.columns, kAnyNumber);
      shared_.form.allowances.outputs.at("lse").budget[first_row_ + i] = kAnyNumber;
    }
    for (const WildValue& wild : head_.wild_v) {
      if (seen(wild)) {
        shared_.read_wild = true;
        out.budget[first + wild.channel] = kAnyNumber;
      }
    }
    // A step of score_mod may overflow or leave its domain, and so give NaN.
    if (unbounded_rows_[i]) {
      shared_.read_wild = true;
      std::fill_n(out.budget.begin() + first, head_.v.columns, kUnjudged);
      shared_.form.allowances.outputs.at("lse").budget[first_row_ + i] = kUnjudged;
    }
  }

  ForwardSweep& shared_;
  const Problem& problem_;
  const ForwardModel& forward_;
  const KeyHead& head_;
  QueryRows rows_;
  int64_t count_;
  int64_t width_;
  int64_t first_;      // among the head's rows
  int64_t first_row_;  // among all rows of `out`
  Range fitted_ = rows_fitted_for_scale(problem_);
  DropoutRows dropout_{problem_, rows_};
  std::vector<double> queries_;
  std::vector<double> largest_seen_ = rows_.largest_seen(head_);
  std::array<bool, kPanelWidth> wild_rows_ = {};
  std::optional<RunningError> score_mod_;
  std::vector<Rounded> raw_scores_;
  std::array<bool, kPanelWidth> unbounded_rows_ = {};
  RangeWatch range_;
};

}  // namespace

ForwardModel forward_model(const Problem& problem, const ErrorModel& model) {
  const Params& params = problem.params;
  return {.units = model,
          .scores = score_errors(problem, model),
          .scale = params.real("scale"),
          .softcap = params.real("softcap"),
          .gain = dropout_gain(problem),
          .gain_rounding = dropout_rounding(problem, model),
          .of_values = problem.input("v").dtype() == DType::f64 ? model.narrowing("v") : 0,
          .lse_base = params.word("lse_base") == "2" ? std::numbers::log2e : 1,
          .empty_lse = params.word("lse_empty") == "inf" ? INFINITY : -INFINITY};
}

void sweep_panel(ForwardSweep& shared, const KeyHead& head, PanelPlace place) {
  QueryPanel(shared, head, place.b, place.h, place.first).run();
}

}  // namespace attncheck::reference
