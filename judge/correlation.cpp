#include "judge/correlation.h"

#include <unsupported/Eigen/FFT>

#include <algorithm>
#include <bit>
#include <cmath>

namespace attncheck {

struct Correlation::Transform {
  Eigen::FFT<double> fft{{}, Eigen::FFT<double>::HalfSpectrum};

  std::vector<std::complex<double>> of(std::vector<double> values, size_t padded) {
    values.resize(padded);
    std::vector<std::complex<double>> spectrum;
    fft.fwd(spectrum, values);
    return spectrum;
  }
};

// Twice the length keeps the two ends from meeting. Eigen's real transform needs a multiple of 4.
Correlation::Correlation(std::vector<double> first)
    : size_(first.size()),
      padded_(std::max<size_t>(std::bit_ceil(2 * size_), 8)),
      transform_(std::make_shared<Transform>()),
      spectrum_(transform_->of(std::move(first), padded_)) {}

std::vector<double> Correlation::operator()(std::vector<double> second) const {
  std::vector<std::complex<double>> product = transform_->of(std::move(second), padded_);
  for (size_t i = 0; i < product.size(); ++i) {
    product[i] *= std::conj(spectrum_[i]);
  }
  std::vector<double> cyclic;
  transform_->fft.inv(cyclic, product);
  std::vector<double> counts(2 * size_ - 1);
  for (size_t i = 0; i < counts.size(); ++i) {
    counts[i] = std::abs(std::round(cyclic[(i + padded_ - (size_ - 1)) & (padded_ - 1)]));
  }
  return counts;
}

}  // namespace attncheck
