// Counting coincidences between two sequences at every distance, by Fourier transform.
#pragma once

#include <complex>
#include <memory>
#include <vector>

namespace attncheck {

class Correlation {
 public:
  // Of zeros and ones, and not empty.
  explicit Correlation(std::vector<double> first);

  // For a sequence as long as the first, n: element d + n − 1 is Σ first[i]·second[i + d].
  std::vector<double> operator()(std::vector<double> second) const;

 private:
  struct Transform;

  size_t size_;
  size_t padded_;
  std::shared_ptr<Transform> transform_;
  std::vector<std::complex<double>> spectrum_;
};

}  // namespace attncheck
