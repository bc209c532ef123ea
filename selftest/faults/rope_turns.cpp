#include "selftest/faults/rope_turns.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr const char* kContext = "original_max_position_embeddings";

// T is the type that the frequencies are worked out in.
template <class T>
class Scaler {
 public:
  Scaler(const Problem& problem, const Quirks& quirks) : problem_(problem), quirks_(quirks) {}

  T scaled(T frequency, int64_t pair) const {
    if (type_ == "linear") {
      return frequency / setting("factor");
    }
    if (type_ == "llama3") {
      return by_wavelength(frequency);
    }
    if (type_ == "yarn") {
      const T plain_share = 1 - ramp(pair);
      return frequency / setting("factor") * (1 - plain_share) + frequency * plain_share;
    }
    if (type_ == "longrope") {
      return frequency / static_cast<T>(scaling_.reals(list()).at(pair));
    }
    return frequency;
  }

 private:
  T setting(const char* name) const { return static_cast<T>(scaling_.real(name)); }

  T by_wavelength(T frequency) const {
    const T factor = quirks_.has(llama3_factor_always_8) ? 8 : setting("factor");
    const T low = setting("low_freq_factor");
    const T high = setting("high_freq_factor");
    const T wavelength = 2 * std::numbers::pi_v<T> / frequency;
    if (wavelength > setting(kContext) / low) {
      return frequency / factor;
    }
    if (wavelength <= setting(kContext) / high || quirks_.has(llama3_band_not_blended)) {
      return frequency;
    }
    const T smooth = (setting(kContext) / wavelength - low) / (high - low);
    return (1 - smooth) * frequency / factor + smooth * frequency;
  }

  T ramp(int64_t pair) const {
    const double width = problem_.params.real("rotary_dim");
    const auto correction = [&](const char* name, T usual) {
      const T turns = quirks_.has(yarn_betas_ignored) ? usual : setting(name);
      return static_cast<T>(width) *
             std::log(setting(kContext) / (turns * 2 * std::numbers::pi_v<T>)) /
             (2 * std::log(static_cast<T>(problem_.params.real("base"))));
    };
    T low = correction("beta_fast", 32);
    T high = correction("beta_slow", 1);
    if (scaling_.flag("truncate") || quirks_.has(yarn_always_truncates)) {
      low = std::floor(low);
      high = quirks_.has(yarn_ramp_ends_early) ? std::floor(high) : std::ceil(high);
    }
    low = std::max<T>(low, 0);
    high = std::min<T>(high, width - 1);
    high += high == low ? static_cast<T>(0.001) : 0;
    return std::clamp<T>((static_cast<T>(pair) - low) / (high - low), 0, 1);
  }

  const char* list() const {
    const int64_t span =
        quirks_.has(longrope_switch_by_tokens) ? problem_.dim("L") : problem_.dim("span");
    const int64_t early = quirks_.has(longrope_switch_early) ? 1 : 0;
    return span + early > scaling_.integer(kContext) ? "long_factor" : "short_factor";
  }

  const Problem& problem_;
  const Quirks& quirks_;
  Params scaling_ = problem_.params.is_set("scaling") && !quirks_.has(scaling_ignored)
                        ? problem_.params.nested("scaling")
                        : Params().with_word("rope_type", "default");
  std::string type_ = scaling_.word("rope_type");
};

template <class T>
std::vector<double> computed_frequencies(const Problem& problem, const Quirks& quirks) {
  const Params& params = problem.params;
  const Scaler<T> scaler(problem, quirks);
  const bool restarts =
      params.word("section_layout") == "separate" && !quirks.has(sections_share_frequencies);
  std::vector<double> frequencies;
  for (const int64_t count :
       restarts ? params.integers("sections") : Shape{params.integer("rotary_dim") / 2}) {
    const int64_t width = quirks.has(frequencies_from_head_size) ? problem.dim("D") : 2 * count;
    for (int64_t pair = 0; pair < count; ++pair) {
      const T exponent = static_cast<T>(2 * pair) / static_cast<T>(width);
      const T plain = 1 / std::pow(static_cast<T>(params.real("base")), exponent);
      frequencies.push_back(scaler.scaled(plain, pair));
    }
  }
  return frequencies;
}

std::vector<double> frequencies_for(const Problem& problem, const Quirks& quirks) {
  const Tensor* given = problem.find("inv_freq");
  if (given != nullptr && !quirks.has(inv_freq_ignored)) {
    return quirks.has(inv_freq_in_storage_type) ? given->cast(quirks.storage).values()
                                                : given->values();
  }
  return quirks.f32_angles ? computed_frequencies<float>(problem, quirks)
                           : computed_frequencies<double>(problem, quirks);
}

