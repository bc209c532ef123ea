#include "reference/quantized/grids.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/stored/codes.h"
#include "reference/budgets/error_model.h"

namespace attncheck::reference {
namespace {

struct FloatGrid {
  double unit;
  double half_step;  // among the subnormals
  double largest;
};

FloatGrid float_grid(DType grid) {
  if (!is_fp8(grid)) {
    const Format format = format_of(grid);
    return {format.unit, one_underflow(format), format.largest};
  }
  const CodeGrid& codes = fp8_codes(grid);
  return {codes.step_at(1) / 2, codes.step_at(0) / 2, codes.largest};
}

// int8 and q8_0 take a block's largest size to this.
constexpr double kIntegerSteps = kInt8Codes.largest;

Grids grids_for(const Problem& problem, const Quantization& allowed, const std::string& input) {
  const DType stored = problem.stored_type(input);
  // It was quantized before the call, and the reference starts from the result.
  if (is_quantized(stored)) {
    return {};
  }
  Grids grids = input == "q" ? allowed.q : input == "k" ? allowed.k : allowed.v;
  if (input == "q" && allowed.q_follows_k) {
    grids.merge(ggml_query_grids(problem.stored_type("k")));
  }
  // With a descale, its values are no longer numbers of its type.
  if (problem.input(input).dtype() == stored) {
    grids.erase(stored);
  }
  return grids;
}

// Both factors of an fp8 product usually have one type.
Grids weight_grids(const Problem& problem, const Quantization& allowed) {
  Grids grids = allowed.weights;
  const DType v = problem.stored_type("v");
  if (has_fp8(grids) && (v == DType::e5m2 || v == DType::e5m2fnuz)) {
    grids.insert(DType::e5m2);
  }
  return grids;
}

// The bits of a positive number grow by 2^52 with each binade, and evenly within it.
double steps_on_float_grid(double value, double unit) {
  const auto bits = static_cast<double>(std::bit_cast<int64_t>(std::abs(value)));
  return std::copysign(bits * 0x1p-52 / (2 * unit), value);
}

}  // namespace

double Rounding::sample(int index) const {
  // The grids are shifted evenly, so that each element meets the whole range of errors. They also
  // differ in their steps, as those of smaller blocks do, so that no two values always err alike.
  constexpr double kStretch = 0.0137;
  const double place = std::abs(steps) * (1 + kStretch * index) + (index + 0.5) / kSamples;
  const double sawtooth = 2 * (place - static_cast<double>(static_cast<int64_t>(place))) - 1;
  return (steps < 0 ? -sawtooth : sawtooth) * std::sqrt(3 * variance);
}

void Rounding::widen(const Rounding& other) {
  bound = std::max(bound, other.bound);
  if (other.variance > variance) {
    variance = other.variance;
    steps = other.steps;
  }
}

InputGrids::InputGrids(const Problem& problem, const Precision& precision,
                       const InputExtents& extents, const std::string& input)
    : input_(input), grids_(grids_for(problem, precision.quantization, input)) {
  may_be_fp8_ = is_fp8(problem.stored_type(input)) || has_fp8(grids_);
  if (grids_.empty()) {
    return;
  }
  extent_ = extents.of(input);
  for (const DType grid : grids_) {
    if (grid != DType::i8 && grid != DType::q8_0) {
      add_float(grid, precision);
    }
  }
  // A block's scale may be kept in f16. Eager code also rounds it, and the quotient, to its type.
  const FloatGrid f16 = float_grid(DType::f16);
  integer_unit_ = f16.unit + 2 * precision[Role::intermediate].unit;
  if (has(DType::q8_0)) {
    integer_floor_ = kIntegerSteps * f16.half_step;
    range_.name = "q8_0";
    range_.largest = std::min(range_.largest, kIntegerSteps * f16.largest);
  }
  // q may be scaled before it is rounded.
  const double scale = std::abs(problem.params.real("scale"));
  if (input == "q" && scale > 0 && scale < 1 && !has_fp8(grids_)) {
    floor_ /= scale;
    integer_floor_ /= scale;
  }
}

void InputGrids::add_float(DType grid, const Precision& precision) {
  const FloatGrid format = float_grid(grid);
  const bool is_cast = !is_fp8(grid) || precision.quantization.unscaled;
  if (is_cast && format.largest < range_.largest) {
    range_.name = name_of(grid);
    range_.largest = format.largest;
  }
  double floor = is_cast ? format.half_step : 0;
  if (is_fp8(grid)) {
    // A scale that is a power of two leaves up to half of the range unused.
    floor = std::max(floor, format.half_step * extent_.largest / (format.largest / 2));
    scale_unit_ = format_of(precision.storage).unit + precision[Role::intermediate].unit;
  }
  floor_ = std::max(floor_, floor);
  least_exact_ = std::max(least_exact_, floor / format.unit);
  unit_ = std::max(unit_, format.unit);
}

Rounding InputGrids::as_float(double value) const {
  const double size = std::abs(value);
  if (unit_ == 0 || size == 0) {
    return {};
  }
  const bool is_exact = extent_.powers_of_two && scale_unit_ > 0 && size >= least_exact_;
  const double relative = (is_exact ? scale_unit_ : unit()) * size;
  const double underflow = is_exact ? 0 : std::min(size, floor_);
  return {std::max(relative, underflow + scale_unit_ * size),
          std::max(rounding_variance(relative), std::min(square(underflow), square(floor_) / 3)),
          steps_on_float_grid(value, unit_)};
}

Rounding InputGrids::as_integer(double value, double largest, double slack) const {
  const double size = std::abs(value) + slack;
  const double step = (largest + slack) / kIntegerSteps;
  if (size == 0) {
    return {};
  }
  // 0 is on the grid, and so is the largest element of any smaller block that holds this one.
  const double nearest = std::min({step / 2, size, largest - std::abs(value) + 2 * slack});
  const double of_scale = integer_unit_ * size + std::min(size + nearest, integer_floor_);
  return {nearest + of_scale,
          std::min(square(step) / 12, square(nearest)) + rounding_variance(of_scale), value / step};
}

std::optional<std::string> InputGrids::overflow() const {
  return overflow_message(input_.c_str(), extent_.largest, range_);
}

WeightGrid::WeightGrid(const Problem& problem, const Precision& precision) {
  const Quantization& allowed = precision.quantization;
  for (const DType grid : weight_grids(problem, allowed)) {
    const FloatGrid format = float_grid(grid);
    const double prescale = attncheck::is_fp8(grid) ? allowed.prescale : 1;
    int exponent = 0;
    const double steps = std::frexp(prescale, &exponent) / format.unit;
    unit = std::max(unit, format.unit);
    floor = std::max(floor, format.half_step / prescale);
    holds_one = holds_one && steps == std::floor(steps);
    is_fp8 = is_fp8 || attncheck::is_fp8(grid);
  }
  is_normalized = allowed.normalized;
  holds_one = holds_one && !is_normalized;
}

}  // namespace attncheck::reference
