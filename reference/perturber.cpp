#include "reference/perturber.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/hash.h"
#include "reference/budgets/error_model.h"

namespace attncheck::reference {
namespace {

constexpr uint64_t kExponentBits = 0x7ff0000000000000U;
constexpr uint64_t kSignBit = 0x8000000000000000U;

// Real rounding errors are equal for values within a fraction of a step, so they add up on
// constant data. Noise is therefore a function of the value, down to an eighth of a step.
constexpr int kBitsBelowStep = 3;

// A sum this far below its terms has digits that vary with the C library, so they must not choose
// its noise: golden vectors have the same budgets everywhere.
constexpr double kCancelled = 0x1p-10;

// How many low bits of a double a format drops. Truncating doubles the unit and keeps the bits.
int dropped_bits(const Format& format) {
  return 53 + std::ilogb(format.unit) - (format.truncates ? 1 : 0);
}

double noise_for(uint64_t seed, double value, int dropped) {
  const uint64_t magnitude = std::bit_cast<uint64_t>(value) & ~kSignBit;
  return signed_unit(mix(seed, magnitude >> std::max(dropped - kBitsBelowStep, 0)));
}

double random_sign(uint64_t seed, uint64_t index) {
  return signed_unit(mix(seed, index)) < 0 ? -1 : 1;
}

}  // namespace

Perturber::Perturber(const Fragility* fragility) : fragility_(fragility) {}

Perturber::Perturber(const Precision& precision, uint64_t seed, const Fragility* fragility,
                     bool recomputes)
    : precision_(precision), fragility_(fragility), seed_(seed), recomputes_(recomputes) {}

void Perturber::round(Role role, std::span<double> values) {
  if (!rounds()) {
    return;
  }
  const Format& format = (*precision_)[role];
  const Format& accumulator = (*precision_)[Role::accumulator];
  const bool plain_arithmetic = format.unit <= accumulator.unit;
  if (!plain_arithmetic) {
    if (role == Role::values) {
      round_partial_sums(format, values);
    }
    round(format, values);
  } else if (role != Role::operand && role != Role::exp && role != Role::values) {
    // One marked step stands for a few operations, some of them library functions.
    round({accumulator.name, 2 * accumulator.unit, accumulator.tiny, accumulator.largest}, values);
  }
}

// A narrow accumulator rounds partial sums, which are larger than the whole where terms cancel.
void Perturber::round_partial_sums(const Format& format, std::span<double> sums) {
  const std::vector<double> excess = std::exchange(last_excess_, {});
  for (size_t i = 0; i < sums.size() && excess.size() == sums.size(); ++i) {
    if (std::isfinite(excess[i])) {
      sums[i] += format.unit * excess[i] * noise_for(seed_, excess[i], dropped_bits(format));
    }
  }
}

void Perturber::round(const Format& format, std::span<double> values) {
  const int dropped = dropped_bits(format);
  const uint64_t low_bits = (uint64_t{1} << dropped) - 1;
  const double underflow = one_underflow(format);
  const double least_step = format.flushes ? 0 : underflow;
  const uint64_t seed = mix(seed_, dropped);
  double largest = 0;
  for (double& value : values) {
    const double size = std::abs(value);
    if (!std::isfinite(size)) {
      continue;
    }
    largest = std::max(largest, size);
    const auto bits = std::bit_cast<uint64_t>(value);
    const double half_step = std::bit_cast<double>(bits & kExponentBits) * format.unit;
    if (size < underflow) {
      value = 0;
    } else if ((bits & low_bits) != 0 || half_step < least_step) {
      const double noise = noise_for(seed, value, dropped);
      const double error = format.truncates ? -std::abs(noise) : noise;
      value = std::copysign(size + error * std::max(half_step, least_step), value);
    }
  }
  if (!overflow_) {
    overflow_ = overflow_message("an intermediate", largest, format);
  }
}

void Perturber::accumulate(int64_t terms, std::span<const double> squares, std::span<double> sums) {
  const Format& format = (*precision_)[Role::accumulator];
  const bool has_narrow_sums = (*precision_)[Role::values].unit > format.unit;
  const auto count = static_cast<double>(terms);
  const double drift = random_sign(seed_, ++sums_) * summation_drift(count, format.unit);
  // √3 turns a standard deviation into the half-width of a uniform variable.
  const double spread = std::sqrt(3 * summation_variance(count, format.unit));
  const uint64_t seed = mix(seed_, sums_);
  const int dropped = dropped_bits(format);
  // A drift follows the whole sum, so only the rest of the error grows with the partial ones.
  const double random_share =
      std::sqrt(1 - square(summation_drift(count, 1)) / summation_variance(count, 1));
  last_excess_.clear();
  for (size_t i = 0; i < sums.size(); ++i) {
    const double partial = std::max(std::abs(sums[i]), std::sqrt(squares[i]));
    if (has_narrow_sums) {
      last_excess_.push_back(random_share * (partial - std::abs(sums[i])));
    }
    if (std::isfinite(partial)) {
      const double key = std::abs(sums[i]) < kCancelled * partial ? partial : sums[i];
      sums[i] += drift * sums[i] + spread * partial * noise_for(seed, key, dropped);
    }
  }
}

void Perturber::advance(std::span<double> state) {
  if (!rounds()) {
    return;
  }
  // A running sum is on average half its final size, so each step drifts twice its share.
  const double drift = 2 * summation_drift(1, (*precision_)[Role::state].unit);
  const double factor = 1 + random_sign(seed_, 0) * drift;
  for (double& value : state) {
    value *= factor;
  }
  round(Role::state, state);
}

bool Perturber::record(Branches::Kind kind, double margin) {
  const size_t place = branches_.margins.size();
  branches_.margins.push_back(margin);
  branches_.kinds.push_back(kind);
  return fragility_ != nullptr && fragility_->fragile.at(place);
}

double Perturber::guard(double margin, double value) {
  const bool fragile = record(Branches::Kind::guard, margin);
  return fragile && !rounds() ? NAN : value;
}

double Perturber::kink(double argument, double value, double slope_below) {
  if (!record(Branches::Kind::kink, argument) || !rounds()) {
    return value;
  }
  // A kernel may land on the steep side, so the noise passes with slope 1.
  const double exact = fragility_->exact.margins[branches_.margins.size() - 1];
  return (exact > 0 ? exact : slope_below * exact) + (argument - exact);
}

double Perturber::slope_at_kink(double slope_below) const {
  const size_t place = branches_.margins.size() - 1;
  const double exact = fragility_->exact.margins[place] > 0 ? 1 : slope_below;
  // Half the jump, since a kernel crosses fewer than a quarter of the kinks within its reach.
  const double jump = fragility_->fragile[place] ? (1 - slope_below) / 2 : 0;
  return exact + random_sign(seed_, place) * jump;
}

}  // namespace attncheck::reference
