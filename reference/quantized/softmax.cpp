#include "reference/quantized/softmax.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numbers>

#include "core/parallel.h"
#include "core/slicing.h"
#include "core/weighting.h"
#include "reference/quantized/sweep.h"

namespace attncheck::reference {
namespace {

// Past this mean deviation of the scores, exp is too curved for a bound from variances.
constexpr double kMostLinearSigma = 0.25;

// SageAttention sums the products of one tile in f16, which takes four steps of 16 keys.
constexpr double kF16TileUnit = 4 * 0x1p-11;

Spread operator+(const Spread& a, const Spread& b) {
  return {a.error + b.error, a.variance + b.variance};
}

// The budgets of up to kPanelWidth queries that read one head of keys.
class QuantizedPanel {
 public:
  QuantizedPanel(const QuantizedModel& model, const QuantizedKeys& keys,
                 const std::vector<PanelQuery>& queries, Allowances& allowances)
      : model_(model),
        keys_(keys),
        queries_(queries),
        out_(allowances.outputs.at("out")),
        lse_(allowances.outputs.at("lse")),
        sweep_(model, keys, queries),
        sums_(sweep_.channels()),
        dv_(model.problem.dim("Dv")),
        spreads_(dv_ * sweep_.width()) {}

  void run() {
    for (int64_t lane = 0; lane < std::ssize(queries_); ++lane) {
      if (sweep_.row(lane).keys > 0) {
        add_operand_errors(lane);
      }
    }
    // Over a few keys, the plain bound is as good.
    if (model_.value_sums == Fp8Sums::unflushed && sweep_.span() > kProductsPerFlush) {
      follow_partial_sums();
    }
    for (int64_t lane = 0; lane < std::ssize(queries_); ++lane) {
      if (sweep_.row(lane).keys > 0) {
        write_out(lane);
        write_lse(lane);
      }
    }
  }

 private:
  int64_t at(int64_t lane, int64_t c) const { return c * sweep_.width() + lane; }
  int64_t position(int64_t lane, int64_t c) const { return queries_[lane].out_row * dv_ + c; }
  // Σ p·|v|
  double sizes(int64_t lane, int64_t c) const { return out_.magnitude[position(lane, c)]; }

  double top_value(int64_t lane, int64_t c) const {
    const int64_t key = sweep_.row(lane).top_key;
    return key < 0 ? 0 : keys_.v[key * dv_ + c];
  }

  // By how much a product can grow when both of its factors are rounded.
  double product_growth() const { return (1 + model_.weights.unit) * (1 + model_.v.unit()); }

  // Σ spread²·(v − o)², as if the errors of the scores were independent.
  double independent_variance(int64_t lane, int64_t c) const {
    const RowSums& row = sweep_.row(lane);
    const double o = sums_.out[at(lane, c)];
    const double others = sums_.spread_squares[at(lane, c)] -
                          2 * o * sums_.spread_values[at(lane, c)] + square(o) * row.spread_squares;
    return std::max(others, 0.0) + square(row.top_spread * (top_value(lane, c) - o));
  }

  // They are not: one rounding of q meets every key, and equal keys round alike.
  double sampled_variance(int64_t lane, int64_t c) const {
    double variance = 0;
    for (int index = 0; index < kScorePatterns; ++index) {
      variance += square(sums_.patterns[index][at(lane, c)] -
                         sums_.out[at(lane, c)] * sweep_.row(lane).patterns[index]);
    }
    return variance;
  }

  // As for a plain kernel: see "softmax" in docs/budgets.md.
  double worst_from_scores(int64_t lane, int64_t c) const {
    const RowSums& row = sweep_.row(lane);
    const double size = std::abs(sums_.out[at(lane, c)]);
    const double to_top = std::abs(top_value(lane, c) - sums_.out[at(lane, c)]);
    const double by_key = std::exp(row.mean_delta) *
                          (sums_.moved[at(lane, c)] + row.errors * size + row.top_error * to_top);
    const double by_lead = to_top + std::min(row.rest, 1.0) * (keys_.largest_value + size);
    return std::fmin(by_key, std::min(by_lead, keys_.largest_value + size));
  }

