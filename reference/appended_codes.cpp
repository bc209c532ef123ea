#include "reference/appended_codes.h"

#include <cmath>

#include "core/stored/formats.h"
#include "core/stored/names.h"

namespace attncheck::reference {
namespace {

// A reciprocal and a product err by 2^-24 each, and a GPU's fast division by two units in the last
// place, which is this much.
constexpr double kQuotientError = 0x1p-22;

class PoolRounding {
 public:
  PoolRounding(const Problem& problem, const std::string& tokens)
      : type_(problem.input(tokens + "_cache").dtype()), grid_(*stored_format(type_).grid) {
    if (const Tensor* descale = problem.find(descale_of(tokens))) {
      descale_ = descale->values()[0];
    }
    // A power of two divides exactly, so its ties go to even. But C's roundf, which is as usual for
    // int8 as rintf, takes them away from 0.
    int exponent = 0;
    const bool is_exact = std::frexp(descale_, &exponent) == 0.5 &&
                          problem.input(tokens).dtype() != DType::f64 && type_ != DType::i8;
    error_ = is_exact ? 0 : kQuotientError;
  }

  double code_for(double x) const { return saturated(x / descale_); }

  // Whether a code is right, other than by having the bits of code_for(x).
  bool also_allows(double x, double code) const {
    if (std::isnan(x)) {
      return std::isnan(code) || !grid_.has_nan;
    }
    const double quotient = x / descale_;
    const double own = saturated(quotient);
    const auto is_near = [&](double factor) {
      const double other = saturated(quotient * factor);
      return code == other && std::signbit(code) == std::signbit(other);
    };
    const bool is_symmetric = type_ == DType::i8 && own == grid_.lowest && code == -grid_.largest;
    const bool stays_infinite = std::isinf(x) && code == x;
    return is_near(1 - error_) || is_near(1 + error_) || is_symmetric || stays_infinite;
  }

 private:
  double saturated(double quotient) const {
    if (std::isnan(quotient)) {
      return grid_.has_nan ? NAN : 0;
    }
    return grid_.round(std::clamp(quotient, grid_.lowest, grid_.largest));
  }

  DType type_;
  const CodeGrid& grid_;
  double descale_ = 1;
  double error_;
};

// `pool` is contiguous, and holds the answer.
void adopt_right_codes(const Problem& problem, const std::string& tokens, const Tensor& got,
                       const Tensor& pool) {
  const PoolRounding rounding(problem, tokens);
  const std::vector<double> slots = problem.input("slot_mapping").values();
  for (int64_t t = 0; t < std::ssize(slots); ++t) {
    if (slots[t] < 0) {
      continue;
    }
    const auto slot_in = [slot = static_cast<int64_t>(slots[t])](const Tensor& any) {
      return any.select(0, slot / any.dim(2)).select(1, slot % any.dim(2));
    };
    const Tensor found = slot_in(got);
    const Tensor answer = slot_in(pool);
    if (same_bits(found, answer)) {
      continue;
    }
    const std::vector<double> values = problem.input(tokens).select(0, t).values();
    const std::vector<double> codes = found.values();
    const int64_t channels = pool.dim(3);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const auto element = [&](const Tensor& rows) {
        return rows.select(0, i / channels).select(0, i % channels);
      };
      if (rounding.also_allows(values[i], codes[i])) {
        element(answer).copy_from(element(found));
      }
    }
  }
}

}  // namespace

Tensor tokens_as_stored(const Problem& problem, const std::string& tokens) {
  const DType type = problem.input(tokens + "_cache").dtype();
  if (!is_quantized(type)) {
    return problem.input(tokens);
  }
  const PoolRounding rounding(problem, tokens);
  std::vector<double> values = problem.input(tokens).values();
  for (double& value : values) {
    value = rounding.code_for(value);
  }
  return Tensor::from_values(type, problem.input(tokens).shape(), values);
}

TensorMap answers_nearest_to(const TensorMap& got, const Problem& problem, TensorMap answers) {
  for (const std::string tokens : {"k", "v"}) {
    const auto pool = answers.find(tokens + "_cache");
    if (pool != answers.end() && is_quantized(pool->second.dtype()) &&
        !same_bits(got.at(pool->first), pool->second)) {
      pool->second = pool->second.clone();
      adopt_right_codes(problem, tokens, got.at(pool->first), pool->second);
    }
  }
  return answers;
}

}  // namespace attncheck::reference
