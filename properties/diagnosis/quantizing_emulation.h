// A few rows of one head of softmax, worked out as a kernel that quantizes inside would.
#pragma once

#include <optional>
#include <vector>

#include "properties/diagnosis/evidence.h"

namespace attncheck {

struct InputHabit {
  // The elements that share a scale.
  enum class Group { tensor, head, rows, channel, q8_block };
  // How the scale follows from the group's largest size.
  enum class Scale { exact, in_storage_type, power_of_two, none };

  DType grid;
  Group group = Group::tensor;
  Scale scale = Scale::exact;
  int64_t rows = 1;  // of Group::rows
  bool smoothed = false;
};

struct WeightHabit {
  // Whose maximum a tile's weights are relative to: its own and that of the earlier tiles, its own
  // and that of the later ones, or only its own, as in a split.
  enum class Order { forward, backward, apart };

  DType grid = DType::e4m3;
  double prescale = 256;
  int64_t tile = Quantization::kWholeTensor;
  Order order = Order::forward;
  bool normalized = false;
  bool rounded_sum = false;
  Fp8Sums sums = Fp8Sums::f32;
};

using Values = std::vector<double>;

// The rows around the worst element of a failed result.
class EmulatedRows {
 public:
  EmulatedRows(const Evidence& evidence, const Contract& contract);

  const Problem& problem() const { return problem_; }

  // Row-major: the queries of these rows, or all of their head's keys or values.
  Values input(const std::string& name, const std::optional<InputHabit>& habit) const;
  // [rows, Lk], with −inf for a hidden key.
  Values scores(const Values& q, const Values& k) const;

  // The squared error that is left of the result if it was meant to follow from these.
  double residual(const Values& scores, const Values& v,
                  const std::optional<WeightHabit>& habit) const;
  // Equal errors may all be one rounding.
  double distinct_errors() const { return distinct_errors_; }

 private:
  Values offsets_of(int64_t query) const;
  Values out(const Values& scores, const Values& v, const std::optional<WeightHabit>& habit) const;

  const Problem& problem_;
  int64_t b_;
  int64_t head_;
  Range rows_;
  std::map<std::string, Values> heads_;
  std::map<std::string, double> largest_;
  Values offsets_;
  // The result, less what this emulation gets wrong without any rounding.
  Values wanted_;
  Values per_size_;  // of each row
  double distinct_errors_ = 0;
};

}  // namespace attncheck
