// What a kernel's own quantizing can do to one element of an input, or to one weight.
#pragma once

#include <optional>
#include <string>

#include "core/contract.h"
#include "core/problem.h"
#include "reference/quantized/extents.h"

namespace attncheck::reference {

// How many roundings are sampled, to find the errors that add up from key to key. A prime, so that
// channels a power of two apart, which often look alike, fall into different samples.
inline constexpr int kSamples = 5;

struct Rounding {
  double bound = 0;
  double variance = 0;
  double steps = 0;  // the element, in steps of its grid

  // Its error on one of kSamples grids. Equal elements get equal errors, and near ones near errors.
  double sample(int index) const;
  // Makes it cover another way to round the element.
  void widen(const Rounding& other);
};

// How the contract lets one input be rounded.
class InputGrids {
 public:
  InputGrids(const Problem& problem, const Precision& precision, const InputExtents& extents,
             const std::string& input);

  bool empty() const { return grids_.empty(); }
  bool has(DType grid) const { return grids_.contains(grid); }
  // Whether it may go into a product as fp8, rounded here or before the call.
  bool may_be_fp8() const { return may_be_fp8_; }

  // In the whole call.
  double largest() const { return extent_.largest; }

  // On any of the floating grids.
  Rounding as_float(double value) const;
  // On int8 or q8_0, in a block whose largest size is at most `largest`. The value may be off by
  // `slack` beforehand, in a way that does no harm.
  Rounding as_integer(double value, double largest, double slack = 0) const;

  // On the floating grids, an error is at most unit()·|value| + floor().
  double unit() const { return unit_ + scale_unit_; }
  double floor() const { return floor_; }

  std::optional<std::string> overflow() const;

 private:
  void add_float(DType grid, const Precision& precision);

  std::string input_;
  Grids grids_;
  Extent extent_;
  bool may_be_fp8_ = false;
  double unit_ = 0;
  double scale_unit_ = 0;
  double floor_ = 0;
  double least_exact_ = 0;  // below this, even a power of two may underflow
  double integer_unit_ = 0;
  double integer_floor_ = 0;
  Format range_ = format_of(DType::f64);
};

// How the contract lets the weights be rounded, each relative to the row's largest.
struct WeightGrid {
  WeightGrid(const Problem& problem, const Precision& precision);

  double unit = 0;
  double floor = 0;       // the largest error of a faint weight
  bool holds_one = true;  // so the weight of the top score is exact
  bool is_fp8 = false;
  bool is_normalized = false;  // `floor` is then relative to the row's sum
};

}  // namespace attncheck::reference
