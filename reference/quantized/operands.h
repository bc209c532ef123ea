// The errors that quantizing leaves in one head's queries, keys and values.
#pragma once

#include <array>
#include <vector>

#include "reference/budgets/error_model.h"
#include "reference/quantized/grids.h"

namespace attncheck::reference {

// A contract's quantization, applied to one problem.
struct QuantizedModel {
  QuantizedModel(const Problem& plain, const Precision& precision, const InputExtents& extents);

  const Problem& problem;
  const Quantization& allowed;
  ErrorModel plain_model;
  InputGrids q;
  InputGrids k;
  InputGrids v;
  WeightGrid weights;
  Fp8Sums score_sums;
  Fp8Sums value_sums;
  double storage_unit;
  std::vector<double> packed_key_means;

  bool moves_scores() const { return !q.empty() || !k.empty() || score_sums != Fp8Sums::f32; }
  bool changes_nothing() const { return !moves_scores() && v.empty() && weights.unit == 0; }
};

// Row-major matrices with a row for each key, of one head.
struct QuantizedKeys {
  QuantizedKeys(const QuantizedModel& model, int64_t b, int64_t head);

  int64_t count;
  std::vector<double> k;
  // Of what the kernel multiplies, which may be rounded and may have lost its mean.
  std::vector<double> k_sizes;
  std::vector<double> k_squares;
  // These three are empty if k is not rounded.
  std::vector<double> k_bounds;
  std::vector<double> k_variances;
  std::array<std::vector<double>, kSamples> k_samples;
  std::vector<double> mean_sizes;  // of each channel, if the kernel subtracts its mean

  std::vector<double> v;
  std::vector<double> v_sizes;
  std::vector<double> v_squares;
  // Empty if v is not rounded.
  std::vector<double> v_bounds;
  std::vector<double> v_variances;
  std::vector<double> value_means;
  // For each channel, the most values other than 0 that one short accumulator meets.
  std::vector<double> nonzero_values;
  double largest_value = 0;

 private:
  void round_keys(const QuantizedModel& model, int64_t b, int64_t head);
  void round_values(const QuantizedModel& model);
};

// [count, D]: the roundings of some rows of one head of q, before the scale.
std::vector<Rounding> query_roundings(const QuantizedModel& model, int64_t b, int64_t head,
                                      int64_t first, int64_t count);

}  // namespace attncheck::reference
