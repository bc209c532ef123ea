#include "properties/variants/rope_forms.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/schemas/rope_scaling.h"
#include "properties/variants/specialty_draws.h"
#include "reference/rope_plan.h"

namespace attncheck::suites {
namespace {

// Time, height and width. Each needs a pair of channels.
constexpr int64_t kPositionAxes = 3;

const Names kBases = {"10000", "500000", "100", "1000000"};

// From about 1 up to `most`, unevenly, as Phi-3's lists rise.
std::vector<double> rising_factors(int64_t pairs, double most, uint64_t seed) {
  std::vector<double> factors;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double step = static_cast<double>(pair + 1) + signed_unit(mix(seed, pair)) / 2;
    const double progress = step / static_cast<double>(pairs);
    // Sixty-fourths, which are short in a message.
    factors.push_back(std::ceil(64 * (1 + (most - 1) * progress * progress)) / 64);
  }
  return factors;
}

}  // namespace

// The last of each has so short a trained length that small heads reach its ramp.
const Names kScalings[kScalingKinds] = {
    {R"({"rope_type": "linear", "factor": 8.0})", R"({"rope_type": "linear", "factor": 2.5})"},
    {R"({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
         "original_max_position_embeddings": 8192})",
     R"({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
         "original_max_position_embeddings": 8192})",
     R"({"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 8.0,
         "original_max_position_embeddings": 256})"},
    {R"({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768})",
     R"({"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096,
         "truncate": false})",
     R"({"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096,
         "mscale": 1.0, "mscale_all_dim": 0.707})",
     R"({"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512,
         "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 0.875})"},
    {R"({"rope_type": "longrope", "factor": 32.0, "original_max_position_embeddings": 4096})",
     R"({"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 64})"}};

RopeForm::RopeForm(Draft& draft) : draft_(draft), source_(draw_source()) {
  take_given("scaling");
  if (is_scaled()) {
    const Params resolved = schemas::resolve_scaling(described_.nested("scaling"));
    described_ = described_.with_nested("scaling", resolved);
  }
  draw_base();
  if (source_ == Source::tables) {
    draw_table_shape();
  } else {
    take_given("sections");
    draw_section_layout();
  }
}

bool RopeForm::has(const std::string& specialty) {
  return draft_.uses(specialty, chance_of(draft_, specialty));
}

// By --always, or by a --param that is not the default.
bool RopeForm::is_demanded(const Names& names) const {
  const auto is_fixed = [&](const ParamSpec& spec) {
    const Params usual = Params::from_assignments({spec.name + "=" + spec.default_value});
    return contains(names, spec.name) && !usual.conflicts(draft_.fixed()).empty();
  };
  const auto is_named = [&](const std::string& name) { return contains(names, name); };
  return std::ranges::any_of(draft_.limits().always, is_named) ||
         std::ranges::any_of(find_variant("rope").params, is_fixed);
}

RopeForm::Source RopeForm::draw_source() {
  if (is_demanded({"cos", "sin", "table_width", "table_rows"})) {
    return Source::tables;
  }
  if (is_demanded({"inv_freq"})) {
    return Source::frequencies;
  }
  if (is_demanded({"base", "scaling"})) {
    return Source::formula;
  }
  if (!is_demanded({"attention_factor", "sections", "section_layout"}) && draft_.accepts("sin") &&
      has("cos")) {
    return Source::tables;
  }
  return has("inv_freq") ? Source::frequencies : Source::formula;
}

// Unless the kernel says which, they are transformers' tables, or FlashAttention's if it takes
// positions that can be for nothing else.
void RopeForm::draw_table_shape() {
  const auto takes_any = [&](const Names& names) {
    return std::ranges::any_of(names, [&](const auto& name) { return draft_.accepts(name); });
  };
  const Names places = {"positions", "position_offset"};
  const bool looks_up =
      is_demanded(places) || (takes_any(places) && !takes_any({"base", "scaling", "inv_freq"}));
  const auto is_second = [&](const std::string& param, const Names& words) {
    if (!draft_.accepts(param) && !draft_.is_fixed(param)) {
      return looks_up;
    }
    draft_.choose(param, words, 0.5);
    return draft_.params().word(param) != words[0];
  };
  by_position_ = (is_demanded(places) && !draft_.is_fixed("table_rows")) ||
                 is_second("table_rows", {"token", "position"});
  is_half_ = is_second("table_width", {"full", "half"});
}

// From --param or --model.
void RopeForm::take_given(const std::string& param) {
  if (draft_.is_fixed(param)) {
    described_ = described_.with_value_of(param, draft_.fixed());
  } else if (const auto menu = draft_.limits().menus.find(param);
             menu != draft_.limits().menus.end()) {
    // The first is the default, which --always rules out.
    const Names& values = menu->second;
    const std::string& value =
        is_demanded({param}) ? values.back()
                             : values[draft_.below(param + " of the model", std::ssize(values))];
    described_ = described_.merged(Params::from_assignments({param + "=" + value}));
  }
}

