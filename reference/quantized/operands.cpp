#include "reference/quantized/operands.h"

#include <algorithm>
#include <cmath>

namespace attncheck::reference {
namespace {

constexpr int64_t kChannelsOfQ8Block = 32;

Tensor head_matrix(const Tensor& tensor, int64_t b, int64_t head) {
  return tensor.select(0, b).select(0, head);
}

// The means that a kernel may subtract from the keys before it rounds them to int8: that of the
// keys in use, of all rows of k, or of all packed sequences.
std::vector<std::vector<double>> possible_means(const QuantizedModel& model,
                                                const std::vector<double>& k, int64_t keys,
                                                int64_t head) {
  const int64_t d = model.problem.dim("D");
  std::vector<std::vector<double>> means = {column_means(k, keys, d)};
  if (keys < model.problem.dim("Lk")) {
    means.push_back(column_means(k, model.problem.dim("Lk"), d));
  }
  if (!model.packed_key_means.empty()) {
    const auto first = model.packed_key_means.begin() + head * d;
    means.emplace_back(first, first + d);
  }
  if (model.allowed.unsmoothed) {
    means.emplace_back(d);
  }
  return means;
}

// The largest size in each block of rows, once `mean` is subtracted.
std::vector<double> block_maxima(const std::vector<double>& matrix, const std::vector<double>& mean,
                                 int64_t block_rows) {
  const int64_t rows = std::ssize(matrix) / std::ssize(mean);
  std::vector<double> maxima(rows / block_rows + 1);
  for (int64_t row = 0; row < rows; ++row) {
    double& largest = maxima[row / block_rows];
    for (size_t c = 0; c < mean.size(); ++c) {
      largest = std::max(largest, std::abs(matrix[row * mean.size() + c] - mean[c]));
    }
  }
  return maxima;
}

// A bound on the largest size in the int8 block of a row of q.
double largest_in_block(const QuantizedModel& model, int64_t b, int64_t head, int64_t row) {
  const Problem& problem = model.problem;
  if (model.allowed.block_rows == Quantization::kWholeTensor) {
    return model.q.largest();
  }
  if (problem.origins.contains("Lq")) {
    const int64_t whole_head = problem.origin("Hq").first + head;
    return extent_of(head_matrix(problem.uncut_inputs->at("q"), b, whole_head)).largest;
  }
  const int64_t first = row / model.allowed.block_rows * model.allowed.block_rows;
  const int64_t end = std::min(first + model.allowed.block_rows, problem.dim("Lq"));
  return extent_of(head_matrix(problem.input("q"), b, head).slice(0, first, end)).largest;
}

// Over every block of q8_0 that could hold a channel, so that it does not change when a copy of
// the head has its channels rotated.
double largest_near(const double* row, int64_t width, int64_t channel) {
  const int64_t reach = std::min(kChannelsOfQ8Block, width);
  double largest = 0;
  for (int64_t step = 0; step < reach; ++step) {
    const int64_t after = channel + step < width ? channel + step : channel + step - width;
    const int64_t before = channel >= step ? channel - step : channel - step + width;
    largest = std::max({largest, std::abs(row[after]), std::abs(row[before])});
  }
  return largest;
}

std::vector<double> most_nonzero(const std::vector<double>& v, int64_t columns, int64_t span) {
  std::vector<double> most(columns);
  std::vector<double> counts(columns);
  for (int64_t row = 0; row * columns < std::ssize(v); ++row) {
    for (int64_t c = 0; c < columns; ++c) {
      counts[c] += v[row * columns + c] != 0 ? 1 : 0;
      counts[c] -= row >= span && v[(row - span) * columns + c] != 0 ? 1 : 0;
      most[c] = std::max(most[c], counts[c]);
    }
  }
  return most;
}

std::vector<double> sizes_of(std::vector<double> values) {
  std::ranges::transform(values, values.begin(), [](double value) { return std::abs(value); });
  return values;
}

std::vector<double> squares_of(std::vector<double> values) {
  std::ranges::transform(values, values.begin(), square);
  return values;
}

}  // namespace

QuantizedModel::QuantizedModel(const Problem& plain, const Precision& precision,
                               const InputExtents& extents)
    : problem(plain),
      allowed(precision.quantization),
      plain_model(plain, precision),
      q(plain, precision, extents, "q"),
      k(plain, precision, extents, "k"),
      v(plain, precision, extents, "v"),
      weights(plain, precision),
      score_sums(q.may_be_fp8() && k.may_be_fp8() ? allowed.sums : Fp8Sums::f32),
      value_sums(weights.is_fp8 ? allowed.sums : Fp8Sums::f32),
      storage_unit(format_of(plain.storage).unit),
      packed_key_means(k.has(DType::i8) ? extents.packed_key_means() : std::vector<double>()) {}

QuantizedKeys::QuantizedKeys(const QuantizedModel& model, int64_t b, int64_t head) {
  const Problem& problem = model.problem;
  const Tensor* kv_len = problem.find("kv_len");
  count = kv_len ? static_cast<int64_t>(kv_len->at({b})) : problem.dim("Lk");
  k = tame_values(head_matrix(problem.input("k"), b, head).slice(0, 0, count));
  k_sizes = sizes_of(k);
  if (!model.k.empty()) {
    round_keys(model, b, head);
  }
  k_squares = squares_of(k_sizes);

  const int64_t dv = problem.dim("Dv");
  v = tame_values(head_matrix(problem.input("v"), b, head).slice(0, 0, count));
  v_sizes = sizes_of(v);
  v_squares = squares_of(v);
  value_means = column_means(v, count, dv);
  largest_value = v.empty() ? 0 : std::ranges::max(v_sizes);
  nonzero_values =
      most_nonzero(v, dv, model.value_sums == Fp8Sums::flushed ? kProductsPerFlush : count);
  if (!model.v.empty()) {
    round_values(model);
  }
}

void QuantizedKeys::round_keys(const QuantizedModel& model, int64_t b, int64_t head) {
  const int64_t d = model.problem.dim("D");
  std::vector<Rounding> roundings(k.size());
  std::ranges::transform(k, roundings.begin(), [&](double x) { return model.k.as_float(x); });
  if (model.k.has(DType::i8)) {
    // Rows that no query sees share their block's scale all the same.
    const auto all_rows = tame_values(head_matrix(model.problem.input("k"), b, head));
    mean_sizes.resize(d);
    std::ranges::fill(k_sizes, 0);
    for (const std::vector<double>& mean : possible_means(model, all_rows, count, head)) {
      std::vector<double> maxima = block_maxima(all_rows, mean, model.allowed.block_rows);
      if (model.allowed.block_rows == Quantization::kWholeTensor) {
        // Another head's mean may be as large as its keys.
        const bool is_smoothed = std::ranges::max(sizes_of(mean)) > 0;
        maxima = {model.k.largest() * (is_smoothed ? 2 : 1)};
      }
      std::ranges::transform(mean_sizes, sizes_of(mean), mean_sizes.begin(), std::ranges::max);
      // The mean and each difference may be rounded to the storage type.
      const double slack = model.storage_unit * std::ranges::max(sizes_of(mean));
      for (int64_t row = 0; row < count; ++row) {
        const double largest = maxima[row / model.allowed.block_rows];
        for (int64_t c = 0; c < d; ++c) {
          const double smoothed = k[row * d + c] - mean[c];
          Rounding rounding = model.k.as_integer(smoothed, largest, slack);
          rounding.bound += model.storage_unit * (std::abs(smoothed) + slack);
          rounding.variance += rounding_variance(model.storage_unit * smoothed);
          roundings[row * d + c].widen(rounding);
          k_sizes[row * d + c] = std::max(k_sizes[row * d + c], std::abs(smoothed));
        }
      }
    }
  }
  const bool keeps_its_mean = model.k.unit() > 0;
  k_bounds.resize(k.size());
  k_variances.resize(k.size());
  k_samples.fill(k_bounds);
  for (size_t i = 0; i < k.size(); ++i) {
    k_bounds[i] = roundings[i].bound;
    k_variances[i] = roundings[i].variance;
    k_sizes[i] = std::max(k_sizes[i], keeps_its_mean ? std::abs(k[i]) : 0) + k_bounds[i];
    for (int sample = 0; sample < kSamples; ++sample) {
      k_samples[sample][i] = roundings[i].sample(sample);
    }
  }
}

void QuantizedKeys::round_values(const QuantizedModel& model) {
  v_bounds.resize(v.size());
  v_variances.resize(v.size());
  for (size_t i = 0; i < v.size(); ++i) {
    const Rounding rounding = model.v.as_float(v[i]);
    v_bounds[i] = rounding.bound;
    v_variances[i] = rounding.variance;
  }
}

std::vector<Rounding> query_roundings(const QuantizedModel& model, int64_t b, int64_t head,
                                      int64_t first, int64_t count) {
  const int64_t d = model.problem.dim("D");
  const std::vector<double> q =
      tame_values(head_matrix(model.problem.input("q"), b, head).slice(0, first, first + count));
  std::vector<Rounding> roundings(q.size());
  double largest = 0;
  for (int64_t row = 0; row < count; ++row) {
    if (model.q.has(DType::i8) && (row == 0 || (first + row) % model.allowed.block_rows == 0)) {
      largest = largest_in_block(model, b, head, first + row);
    }
    for (int64_t c = 0; c < d; ++c) {
      const double value = q[row * d + c];
      Rounding& rounding = roundings[row * d + c] = model.q.as_float(value);
      if (model.q.has(DType::i8)) {
        rounding.widen(model.q.as_integer(value, largest));
      }
      if (model.q.has(DType::q8_0)) {
        rounding.widen(model.q.as_integer(value, largest_near(&q[row * d], d, c)));
      }
    }
  }
  return roundings;
}

}  // namespace attncheck::reference
