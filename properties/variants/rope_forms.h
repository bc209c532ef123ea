// The ways in which a generated case states RoPE's angles.
#pragma once

#include <optional>

#include "properties/generators/draft.h"
#include "properties/variants/decisions.h"

namespace attncheck::suites {

namespace prefer {
inline constexpr Decision<bool> inv_freq{"inv_freq"};
inline constexpr Decision<bool> tables{"cos"};
inline constexpr Decision<bool> scaling{"scaling"};
inline constexpr Decision<bool> sections{"sections"};
inline constexpr Decision<int64_t> kind_of_scaling{"kind of scaling"};
inline constexpr Decision<int64_t> scaling_settings{"settings of the scaling"};
inline constexpr Decision<Preference::Value> attention_factor{"attention_factor"};
inline constexpr Decision<Preference::Value> section_layout{"section_layout"};
inline constexpr Decision<Preference::Value> table_rows{"table_rows"};
inline constexpr Decision<Preference::Value> table_width{"table_width"};
}  // namespace prefer

enum ScalingKind : int64_t { kLinearScaling, kLlama3, kYarn, kLongRope, kScalingKinds };

// By ScalingKind, as JSON. Those of real models come first.
extern const Names kScalings[kScalingKinds];

// Its methods are called in this order.
class RopeForm {
 public:
  explicit RopeForm(Draft& draft);

  // Draws `rotary_dim` and D, and then what depends on them. Returns D.
  int64_t draw_channels(const Shape& usual);

  bool is_scaled() const { return described_.is_set("scaling"); }
  // How many axes the positions have, if the case has `sections`.
  std::optional<int64_t> axes() const;
  // The length past which the frequencies change, as longrope's do.
  std::optional<int64_t> switch_length() const;
  // Tables with a row for each token take none.
  bool takes_positions() const { return source_ != Source::tables || by_position_; }
  // The positions that a table of a reasonable size reaches.
  int64_t reach() const;

  // `span` is one more than the largest position.
  void add_tensors(int64_t batch, int64_t length, int64_t span);

 private:
  enum class Source { formula, frequencies, tables };

  bool has(const std::string& specialty);
  bool is_demanded(const Names& names) const;
  Source draw_source();
  void draw_table_shape();
  void take_given(const std::string& param);
  void draw_base();
  void draw_section_layout();
  std::optional<int64_t> required_rotary_dim() const;
  void draw_sections();
  void draw_scaling();
  void draw_attention_factor();
  void state(const std::string& param);
  Problem described_problem(int64_t span) const;
  int64_t table_width() const { return is_half_ ? rotary_dim_ / 2 : rotary_dim_; }
  void add_tables(int64_t batch, int64_t length, int64_t span);

  Draft& draft_;
  Source source_;
  // The parameters that the angles follow from. The case has them only where no tensor stands in.
  Params described_;
  bool has_own_sections_ = false;
  bool by_position_ = false;
  bool is_half_ = false;
  int64_t rotary_dim_ = 0;
};

}  // namespace attncheck::suites
