#include "reference/perturber.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/hash.h"
#include "core/vector_loops.h"
#include "reference/budgets/error_model.h"

namespace attncheck::reference {
namespace {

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
  const auto magnitude = std::bit_cast<uint64_t>(std::abs(value));
  return signed_unit_in_vectors(mix(seed, magnitude >> std::max(dropped - kBitsBelowStep, 0)));
}

// Every value is worked on, and the result picked afterwards, so that the loop vectorizes.
void add_rounding_noise(NoisyRounding rounding, std::span<double> values) {
  const uint64_t low_bits = (uint64_t{1} << rounding.dropped) - 1;
  const uint64_t forced_sign = rounding.truncates ? std::bit_cast<uint64_t>(-0.0) : 0;
  for (double& value : values) {
    const double size = std::abs(value);
    const double half_step = binade_of(value) * rounding.unit;
    const double noise = noise_for(rounding.seed, value, rounding.dropped);
    const auto error = std::bit_cast<double>(std::bit_cast<uint64_t>(noise) | forced_sign);
    const double step = half_step < rounding.least_step ? rounding.least_step : half_step;
    const double moved = std::copysign(size + error * step, value);
    const bool is_exact = ((std::bit_cast<uint64_t>(value) & low_bits) == 0) & (step == half_step);
    const double rounded = size < rounding.underflow ? 0 : is_exact ? value : moved;
    value = size < INFINITY ? rounded : value;
  }
}

struct SummationNoise {
  double drift;
  double spread;
  uint64_t seed;
  int dropped;
};

double partial_sum(double sum, double squares) {
  const double root = std::sqrt(squares);
  return std::abs(sum) < root ? root : std::abs(sum);
}

void add_summation_noise(SummationNoise noise, const double* __restrict squares,
                         std::span<double> sums) {
  for (size_t i = 0; i < sums.size(); ++i) {
    const double sum = sums[i];
    const double partial = partial_sum(sum, squares[i]);
    const double key = std::abs(sum) < kCancelled * partial ? partial : sum;
    const double error =
        noise.drift * sum + noise.spread * partial * noise_for(noise.seed, key, noise.dropped);
    sums[i] = partial < INFINITY ? sum + error : sum;
  }
}

double random_sign(uint64_t seed, uint64_t index) {
  return signed_unit(mix(seed, index)) < 0 ? -1 : 1;
}

}  // namespace

NoisyRounding::NoisyRounding(const Format& format, uint64_t member_seed)
    : unit(format.unit),
      underflow(one_underflow(format)),
      least_step(format.flushes ? 0 : underflow),
      truncates(format.truncates),
      dropped(dropped_bits(format)),
      seed(mix(member_seed, dropped)) {}

Perturber::Perturber(const Fragility* fragility) : fragility_(fragility) {}

Perturber::Perturber(const Precision& precision, uint64_t seed, const Fragility* fragility,
                     bool recomputes)
    : precision_(precision), fragility_(fragility), seed_(seed), recomputes_(recomputes) {
  const Format& accumulator = precision[Role::accumulator];
  dropped_by_accumulator_ = dropped_bits(accumulator);
  // One marked step stands for a few operations, some of them library functions.
  const Format step{accumulator.name, 2 * accumulator.unit, accumulator.tiny, accumulator.largest};
  for (size_t place = 0; place < kRoleCount; ++place) {
    const auto role = static_cast<Role>(place);
    if (precision[role].unit > accumulator.unit) {
      roundings_[place].emplace(precision[role], seed);
    } else if (role != Role::operand && role != Role::exp && role != Role::values) {
      roundings_[place].emplace(step, seed);
    }
  }
}

void Perturber::round(Role role, std::span<double> values) {
  if (!changes(role)) {
    return;
  }
  const Format& format = (*precision_)[role];
  const Format& accumulator = (*precision_)[Role::accumulator];
  if (role == Role::values) {
    round_partial_sums(format, values);
  }
  round(*roundings_[static_cast<size_t>(role)],
        format.unit > accumulator.unit ? format : accumulator, values);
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
  round(NoisyRounding(format, seed_), format, values);
}

void Perturber::round(const NoisyRounding& rounding, const Format& range,
                      std::span<double> values) {
  const double largest = vectorized([&] {
    const double before = largest_finite(values);
    add_rounding_noise(rounding, values);
    return before;
  });
  if (largest > range.largest && !overflow_) {
    overflow_ = overflow_message("an intermediate", largest, range);
  }
}

void Perturber::accumulate(int64_t terms, std::span<const double> squares, std::span<double> sums) {
  const Format& format = (*precision_)[Role::accumulator];
  const bool has_narrow_sums = (*precision_)[Role::values].unit > format.unit;
  const auto count = static_cast<double>(terms);
  const double drift = random_sign(seed_, ++sums_) * summation_drift(count, format.unit);
  // √3 turns a standard deviation into the half-width of a uniform variable.
  const double spread = std::sqrt(3 * summation_variance(count, format.unit));
  last_excess_.clear();
  if (has_narrow_sums) {
    // A drift follows the whole sum, so only the rest of the error grows with the partial ones.
    const double random_share =
        std::sqrt(1 - square(summation_drift(count, 1)) / summation_variance(count, 1));
    for (size_t i = 0; i < sums.size(); ++i) {
      last_excess_.push_back(random_share * (partial_sum(sums[i], squares[i]) - std::abs(sums[i])));
    }
  }
  const SummationNoise noise{drift, spread, mix(seed_, sums_), dropped_by_accumulator_};
  vectorized([&] { add_summation_noise(noise, squares.data(), sums); });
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