  std::vector<Spread> from_scores(int64_t lane) const {
    const RowSums& row = sweep_.row(lane);
    std::vector<Spread> spreads(dv_);
    if (row.largest_delta == 0 && row.of_mean == 0) {
      return spreads;
    }
    // The independent variance is raised by this for the curve of exp, and the sampled one is not.
    const double raised = row.spread_squares + square(row.top_spread);
    const double curve = row.linear_squares > 0 ? std::max(raised / row.linear_squares, 1.0) : 1;
    // Five samples say little about one element, and much about a row.
    double independent = 0;
    double sampled = 0;
    for (int64_t c = 0; c < dv_; ++c) {
      independent += independent_variance(lane, c);
      sampled += curve * sampled_variance(lane, c);
    }
    const double coherence = independent > 0 ? std::max(sampled / independent, 1.0) : 1;
    // An error that all scores share cancels, except against the sink.
    const double against_sink = std::min(row.sink_weight * std::expm1(row.of_mean), 1 / kShortUnit);
    for (int64_t c = 0; c < dv_; ++c) {
      const double size = std::abs(sums_.out[at(lane, c)]);
      const double variance =
          std::max(coherence * independent_variance(lane, c), curve * sampled_variance(lane, c));
      // The mean of exp(error) is not 1, and the weights' sum moves too.
      const double likely = kDeviations * std::sqrt(variance) * std::exp(2 * row.mean_sigma) +
                            row.mean_variance * (sizes(lane, c) + size) / 2;
      const double worst = worst_from_scores(lane, c);
      const double shared = row.sink_weight > 0 ? against_sink * (size + worst) : 0;
      spreads[c] = {(row.mean_sigma < kMostLinearSigma ? std::fmin(worst, likely) : worst) + shared,
                    std::fmin(variance / curve, square(worst)) + rounding_variance(shared)};
    }
    return spreads;
  }

  // Equal weights and near values round alike, so the part of their errors that is in step with
  // the answer does not average out.
  Spread from_weights_and_values(int64_t lane, int64_t c) const {
    const RowSums& row = sweep_.row(lane);
    const double size = std::abs(sums_.out[at(lane, c)]);
    const double of_values = sums_.value_errors[at(lane, c)];
    const double in_step = sizes(lane, c) > 0 ? size / sizes(lane, c) : 0;
    const double of_weights = sums_.weight_errors[at(lane, c)] * (1 + model_.v.unit());
    // The scores' errors move weight to keys whose roundings count little in the sums above.
    const double moved = std::min(row.likely_errors, 1.0) * (product_growth() - 1) * size +
                         (row.weight_errors + std::min(row.errors, 1.0)) * model_.v.floor();
    const double lost = row.underflow_bias * (size + std::abs(keys_.value_means[c]));
    Spread spread{of_weights + of_values + moved,
                  sums_.weight_variance[at(lane, c)] + sums_.value_variance[at(lane, c)] +
                      rounding_variance(row.rounded_share * size) +
                      rounding_variance(of_values * in_step) + square(lost)};
    if (model_.allowed.weights.contains(DType::f16)) {
      const double in_tiles = kF16TileUnit * sizes(lane, c);
      spread = {std::max(spread.error, in_tiles + of_values),
                spread.variance + rounding_variance(in_tiles) / kFew};
    }
    if (model_.allowed.rounded_sum) {
      // The top weight stays, so the sum keeps at least that much.
      const double kept = std::max(1 - row.weight_errors, 1 / (2 * row.total));
      spread = {(spread.error + row.weight_errors * size) / kept,
                spread.variance + rounding_variance(row.weight_errors * size)};
    }
    return spread;
  }

  void add_operand_errors(int64_t lane) {
    const std::vector<Spread> scores = from_scores(lane);
    for (int64_t c = 0; c < dv_; ++c) {
      const Spread grown{scores[c].error * product_growth(), scores[c].variance};
      spreads_[at(lane, c)] = grown + from_weights_and_values(lane, c);
    }
  }

  // Products of both signs keep a partial sum small, and with it what the accumulator cuts off.
  void follow_partial_sums() {
    cuts_ = sweep_.longest_runs();
    for (size_t i = 0; i < cuts_.size(); ++i) {
      // The kernel's own terms differ from the exact ones.
      const double drift = std::min(spreads_[i].error, 3 * std::sqrt(spreads_[i].variance));
      cuts_[i] = kShortUnit * (cuts_[i] + drift);
    }
    truncated_ = sweep_.truncated_products(cuts_);
  }

