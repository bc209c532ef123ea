#include "selftest/faults/rope.h"

#include <algorithm>

#include "selftest/faults/kernels.h"

namespace attncheck::faults {
namespace {

using enum Fault;

double angle_of(double position, int64_t pair, int64_t width, double base, const Quirks& quirks) {
  if (quirks.f32_angles) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(width);
    return static_cast<float>(position) * (1 / std::pow(static_cast<float>(base), exponent));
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
  const double angle = position * std::pow(base, -2.0 * pair / width);
  return quirks.has(angles_in_storage_type) ? quirks.stored(angle) : angle;
}

}  // namespace

void rotate(std::span<float> token, int64_t position, const RopeOptions& options,
            const Quirks& quirks) {
  const int64_t pairs = options.rotary_dim / 2;
  const int64_t width = quirks.has(frequencies_from_head_size) ? std::ssize(token) : 2 * pairs;
  const bool interleaved = options.interleaved != quirks.has(other_pairing);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double angle = angle_of(position, pair, width, options.base, quirks);
    const float cosine = quirks.intermediate(std::cos(angle));
    const float sine = quirks.intermediate(std::sin(angle));
    float& first = token[interleaved ? 2 * pair : pair];
    float& second = token[interleaved ? 2 * pair + 1 : pair + pairs];
    const float turned = quirks.intermediate(first * cosine - second * sine);
    second = quirks.intermediate(second * cosine + first * sine);
    first = turned;
  }
}

void run_rope(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  const Params& params = problem.params;
  const RopeOptions options{params.real("base"), params.integer("rotary_dim"),
                            params.flag("interleaved")};
  const Tensor* given = problem.find("positions");
  const std::vector<double> positions = given != nullptr ? given->values() : std::vector<double>();
  const bool no_offset =
      quirks.has(offset_ignored) || (quirks.has(offset_ignored_with_positions) && given != nullptr);
  const int64_t offset = no_offset ? 0 : params.integer("position_offset");
  const int64_t length = problem.dim("L");
  const int64_t rows_per_item = problem.dim("H") * length;

  Matrix x(problem.input("x"));
  for (int64_t row = 0; row < x.rows; ++row) {
    const int64_t batch = quirks.has(positions_of_first_item) ? 0 : row / rows_per_item;
    const int64_t token = row % length;
    const int64_t position =
        given != nullptr ? static_cast<int64_t>(positions[batch * length + token]) : token;
    rotate(x.row(row), position + offset, options, quirks);
  }
  const int64_t written = quirks.has(unrotated_channels_unwritten) ? options.rotary_dim : x.cols;
  store(outputs.at("out").slice(-1, 0, written), x.column_block(0, written), quirks);
}

}  // namespace attncheck::faults
