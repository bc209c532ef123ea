// One member of an ensemble: it stands in for a kernel that rounds wherever its contract allows.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/contract.h"

namespace attncheck::reference {

// The places where a formula branches on a computed value, in the order that it reaches them.
struct Branches {
  enum class Kind : uint8_t { guard, kink };

  std::vector<double> margins;  // how far the value is from the threshold
  std::vector<Kind> kinds;
};

// The exact run's branches, and which of them are within reach of rounding.
struct Fragility {
  Branches exact;
  std::vector<bool> fragile;
};

// What the loop that rounds needs to know of a format.
struct NoisyRounding {
  NoisyRounding(const Format& format, uint64_t member_seed);

  double unit;
  double underflow;
  double least_step;
  bool truncates;
  int dropped;  // how many low bits of a double the format lacks
  uint64_t seed;
};

class Perturber {
 public:
  // Rounds nothing. Guards that `fragility` marks give NaN, which shows what depends on them.
  explicit Perturber(const Fragility* fragility);
  Perturber(const Precision& precision, uint64_t seed, const Fragility* fragility, bool recomputes);

  bool rounds() const { return precision_.has_value(); }

  // Only if it rounds.
  const Precision& precision() const { return *precision_; }

  // It stands for a backward pass that works its operands out afresh.
  bool recomputes() const { return recomputes_; }

  // Whether round() does anything in this role.
  bool changes(Role role) const { return roundings_[static_cast<size_t>(role)].has_value(); }

  void round(Role role, std::span<double> values);
  void round(const Format& format, std::span<double> values);

  // Adds the error of summing `terms` terms. `squares` holds the sum of their squares.
  void accumulate(int64_t terms, std::span<const double> squares, std::span<double> sums);

  // One more step of a running sum.
  void advance(std::span<double> state);

  // These take the value that the branch gave, and return the one to go on with.
  double guard(double margin, double value);
  double kink(double argument, double value, double slope_below);

  // The derivative to go on with at the kink that was passed last.
  double slope_at_kink(double slope_below) const;

  const Branches& branches() const { return branches_; }
  const std::optional<std::string>& overflow() const { return overflow_; }

 private:
  void round(const NoisyRounding& rounding, const Format& range, std::span<double> values);
  void round_partial_sums(const Format& format, std::span<double> sums);
  bool record(Branches::Kind kind, double margin);

  std::optional<Precision> precision_;
  std::array<std::optional<NoisyRounding>, kRoleCount> roundings_;
  int dropped_by_accumulator_ = 0;
  const Fragility* fragility_;
  uint64_t seed_ = 0;
  bool recomputes_ = false;
  uint64_t sums_ = 0;
  std::vector<double> last_excess_;  // of the latest product's partial sums over its results
  Branches branches_;
  std::optional<std::string> overflow_;
};

}  // namespace attncheck::reference
