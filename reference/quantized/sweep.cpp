#include "reference/quantized/sweep.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

using fast::Into;

constexpr int64_t kKeysPerTile = 64;

// Large enough to make any budget say nothing, and small enough to be squared and summed.
constexpr double kHopeless = 1e30;

float held(double error) {
  return static_cast<float>(std::clamp(error, -kHopeless, kHopeless));
}

// At least expm1(x)/x, up to 1.
double curve_of_exp(double x) {
  return 1 + x * (0.5 + x * 0.22);
}

// exp(log_p)·expm1(x), also where the weight itself is 0 in f64.
double weight_gain(double p, double log_p, double x) {
  return x <= 1 ? p * x * curve_of_exp(x) : std::min(std::exp(log_p + x), kHopeless);
}

fast::Strided key_rows(const std::vector<double>& matrix, int64_t columns, int64_t first,
                       int64_t count) {
  return {matrix.data() + first * columns, count, columns, columns, 1};
}

}  // namespace

// Panels over one tile of keys.
struct QuantizedSweep::Tiles {
  explicit Tiles(int64_t width) : zeros(kKeysPerTile * width) {}

  std::vector<double> zeros;
  std::vector<double> raw = zeros;
  std::vector<double> sizes = zeros;
  std::vector<double> bounds = zeros;
  std::vector<double> variances = zeros;
  std::vector<double> moved = zeros;
  std::vector<double> spread = zeros;
  std::vector<double> weight_errors = zeros;
  std::vector<double> weight_variances = zeros;
  std::vector<double> squares = zeros;
};

QuantizedSweep::QuantizedSweep(const QuantizedModel& model, const QuantizedKeys& keys,
                               const std::vector<PanelQuery>& queries)
    : model_(model),
      keys_(keys),
      queries_(queries),
      lanes_(std::ssize(queries)),
      width_(fast::panel_width_for(lanes_)),
      d_(model.problem.dim("D")),
      dv_(model.problem.dim("Dv")),
      first_key_(keys.count),
      end_key_(0),
      softcap_(model.problem.params.real("softcap")),
      plain_(score_errors(model.problem, model.plain_model)),
      rivals_(lanes_),
      rows_(lanes_) {
  for (const PanelQuery& query : queries) {
    first_key_ = std::min(first_key_, query.rows->first_visible(query.index));
    end_key_ = std::max(end_key_, query.rows->end_visible(query.index));
  }
  end_key_ = std::max(end_key_, first_key_);
  load_queries();
  scores_.assign(span() * width_, -INFINITY);
  weights_.resize(scores_.size());
  errors_.resize(scores_.size());
  const std::vector<double> zeros(dv_ * width_);
  channels_ = {zeros, zeros, zeros, zeros, {}, zeros, zeros, zeros, zeros};
  channels_.patterns.fill(zeros);

  Tiles tiles(width_);
  for (int64_t first = first_key_; first < end_key_; first += kKeysPerTile) {
    score_tile(first, std::min(kKeysPerTile, end_key_ - first), tiles);
  }
  for (int64_t lane = 0; lane < lanes_; ++lane) {
    finish_scores(lane);
  }
  for (int64_t first = first_key_; first < end_key_; first += kKeysPerTile) {
    weigh_tile(first, std::min(kKeysPerTile, end_key_ - first), tiles);
  }
}

void QuantizedSweep::load_queries() {
  const double scale = model_.problem.params.real("scale");
  q_.resize(d_ * width_);
  q_sizes_ = q_squares_ = q_bounds_ = q_variances_ = q_;
  q_samples_.fill(std::vector<double>((d_ / kSamples + 1) * width_));
  nonzero_channels_.resize(lanes_);
  for (int64_t lane = 0; lane < lanes_; ++lane) {
    for (int64_t c = 0; c < d_; ++c) {
      const Rounding& rounding = queries_[lane].roundings[c];
      const int64_t at = c * width_ + lane;
      q_[at] = scale * queries_[lane].q[c];
      q_sizes_[at] = std::abs(q_[at]);
      q_squares_[at] = square(q_[at]);
      q_bounds_[at] = std::abs(scale) * rounding.bound;
      q_variances_[at] = square(scale) * rounding.variance;
      q_samples_[c % kSamples][c / kSamples * width_ + lane] =
          std::copysign(std::sqrt(q_variances_[at]), rounding.sample(0));
      nonzero_channels_[lane] += q_[at] != 0 ? 1 : 0;
      // The product may be of the rounded q, and may be stored in the storage type.
      rows_[lane].of_mean +=
          keys_.mean_sizes.empty()
              ? 0
              : (q_bounds_[at] + model_.storage_unit * q_sizes_[at]) * keys_.mean_sizes[c];
    }
  }
}

