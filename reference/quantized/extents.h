// What a kernel's own scales can depend on beyond one head of one sequence: all that its call
// holds.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/problem.h"

namespace attncheck::reference {

// Of the finite elements of a tensor.
struct Extent {
  double largest = 0;
  // Each is 0 or ± a power of two. So is the largest of any group then, and a scale that takes it
  // to an fp8 number takes the others to fp8 numbers too.
  bool powers_of_two = true;
};

Extent extent_of(const Tensor& tensor);

// Works each answer out on first use, and so is for one thread.
class InputExtents {
 public:
  explicit InputExtents(const Problem& call) : call_(call) {}

  Extent of(const std::string& input) const;

  // [Hkv, D]: the mean of the keys over all packed sequences. Empty if the call has none.
  const std::vector<double>& packed_key_means() const;

 private:
  const Problem& call_;
  mutable std::map<std::string, Extent> extents_;
  mutable std::vector<double> key_means_;
};

// The finite values of a matrix, with 0 for the others. Rows that read one of those have no budget.
std::vector<double> tame_values(const Tensor& matrix);

// Of the first rows of a row-major matrix.
std::vector<double> column_means(const std::vector<double>& matrix, int64_t rows, int64_t columns);

}  // namespace attncheck::reference
