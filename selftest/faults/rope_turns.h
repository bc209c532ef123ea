// What each token of a `rope` case is turned by: frequencies, positions and tables.
#pragma once

#include <span>
#include <vector>

#include "core/problem.h"
#include "selftest/faults/matrix.h"
#include "selftest/faults/rope.h"

namespace attncheck::faults {

class Turns {
 public:
  Turns(const Problem& problem, const Quirks& quirks);

  // `row` counts the tokens of all batch items and heads.
  void rotate_row(std::span<float> token, int64_t row) const;

  RopeOptions options;
  int64_t offset;
  float gain;

 private:
  int64_t position(int64_t axis, int64_t item, int64_t token) const;
  Turn table_entry(int64_t item, int64_t token, int64_t pair, int64_t channel) const;

  const Problem& problem_;
  const Quirks& quirks_;
  int64_t batch_ = problem_.dim("B");
  int64_t heads_ = problem_.dim("H");
  int64_t length_ = problem_.dim("L");
  std::vector<double> positions_;
  std::vector<int64_t> axes_;
  std::vector<double> frequencies_;
  // Empty without tables.
  Shape table_shape_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
};

}  // namespace attncheck::faults