void QuantizedSweep::score_tile(int64_t first, int64_t count, Tiles& tiles) {
  const auto multiply = [&](const std::vector<double>& of_keys, const std::vector<double>& panel,
                            std::vector<double>& tile, Into into) {
    fast::multiply_panel(key_rows(of_keys, d_, first, count), panel.data(), width_, tile.data(),
                         into);
  };
  multiply(keys_.k, q_, tiles.raw, Into::overwrite);
  multiply(keys_.k_sizes, q_sizes_, tiles.sizes, Into::overwrite);
  if (!model_.q.empty()) {
    multiply(keys_.k_sizes, q_bounds_, tiles.bounds, Into::overwrite);
    multiply(keys_.k_squares, q_variances_, tiles.variances, Into::overwrite);
  }
  if (!model_.k.empty()) {
    const Into into = model_.q.empty() ? Into::overwrite : Into::add;
    multiply(keys_.k_bounds, q_sizes_, tiles.bounds, into);
    multiply(keys_.k_variances, q_squares_, tiles.variances, into);
  }
  for (int64_t lane = 0; lane < lanes_; ++lane) {
    const QueryRows& rows = *queries_[lane].rows;
    const int64_t i = queries_[lane].index;
    const bool has_offsets = rows.has_offsets();
    for (int64_t key = first; key < first + count; ++key) {
      if (!rows.sees(i, key)) {
        continue;
      }
      const int64_t at = (key - first) * width_ + lane;
      const double raw = tiles.raw[at];
      const double offset = has_offsets ? rows.offset(i, key) : 0;
      const double capped = softcap_ > 0 ? softcap_ * std::tanh(raw / softcap_) : raw;
      const double score = capped + (std::isfinite(offset) ? offset : 0);
      note_score(lane, key, score, error_of(lane, raw, score, tiles, at));
    }
  }
}

QuantizedSweep::ScoreError QuantizedSweep::error_of(int64_t lane, double raw, double score,
                                                    const Tiles& tiles, int64_t at) const {
  const double size = tiles.sizes[at];
  double bound = tiles.bounds[at];
  double variance = tiles.variances[at];
  double pull = 0;
  if (model_.score_sums != Fp8Sums::f32 && size > 0) {
    const double products = model_.score_sums == Fp8Sums::flushed
                                ? std::min<double>(nonzero_channels_[lane], kProductsPerFlush)
                                : nonzero_channels_[lane];
    // A step cuts each product, and the sum before and after.
    const double steps = std::min(products, std::ceil(static_cast<double>(d_) / kProductsPerStep));
    bound += (products + 2 * steps) * kShortUnit * (size + bound);
    // A partial sum of random signs stays within about three roots of its terms' squares.
    const double cut = kShortUnit * std::min(size, std::abs(raw) + 3 * size / std::sqrt(products));
    // Each product loses half a cut, and the losses cancel as far as the products do.
    pull = -products * cut / 2 * raw / size;
    variance += (products + 2 * steps) * square(cut) / 3 + square(pull);
  }
  double slope = 1;
  if (softcap_ > 0) {
    // What is added back for the mean has to go in before the cap.
    bound += rows_[lane].of_mean;
    variance += rounding_variance(rows_[lane].of_mean);
    slope = 1 - square(std::tanh(std::max(std::abs(raw) - bound, 0.0) / softcap_));
    bound = std::min(slope * bound, 2 * softcap_);
  }
  const double per_score = 2 * plain_.plain + 3 * plain_.stored + plain_.tanh;
  const double others = plain_.per_size * size + plain_.exp +
                        per_score * (std::abs(raw) + std::abs(score) + queries_[lane].rows->base);
  return {held(bound), held(slope * std::sqrt(variance)), held(slope), held(pull),
          held(bound + others)};
}

void QuantizedSweep::note_score(int64_t lane, int64_t key, double score, const ScoreError& error) {
  RowSums& row = rows_[lane];
  Rivals& rivals = rivals_[lane];
  scores_[place_of(key, lane)] = score;
  errors_[place_of(key, lane)] = error;
  row.keys += 1;
  if (score > row.top) {
    row.top = score;
    row.top_key = key;
  }
  const double highest = score + error.reach;
  rivals.second = std::max(rivals.second, std::min(rivals.first, highest));
  if (highest > rivals.first) {
    rivals.first = highest;
    rivals.first_key = key;
  }
}