int64_t axis_for(int64_t pair, const Shape& sections, bool interleaved, const Quirks& quirks) {
  const int64_t axes = std::ssize(sections);
  if (interleaved && !quirks.has(sections_always_contiguous)) {
    const bool is_past = pair >= axes * sections[pair % axes];
    return is_past && !quirks.has(interleaving_never_ends) ? 0 : pair % axes;
  }
  int64_t axis = 0;
  int64_t end = sections[0] + (quirks.has(sections_end_late) ? 1 : 0);
  while (pair >= end) {
    end += sections[++axis];
  }
  return axis;
}

std::vector<int64_t> axes_for(const Problem& problem, const Quirks& quirks) {
  const Params& params = problem.params;
  std::vector<int64_t> axes(params.integer("rotary_dim") / 2);
  const Tensor* positions = problem.find("positions");
  if (positions != nullptr && positions->rank() == 3 && !quirks.has(first_axis_only)) {
    const Shape sections = params.integers("sections");
    for (int64_t pair = 0; pair < std::ssize(axes); ++pair) {
      axes[pair] = axis_for(pair, sections, params.word("section_layout") == "interleaved", quirks);
    }
  }
  return axes;
}

float gain_for(const Params& params, const Quirks& quirks) {
  if (quirks.has(yarn_mscale_ignored) && params.has("scaling.mscale")) {
    return static_cast<float>(1 + 0.1 * std::log(params.real("scaling.factor")));
  }
  const bool is_lost = quirks.has(attention_factor_ignored) ||
                       (quirks.has(scaling_ignored) && params.is_set("scaling"));
  return is_lost ? 1 : static_cast<float>(params.real("attention_factor"));
}

int64_t offset_for(const Problem& problem, const Quirks& quirks) {
  const bool is_lost = quirks.has(offset_ignored) ||
                       (quirks.has(offset_ignored_with_positions) && problem.find("positions")) ||
                       (quirks.has(offset_ignored_with_tables) && problem.find("cos"));
  return is_lost ? 0 : problem.params.integer("position_offset");
}

}  // namespace

Turns::Turns(const Problem& problem, const Quirks& quirks)
    : options{problem.params.real("base"), problem.params.integer("rotary_dim"),
              problem.params.flag("interleaved")},
      offset(offset_for(problem, quirks)),
      gain(gain_for(problem.params, quirks)),
      problem_(problem),
      quirks_(quirks),
      axes_(axes_for(problem, quirks)),
      frequencies_(frequencies_for(problem, quirks)) {
  if (const Tensor* given = problem.find("positions")) {
    positions_ = given->values();
  }
  if (const Tensor* cosines = problem.find("cos")) {
    table_shape_ = cosines->shape();
    cosines_ = cosines->values<float>();
    sines_ = problem.input("sin").values<float>();
  }
}

int64_t Turns::position(int64_t axis, int64_t item, int64_t token) const {
  item = quirks_.has(positions_of_first_item) ? 0 : item;
  const int64_t place = (axis * batch_ + item) * length_ + token;
  const bool lacks_offset = axis > 0 && quirks_.has(offset_on_first_axis_only);
  return (positions_.empty() ? token : static_cast<int64_t>(positions_[place])) +
         (lacks_offset ? 0 : offset);
}

Turn Turns::table_entry(int64_t item, int64_t token, int64_t pair, int64_t channel) const {
  const bool is_shared = table_shape_[0] == 1 || quirks_.has(tables_of_first_item);
  const int64_t row = table_shape_.size() == 2 ? position(0, item, token)
                                               : (is_shared ? 0 : item) * length_ + token;
  const int64_t width = table_shape_.back();
  const bool by_pair = width < options.rotary_dim || quirks_.has(tables_read_as_halves);
  const int64_t entry = row * width + (by_pair ? pair : channel);
  return {cosines_[entry], sines_[entry]};
}

void Turns::rotate_row(std::span<float> token, int64_t row) const {
  const int64_t item = row / length_ / heads_;
  const int64_t t = row % length_;
  for (int64_t pair = 0; pair < options.rotary_dim / 2; ++pair) {
    const auto [first, second] = channels_of(pair, options, quirks_);
    if (!table_shape_.empty()) {
      turn_pair(token[first], token[second], table_entry(item, t, pair, first),
                table_entry(item, t, pair, second), quirks_);
      continue;
    }
    Turn turn = turn_at(position(axes_[pair], item, t), frequencies_[pair], quirks_);
    turn.cosine *= gain;
    turn.sine *= quirks_.has(attention_factor_on_cosines_only) ? 1 : gain;
    turn_pair(token[first], token[second], turn, turn, quirks_);
  }
  if (quirks_.has(attention_factor_on_all_channels)) {
    for (float& value : token.subspan(options.rotary_dim)) {
      value *= gain;
    }
  }
}

}  // namespace attncheck::faults