  Spread from_short_sums(int64_t lane, int64_t c) const {
    const RowSums& row = sweep_.row(lane);
    const bool is_flushed = model_.value_sums == Fp8Sums::flushed;
    const double span = is_flushed ? std::min(sweep_.span(), kProductsPerFlush) : sweep_.span();
    const double products = std::min(keys_.nonzero_values[c], row.keys);
    const double all_steps = std::min(row.keys, std::ceil(span / kProductsPerStep) + 1);
    // A step cuts each product, and the sum before and after. Adding zeros changes no sum.
    const double sum_cuts = 2 * std::min(products, all_steps);
    const double largest_sum = sizes(lane, c) + spreads_[at(lane, c)].error;
    double cut = kShortUnit * largest_sum;
    double of_products = products * cut;
    if (!cuts_.empty()) {
      cut = std::min(cut, cuts_[at(lane, c)]);
      of_products = std::min(of_products, truncated_[at(lane, c)] * product_growth());
    }
    // A rescaled sum is cut even then, but none is rescaled once it holds a sure top key.
    const double top_term = row.top_is_sure ? std::abs(top_value(lane, c)) / row.total : 0;
    const double before_top = std::min(cut, kShortUnit * std::max(largest_sum - top_term, 0.0));
    const double error =
        std::min(of_products + sum_cuts * cut + all_steps * before_top, largest_sum);
    // On average, half of a cut is lost from half of the last sum, and signs cancel as in `out`.
    const double in_step = largest_sum > 0 ? std::abs(sums_.out[at(lane, c)]) / largest_sum : 0;
    const double drift = (of_products * in_step + sum_cuts * cut) / 3;
    return {error, square(drift) + std::min(products * square(cut), square(error))};
  }

  void write_out(int64_t lane) {
    for (int64_t c = 0; c < dv_; ++c) {
      Spread spread = spreads_[at(lane, c)];
      if (model_.value_sums != Fp8Sums::f32) {
        spread = spread + from_short_sums(lane, c);
      }
      // The rest of the contract's roundings act on what quantizing has left.
      double& budget = out_.budget[position(lane, c)];
      budget += spread.error * (1 + 2 * model_.storage_unit);
      out_.sigma[position(lane, c)] += spread.variance;
    }
  }

  void write_lse(int64_t lane) {
    const RowSums& row = sweep_.row(lane);
    const double raised = std::log1p(row.errors + row.top_error);
    // Past its cap, a sum of gains says nothing.
    const double by_key = raised < 1 ? std::max(raised, row.mean_delta) : row.largest_delta;
    double sampled = 0;
    for (const double pattern : row.patterns) {
      sampled += square(pattern);
    }
    Spread spread{std::min(by_key, row.largest_delta) + row.of_mean,
                  std::max(square(row.mean_sigma), sampled) + rounding_variance(row.of_mean)};
    if (model_.allowed.rounded_sum) {
      const double share = row.weight_errors + std::min(row.errors, 1.0) * model_.weights.unit;
      const double kept = std::max(1 - share, 1 / (2 * row.total));
      spread = spread + Spread{-std::log(kept), rounding_variance(std::log(kept))};
    }
    const double base = model_.problem.params.word("lse_base") == "2" ? std::numbers::log2e : 1;
    lse_.budget[queries_[lane].out_row] += base * spread.error;
    lse_.sigma[queries_[lane].out_row] += square(base) * spread.variance;
  }

