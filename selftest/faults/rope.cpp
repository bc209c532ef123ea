#include "selftest/faults/rope.h"

#include <algorithm>

#include "selftest/faults/kernels.h"
#include "selftest/faults/rope_turns.h"

namespace attncheck::faults {
namespace {

using enum Fault;

double angle_of(double position, double frequency, const Quirks& quirks) {
  if (quirks.f32_angles) {
    return static_cast<float>(position) * static_cast<float>(frequency);
  }
  if (quirks.has(positions_in_f16)) {
    position = round_to(DType::f16, position);
  }
  if (quirks.has(table_ends_at_4096)) {
    position = std::min(position, 4095.0);
  }
  if (quirks.has(positions_wrap)) {
    position = std::fmod(position, static_cast<double>(quirks.limit));
  }
  const double angle = position * frequency;
  return quirks.has(angles_in_storage_type) ? quirks.stored(angle) : angle;
}

double plain_frequency(int64_t pair, const RopeOptions& options, const Quirks& quirks) {
  if (quirks.f32_angles) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(options.rotary_dim);
    return 1 / std::pow(static_cast<float>(options.base), exponent);
  }
  return std::pow(options.base, -2.0 * pair / options.rotary_dim);
}

}  // namespace

std::pair<int64_t, int64_t> channels_of(int64_t pair, const RopeOptions& options,
                                        const Quirks& quirks) {
  const bool interleaved = options.interleaved != quirks.has(other_pairing);
  return interleaved ? std::pair(2 * pair, 2 * pair + 1)
                     : std::pair(pair, pair + options.rotary_dim / 2);
}

Turn turn_at(int64_t position, double frequency, const Quirks& quirks) {
  const double angle = angle_of(position, frequency, quirks);
  return {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
}

void turn_pair(float& first, float& second, Turn of_first, Turn of_second, const Quirks& quirks) {
  const auto times = [&](float x, float entry) { return x * quirks.intermediate(entry); };
  const float turned = times(first, of_first.cosine) - times(second, of_first.sine);
  second = quirks.intermediate(times(second, of_second.cosine) + times(first, of_second.sine));
  first = quirks.intermediate(turned);
}

void rotate(std::span<float> token, int64_t position, const RopeOptions& options,
            const Quirks& quirks) {
  for (int64_t pair = 0; pair < options.rotary_dim / 2; ++pair) {
    const Turn turn = turn_at(position, plain_frequency(pair, options, quirks), quirks);
    const auto [first, second] = channels_of(pair, options, quirks);
    turn_pair(token[first], token[second], turn, turn, quirks);
  }
}

void run_rope(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const Turns turns(problem, quirks);
  Matrix x(problem.input("x"));
  for (int64_t row = 0; row < x.rows; ++row) {
    turns.rotate_row(x.row(row), row);
  }
  const int64_t written =
      quirks.has(unrotated_channels_unwritten) ? turns.options.rotary_dim : x.cols;
  store(outputs.at("out").slice(-1, 0, written), x.column_block(0, written), quirks);
}

}  // namespace attncheck::faults