void RopeForm::draw_base() {
  if (described_.has("scaling.rope_theta")) {
    return;
  }
  if (source_ == Source::formula) {
    // A model's base is on the menu also for a kernel that gets it only within a tensor.
    if (draft_.accepts("base") || !draft_.limits().menus.contains("base")) {
      draft_.choose("base", kBases, 0.4);
    }
    return;
  }
  take_given("base");
  if (!described_.has("base")) {
    const std::string& base = kBases[draft_.below("base of the tensors", std::ssize(kBases))];
    described_ = described_.with_real("base", std::stod(base));
  }
}

void RopeForm::draw_section_layout() {
  if (described_.has("scaling.mrope_section")) {
    described_ = described_.with_integers("sections", described_.integers("scaling.mrope_section"));
  }
  has_own_sections_ = !described_.has("sections") && draft_.accepts("sections") &&
                      (is_demanded({"section_layout"}) || has("sections"));
  if (!has_own_sections_ && !described_.is_set("sections")) {
    return;
  }
  // Sections that a user gives are read as they are given.
  if (!has_own_sections_ && !is_demanded({"section_layout"})) {
    take_given("section_layout");
  } else if (draft_.accepts("section_layout") || draft_.is_fixed("section_layout")) {
    Names layouts = {"contiguous", "interleaved", "separate"};
    layouts.resize(is_scaled() || is_demanded({"scaling"}) ? 2 : 3);
    draft_.choose("section_layout", layouts, 0.65);
    described_ = described_.with_value_of("section_layout", draft_.params());
  }
}

std::optional<int64_t> RopeForm::required_rotary_dim() const {
  if (described_.is_set("sections")) {
    const Shape sections = described_.integers("sections");
    return 2 * std::accumulate(sections.begin(), sections.end(), int64_t{0});
  }
  if (described_.has("scaling.short_factor")) {
    return 2 * std::ssize(described_.reals("scaling.short_factor"));
  }
  return std::nullopt;
}

int64_t RopeForm::draw_channels(const Shape& usual) {
  const std::optional<int64_t> required = required_rotary_dim();
  const bool has_share = described_.has("scaling.partial_rotary_factor");
  if (!has_share && !(required && draft_.may_choose("rotary_dim"))) {
    const Names sizes =
        has_own_sections_ ? Names{"null", "6", "16"} : Names{"null", "2", "4", "6", "16"};
    draft_.choose("rotary_dim", sizes, 0.3);
  }
  const auto stated = draft_.params().optional_integer("rotary_dim");
  const double share = has_share ? described_.real("scaling.partial_rotary_factor") : 1;
  const bool is_free = required && !has_share && draft_.may_choose("rotary_dim");
  const auto rotary_of = [&](int64_t d) {
    return is_free ? *required : stated.value_or(std::floor(share * static_cast<double>(d)));
  };
  const auto fits = [&](int64_t d) {
    const int64_t rotary = rotary_of(d);
    // `validate` says what is wrong with a stated one.
    const bool is_whole = rotary % 2 == 0 && rotary == required.value_or(rotary) &&
                          rotary >= (has_own_sections_ ? 2 * kPositionAxes : 2);
    return rotary <= d && (stated || share > 1 || is_whole);
  };
  const auto whole = static_cast<int64_t>(static_cast<double>(required.value_or(0)) / share);
  const int64_t d = draft_.dim("D", required ? Shape{whole, whole, 2 * whole} : usual,
                               share > 1 ? Draft::Fits() : fits);
  rotary_dim_ = rotary_of(d);
  if (is_free && rotary_dim_ < d) {
    draft_.set("rotary_dim", rotary_dim_);
  }
  draw_sections();
  draw_scaling();
  draw_attention_factor();
  return d;
}

void RopeForm::draw_sections() {
  if (has_own_sections_) {
    const int64_t pairs = rotary_dim_ / 2;
    // The shares of height and width in Qwen2.5-VL, in Qwen3-VL, and two that differ.
    constexpr int64_t kSixteenths[][2] = {{6, 6}, {5, 5}, {3, 5}};
    const auto& shares = kSixteenths[draft_.below("shares of the axes", std::ssize(kSixteenths))];
    const int64_t height = std::max<int64_t>(1, pairs * shares[0] / 16);
    const int64_t width = std::max<int64_t>(1, pairs * shares[1] / 16);
    described_ = described_.with_integers("sections", {pairs - height - width, height, width});
  }
  state("sections");
  state("section_layout");
}