  const QuantizedModel& model_;
  const QuantizedKeys& keys_;
  const std::vector<PanelQuery>& queries_;
  Allowance& out_;
  Allowance& lse_;
  QuantizedSweep sweep_;
  const ChannelSums& sums_;
  int64_t dv_;
  // Panels [Dv, width].
  std::vector<Spread> spreads_;
  std::vector<double> cuts_;
  std::vector<double> truncated_;
};

// The rows from `first` on, of some query heads that read the same keys.
void add_panel(const QuantizedModel& model, const QuantizedKeys& keys, int64_t b, Range heads,
               int64_t first, Allowances& allowances) {
  const Problem& problem = model.problem;
  const int64_t d = problem.dim("D");
  std::deque<QueryRows> all_rows;
  std::vector<PanelQuery> queries;
  for (int64_t h = heads.begin; h < heads.end; ++h) {
    const QueryRows& rows = all_rows.emplace_back(problem, keys.count, b, h, first);
    const std::vector<double> q = tame_values(rows.of(problem.input("q")));
    const std::vector<Rounding> roundings = query_roundings(model, b, h, first, rows.count);
    const int64_t first_row = (b * problem.dim("Hq") + h) * problem.dim("Lq") + first;
    for (int64_t i = 0; i < rows.count; ++i) {
      queries.push_back({&rows,
                         i,
                         first_row + i,
                         {q.begin() + i * d, q.begin() + (i + 1) * d},
                         {roundings.begin() + i * d, roundings.begin() + (i + 1) * d}});
    }
  }
  QuantizedPanel(model, keys, queries, allowances).run();
}

void add_key_head(const QuantizedModel& model, int64_t b, int64_t key_head,
                  Allowances& allowances) {
  const Problem& problem = model.problem;
  const Origin heads = problem.origin("Hq");
  const int64_t group = heads.whole / problem.dim("Hkv");
  const int64_t first_head = std::max<int64_t>(key_head * group - heads.first, 0);
  const int64_t end_head = std::min((key_head + 1) * group - heads.first, problem.dim("Hq"));
  const int64_t panels = (problem.dim("Lq") + fast::kPanelWidth - 1) / fast::kPanelWidth;
  if (end_head <= first_head || panels == 0) {
    return;
  }
  // When decoding, the heads of a group fill a panel together.
  const int64_t together = std::max<int64_t>(fast::kPanelWidth / problem.dim("Lq"), 1);
  const int64_t sets = (end_head - first_head + together - 1) / together;
  const QuantizedKeys keys(model, b, key_head);
  parallel_for(sets * panels, [&](int64_t i) {
    const int64_t head = first_head + i / panels * together;
    add_panel(model, keys, b, {head, std::min(head + together, end_head)},
              i % panels * fast::kPanelWidth, allowances);
  });
}

// The sweep knows only a plain softmax's forward pass.
bool has_no_model(const Problem& problem) {
  return problem.has_gradients() || problem.mods.score != nullptr ||
         has_sigmoid_weights(problem.params) || dropout_rate(problem.params) > 0;
}

// Every query meets the same roundings of a head's keys and values.
double independent_rows(const Problem& problem) {
  const int64_t per_head = std::min({problem.dim("Lk"), problem.dim("D"), problem.dim("Dv")});
  return static_cast<double>(
      std::max<int64_t>(problem.dim("B") * problem.dim("Hkv") * per_head, 1));
}

}  // namespace

void add_quantized_softmax(const Problem& problem, const Precision& precision,
                           const InputExtents& extents, Allowances& allowances) {
  const QuantizedModel model(problem, precision, extents);
  if (model.changes_nothing()) {
    return;
  }
  if (has_no_model(problem)) {
    for (auto& [name, allowance] : allowances.outputs) {
      for (double& budget : allowance.budget) {
        budget += kAnyNumber;
      }
    }
    return;
  }
  std::optional<Allowances> without_sinks;
  if (problem.find("sinks") != nullptr && !problem.params.flag("lse_sinks")) {
    Problem alone = problem;
    alone.inputs.erase("sinks");
    add_quantized_softmax(alone, precision, extents, without_sinks.emplace(allowances));
  }
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    for (int64_t head = 0; head < problem.dim("Hkv"); ++head) {
      add_key_head(model, b, head, allowances);
    }
  }
  if (without_sinks) {
    allowances.outputs.at("lse") = std::move(without_sinks->outputs.at("lse"));
  }
  for (auto& [name, allowance] : allowances.outputs) {
    allowance.may_lean = true;
    if (!model.k.empty() || !model.v.empty()) {
      allowance.independent_rows = independent_rows(problem);
    }
  }
  for (const InputGrids* input : {&model.q, &model.k, &model.v}) {
    allowances.out_of_range = allowances.out_of_range ? allowances.out_of_range : input->overflow();
  }
}

Overshoot::Overshoot(const Problem& call, const Precision& precision) {
  if (!precision.quantization.any() || call.variant->name != "softmax") {
    return;
  }
  const InputGrids values(call, precision, InputExtents(call), "v");
  const WeightGrid weights(call, precision);
  const double in_tiles = precision.quantization.weights.contains(DType::f16) ? kF16TileUnit : 0;
  unit = (1 + weights.unit + in_tiles) * (1 + values.unit()) - 1;
  per_key = weights.floor;
  absolute = 2 * values.floor();
  loses_weight = weights.unit > 0;
}

double Overshoot::relative(double keys) const {
  // No weight is rounded to more than twice its size.
  return unit + (1 + unit) * std::min(keys * per_key, 1.0);
}

}  // namespace attncheck::reference