void QuantizedSweep::finish_scores(int64_t lane) {
  RowSums& row = rows_[lane];
  Rivals& rivals = rivals_[lane];
  if (row.keys == 0) {
    return;
  }
  // A kernel may start its running maximum at the sink.
  const double sink = queries_[lane].rows->sink;
  rivals.first = std::max(rivals.first, sink);
  rivals.second = std::max(rivals.second, sink);
  if (sink > row.top) {
    row.top = sink;
    row.top_key = -1;
  } else {
    rivals.top_bound = errors_[place_of(row.top_key, lane)].bound;
    rivals.top_reach = errors_[place_of(row.top_key, lane)].reach;
    row.top_is_sure = rivals.first_key == row.top_key && rivals.second < row.top - rivals.top_reach;
  }
  // Subnormal arithmetic is a hundred times slower, and squares of weights must stay clear of it.
  constexpr double kFaintest = -200;
  row.total = row.sink_weight = std::exp(sink - row.top);
  for (int64_t at = lane; at < std::ssize(scores_); at += width_) {
    const double gap = scores_[at] - row.top;
    row.total += weights_[at] = gap > kFaintest ? std::exp(gap) : 0;
  }
  row.sink_weight /= row.total;
  row.rest = row.top_key < 0 ? 0 : std::exp(std::min(sink - row.top + rivals.top_reach, 0.0));
}

void QuantizedSweep::weigh_tile(int64_t first, int64_t count, Tiles& tiles) {
  for (auto* tile : {&tiles.moved, &tiles.spread, &tiles.weight_errors, &tiles.weight_variances,
                     &tiles.squares}) {
    *tile = tiles.zeros;
  }
  double* weights = &weights_[place_of(first, 0)];
  const bool moves_scores = model_.moves_scores();
  for (int64_t lane = 0; lane < lanes_; ++lane) {
    const double per_total = 1 / rows_[lane].total;
    for (int64_t key = first; key < first + count; ++key) {
      if (scores_[place_of(key, lane)] == -INFINITY) {
        continue;
      }
      const int64_t at = (key - first) * width_ + lane;
      weights[at] *= per_total;
      tiles.squares[at] = square(weights[at]);
      if (moves_scores) {
        move_weight(lane, key, tiles, at);
      }
      if (model_.weights.unit > 0) {
        round_weight(lane, key, tiles, at);
      }
    }
  }
  const auto add = [&](const std::vector<double>& of_values, const double* tile,
                       std::vector<double>& sums) {
    fast::multiply_panel(key_rows(of_values, dv_, first, count).transposed(), tile, width_,
                         sums.data(), Into::add);
  };
  add(keys_.v, weights, channels_.out);
  if (model_.weights.unit > 0) {
    add(keys_.v_sizes, tiles.weight_errors.data(), channels_.weight_errors);
    add(keys_.v_squares, tiles.weight_variances.data(), channels_.weight_variance);
  }
  if (!model_.v.empty()) {
    add(keys_.v_bounds, weights, channels_.value_errors);
    add(keys_.v_variances, tiles.squares.data(), channels_.value_variance);
  }
  if (moves_scores) {
    add(keys_.v_sizes, tiles.moved.data(), channels_.moved);
    add(keys_.v, tiles.spread.data(), channels_.spread_values);
    add(keys_.v_squares, tiles.spread.data(), channels_.spread_squares);
    add_patterns(first, count, tiles);
  }
}

void QuantizedSweep::move_weight(int64_t lane, int64_t key, Tiles& tiles, int64_t at) {
  RowSums& row = rows_[lane];
  const ScoreError& error = errors_[place_of(key, lane)];
  const double p = weights_[place_of(key, lane)];
  // exp(gap) is at least p.
  const double gap = scores_[place_of(key, lane)] - row.top;
  const double log_p = error.bound > 1 && p > 0 ? std::log(p) : gap;
  const double likely = std::min<double>(error.bound, kDeviations * error.sigma);
  const double gain = weight_gain(p, log_p, error.bound);
  const double likely_gain = weight_gain(p, log_p, likely);
  const double spread = likely > 0 ? likely_gain / likely * error.sigma : 0;
  row.largest_delta = std::max<double>(row.largest_delta, error.bound);
  row.mean_delta += p * error.bound;
  row.mean_sigma += p * error.sigma;
  row.mean_variance += p * square(error.sigma);
  row.linear_squares += square(p * error.sigma);
  if (key == row.top_key) {
    row.top_error = gain;
    row.top_spread = spread;
    return;
  }
  if (row.rest < 1) {
    row.rest += std::exp(std::min(gap + error.reach + rivals_[lane].top_reach, 0.0));
  }
  row.errors += tiles.moved[at] = gain;
  row.likely_errors += likely_gain;
  row.spread_squares += tiles.spread[at] = square(spread);
}