void RopeForm::draw_scaling() {
  const bool is_separate =
      described_.has("section_layout") && described_.word("section_layout") == "separate";
  const bool is_free = !described_.has("scaling") && !is_separate;
  const bool is_stated = source_ == Source::formula;
  if (is_free && (is_stated ? has("scaling") : draft_.chance("scaled tensors", 0.5))) {
    const int64_t kind = draft_.below("kind of scaling", kScalingKinds);
    const Names& settings = kScalings[kind];
    Params scaling =
        Params::parse(settings[draft_.below("settings of the scaling", std::ssize(settings))]);
    if (kind == kLongRope) {
      const int64_t pairs = rotary_dim_ / 2;
      const uint64_t seed = draft_.seed_for("factors");
      scaling = scaling.with_reals("short_factor", rising_factors(pairs, 1.5, seed))
                    .with_reals("long_factor", rising_factors(pairs, scaling.real("factor"), seed));
    }
    described_ = described_.with_nested("scaling", scaling);
  }
  if (is_stated) {
    state("scaling");
  }
}

void RopeForm::draw_attention_factor() {
  if (source_ == Source::tables || !draft_.may_choose("attention_factor")) {
    if (source_ == Source::frequencies && draft_.accepts("attention_factor") && is_scaled()) {
      draft_.set(Params().with_value_of("attention_factor", described_problem(1).params));
    }
    return;
  }
  const bool is_implied = source_ == Source::formula && is_scaled();
  if (is_implied && described_.has("scaling.attention_factor")) {
    return;
  }
  // Frequencies that are given come with one more often than not.
  const double chance =
      source_ == Source::frequencies ? 0.6 : chance_of(draft_, "attention_factor");
  // YaRN's for a factor of 4, and one on each side that every type holds.
  choose_if_in_play(draft_, "attention_factor", {"null", "1.138629436111989", "1.25", "0.75"},
                    chance);
}

// A fixed one joins the case anyway, as it was typed.
void RopeForm::state(const std::string& param) {
  if (described_.is_set(param) && draft_.accepts(param) && !draft_.is_fixed(param)) {
    draft_.set(Params().with_value_of(param, described_));
  }
}

std::optional<int64_t> RopeForm::axes() const {
  const bool is_stated = draft_.accepts("sections") || draft_.is_fixed("sections") ||
                         draft_.is_fixed("scaling.mrope_section");
  return is_stated && described_.is_set("sections")
             ? std::optional(std::ssize(described_.integers("sections")))
             : std::nullopt;
}

std::optional<int64_t> RopeForm::switch_length() const {
  return source_ == Source::formula && described_.has("scaling.long_factor")
             ? described_.optional_integer("scaling.original_max_position_embeddings")
             : std::nullopt;
}

int64_t RopeForm::reach() const {
  if (!by_position_) {
    return INT64_MAX;
  }
  // Entries: a few milliseconds of sines, or 128K positions of a narrow head. The tape holds each.
  const int64_t most = draft_.has_gradients() ? 1 << 12 : draft_.is_real() ? 1 << 20 : 1 << 15;
  return std::max<int64_t>(16, most / std::max<int64_t>(1, table_width()));
}

// One token, at the last position.
Problem RopeForm::described_problem(int64_t span) const {
  return validate({"rope",
                   described_.with_integer("position_offset", std::max<int64_t>(span - 1, 0)),
                   {{"x", Tensor::zeros(DType::f32, {1, 1, 1, rotary_dim_})}}});
}

void RopeForm::add_tables(int64_t batch, int64_t length, int64_t span) {
  const Problem described = described_problem(span);
  const auto frequencies = reference::frequencies_of(described);
  const double gain = described.params.real("attention_factor");
  const int64_t pairs = rotary_dim_ / 2;
  const int64_t repeats = !is_half_ && draft_.params().flag("interleaved") ? 2 : 1;
  // A table is usually longer than the call needs, and transformers' are often shared by the batch.
  const Shape shape =
      by_position_ ? Shape{span + 3 * draft_.below("spare rows", 2), table_width()}
                   : Shape{draft_.chance("shared tables", 0.3) ? 1 : batch, length, table_width()};
  const uint64_t seed = draft_.seed_for("positions of the tables");
  const auto angle = [&](const Element& e) {
    const auto position = by_position_ ? e[0] : mix(mix(seed, e[0]), e[1]) % span;
    return static_cast<double>(position) * frequencies[e[-1] / repeats % pairs].value;
  };
  draft_.add("cos", shape, [&](const Element& e) { return gain * std::cos(angle(e)); });
  draft_.add("sin", shape, [&](const Element& e) { return gain * std::sin(angle(e)); });
}

void RopeForm::add_tensors(int64_t batch, int64_t length, int64_t span) {
  if (source_ == Source::tables) {
    add_tables(batch, length, span);
  } else if (source_ == Source::frequencies) {
    const auto frequencies = reference::frequencies_of(described_problem(span));
    draft_.add_wide("inv_freq", {rotary_dim_ / 2},
                    [&](const Element& e) { return frequencies[e[0]].value; });
  }
}

}  // namespace attncheck::suites
