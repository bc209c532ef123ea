// Which frequency and which position each pair of RoPE's channels turns by.
#pragma once

#include <cmath>
#include <vector>

#include "core/problem.h"

namespace attncheck::reference {

// The change that `scaling` makes to the frequencies. docs/rope.md has the formulas.
class RopeScaling {
 public:
  explicit RopeScaling(const Problem& problem);

  bool changes_anything() const { return type_ != Type::none; }

  // `rounded` marks a result that a kernel holds in its accumulator's type.
  template <class T, class Rounding>
  T scaled(const T& frequency, int64_t pair, const Rounding& rounded) const {
    if (type_ == Type::none) {
      return frequency;
    }
    T slowed = rounded(T(frequency / T(type_ == Type::longrope ? listed_[pair] : factor_)));
    if (type_ == Type::linear || type_ == Type::longrope) {
      return slowed;
    }
    const T kept =
        type_ == Type::llama3 ? kept_by_turns(frequency, rounded) : kept_by_index<T>(pair, rounded);
    if (kept <= T(0) || kept >= T(1)) {
      return kept <= T(0) ? slowed : frequency;
    }
    return rounded(T(rounded(T(T(1) - kept)) * slowed + kept * frequency));
  }

  // How many roundings the scaled frequency is off by, if the plain one is off by `before`.
  double roundings(double frequency, int64_t pair, double before) const;

 private:
  enum class Type { none, linear, llama3, yarn, longrope };

  template <class T>
  static T two_pi() {
    // The sum of these three is right to 48 digits.
    return T(6.283185307179586) + T(2.4492935982947064e-16) + T(-5.989539619436679e-33);
  }

  // Llama 3's share of the plain frequency, before it is clamped.
  template <class T, class Rounding>
  T kept_by_turns(const T& frequency, const Rounding& rounded) const {
    const T turns = rounded(T(T(trained_length_) * frequency / two_pi<T>()));
    if (most_turns_ == least_turns_) {
      return T(turns < T(least_turns_) ? 0.0 : 1.0);
    }
    return rounded(T((turns - T(least_turns_)) / (T(most_turns_) - T(least_turns_))));
  }

  // The index of the pair that turns so many times over the trained length.
  template <class T>
  T pair_with(double turns) const {
    using std::log;
    const T wavelengths = T(trained_length_) / (two_pi<T>() * T(turns));
    return T(rotary_dim_ / 2) * log(wavelengths) / log(T(base_));
  }

  template <class T>
  struct Ramp {
    T first;
    T last;
  };

  template <class T, class Rounding>
  Ramp<T> yarn_ramp(const Rounding& rounded) const {
    T first = truncates_ ? T(std::floor(pair_with<double>(most_turns_)))
                         : rounded(pair_with<T>(most_turns_));
    T last = truncates_ ? T(std::ceil(pair_with<double>(least_turns_)))
                        : rounded(pair_with<T>(least_turns_));
    first = first < T(0) ? T(0) : first;
    last = last > T(rotary_dim_ - 1) ? T(rotary_dim_ - 1) : last;
    // As transformers widens a ramp of no length.
    return {first, first == last ? T(last + T(1) / T(1000)) : last};
  }

  // YaRN's share of the plain frequency, before it is clamped.
  template <class T, class Rounding>
  T kept_by_index(int64_t pair, const Rounding& rounded) const {
    const auto [first, last] = yarn_ramp<T>(rounded);
    return T(1) - rounded(T((T(static_cast<double>(pair)) - first) / (last - first)));
  }

  Type type_ = Type::none;
  double base_;
  double rotary_dim_;
  double factor_ = 1;
  double trained_length_ = 0;
  // Over the trained length. A pair with fewer turns is slowed, and one with more is left alone.
  double least_turns_ = 0;
  double most_turns_ = 0;
  bool truncates_ = false;
  std::vector<double> listed_;
};

// For each pair, the axis of `positions` that it reads.
Shape axes_of_pairs(const Problem& problem);

// The pairs in runs, each of whose frequencies start again at 1.
Shape frequency_runs(const Problem& problem);

// [L, axes] of one batch item, without the offset.
Tensor positions_of(const Problem& problem, int64_t b);

// [L, width] of one batch item: the rows of `cos` or `sin` that its tokens read.
Tensor table_rows_of(const Problem& problem, const char* table, int64_t b);

struct Frequency {
  double value;
  double roundings;  // that an angle with it is off by, as ErrorModel::a counts them
};

// One for each pair, of a problem without tables.
std::vector<Frequency> frequencies_of(const Problem& problem);

}  // namespace attncheck::reference