void QuantizedSweep::round_weight(int64_t lane, int64_t key, Tiles& tiles, int64_t at) {
  RowSums& row = rows_[lane];
  const Rivals& rivals = rivals_[lane];
  const WeightGrid& grid = model_.weights;
  const double p = weights_[place_of(key, lane)];
  // 1 is on the grid, so a weight is rounded by no more than its distance from the running maximum.
  const double lowest = scores_[place_of(key, lane)] - errors_[place_of(key, lane)].reach;
  const double distance = (key == rivals.first_key ? rivals.second : rivals.first) - lowest;
  const double relative = grid.holds_one && distance < grid.unit / 2
                              ? std::max(distance, 0.0) * curve_of_exp(grid.unit)
                              : grid.unit;
  // The top key's error moves the maximum, and with it the floor.
  const double top_weight = std::min(1.0, 1 / row.total + row.top_error + row.errors);
  const double floor = grid.floor * (grid.is_normalized ? 1 : top_weight);
  const double underflow = relative < grid.unit ? 0 : std::min(p + tiles.moved[at], floor);
  const double usual_floor = grid.floor * (grid.is_normalized ? 1 : 1 / row.total);
  const double usual_underflow = relative < grid.unit ? 0 : std::min(p, usual_floor);
  const bool underflows = usual_underflow > relative * p;
  row.weight_errors += tiles.weight_errors[at] = std::max(relative * p, underflow);
  row.rounded_share += relative * p;
  row.underflow_bias += underflows ? usual_underflow : 0;
  tiles.weight_variances[at] =
      underflows ? square(usual_underflow) : rounding_variance(relative * p);
}

void QuantizedSweep::add_patterns(int64_t first, int64_t count, Tiles& tiles) {
  std::vector<double>& pattern = tiles.raw;
  for (int index = 0; index < kScorePatterns; ++index) {
    const bool is_pull = index == kSamples;
    if (is_pull ? model_.score_sums == Fp8Sums::f32 : model_.q.empty() && model_.k.empty()) {
      continue;
    }
    pattern = tiles.zeros;
    if (!is_pull && !model_.k.empty()) {
      fast::multiply_panel(key_rows(keys_.k_samples[index], d_, first, count), q_.data(), width_,
                           pattern.data(), Into::add);
      // Each sample rounds all of k, and their squares are summed.
      const double share = 1 / std::sqrt(kSamples);
      std::ranges::transform(pattern, pattern.begin(), [=](double x) { return share * x; });
    }
    if (!is_pull && !model_.q.empty() && index < d_) {
      const fast::Strided channels{&keys_.k[first * d_ + index], count,
                                   (d_ - index + kSamples - 1) / kSamples, d_, kSamples};
      fast::multiply_panel(channels, q_samples_[index].data(), width_, pattern.data(), Into::add);
    }
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      double sum = 0;
      for (int64_t at = lane; at < count * width_; at += width_) {
        const int64_t place = place_of(first, 0) + at;
        const ScoreError& error = errors_[place];
        sum += pattern[at] = weights_[place] * error.slope * (is_pull ? error.pull : pattern[at]);
      }
      rows_[lane].patterns[index] += sum;
    }
    fast::multiply_panel(key_rows(keys_.v, dv_, first, count).transposed(), pattern.data(), width_,
                         channels_.patterns[index].data(), Into::add);
  }
}

std::vector<double> QuantizedSweep::longest_runs() const {
  std::vector<double> sums(dv_ * width_);
  std::vector<double> lowest = sums;
  std::vector<double> highest = sums;
  for (int64_t key = first_key_; key < end_key_; ++key) {
    const double* weights = &weights_[place_of(key, 0)];
    for (int64_t c = 0; c < dv_; ++c) {
      const double value = keys_.v[key * dv_ + c];
      // A positive value can raise only the highest, and a negative one lower only the lowest.
      double* sum = &sums[c * width_];
      double* extreme = value > 0 ? &highest[c * width_] : &lowest[c * width_];
      const double sign = value > 0 ? 1 : -1;
      for (int64_t lane = 0; value != 0 && lane < width_; ++lane) {
        sum[lane] += weights[lane] * value;
        const double size = sign * sum[lane];
        extreme[lane] = size > extreme[lane] ? size : extreme[lane];
      }
    }
  }
  std::ranges::transform(highest, lowest, sums.begin(), std::plus());
  return sums;
}

std::vector<double> QuantizedSweep::truncated_products(const std::vector<double>& cuts) const {
  std::vector<double> positive(dv_ * width_);
  std::vector<double> negative = positive;
  for (int64_t key = first_key_; key < end_key_; ++key) {
    const double* weights = &weights_[place_of(key, 0)];
    for (int64_t c = 0; c < dv_; ++c) {
      const double value = keys_.v[key * dv_ + c];
      const double* cut = &cuts[c * width_];
      double* sum = value > 0 ? &positive[c * width_] : &negative[c * width_];
      for (int64_t lane = 0; value != 0 && lane < width_; ++lane) {
        const double product = weights[lane] * std::abs(value);
        sum[lane] += product < cut[lane] ? product : cut[lane];
      }
    }
  }
  std::ranges::transform(positive, negative, positive.begin(), std::ranges::max);
  return positive;
}

}  // namespace attncheck::reference
