#include "properties/generators/draft.h"

#include <rapidcheck/Gen.h>
#include <rapidcheck/gen/Numeric.h>
#include <rapidcheck/gen/Select.h>
#include <rapidcheck/gen/Transform.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/contract.h"
#include "core/error.h"

namespace attncheck {
namespace {

// At RapidCheck's nominal size, inRange covers its whole range.
template <class T>
T sample(const rc::Gen<T>& generator, uint64_t seed) {
  return generator(rc::Random(seed), rc::kNominalSize).value();
}

int64_t sample_below(int64_t count, uint64_t seed) {
  return sample(rc::gen::inRange<int64_t>(0, count), seed);
}

bool sample_chance(double probability, uint64_t seed) {
  constexpr int64_t kSteps = 1000;
  return static_cast<double>(sample_below(kSteps, seed)) < probability * kSteps;
}

// Lengths on either side of the powers of two, where tiles end, or anywhere in the range.
rc::Gen<int64_t> lengths(int64_t least, int64_t most) {
  Shape edges;
  for (int64_t power = 2; power <= most; power *= 2) {
    for (const int64_t length : {power - 1, power, power + 1}) {
      if (length >= least && length <= most) {
        edges.push_back(length);
      }
    }
  }
  const auto anywhere = rc::gen::inRange(least, most + 1);
  return edges.empty() ? anywhere : rc::gen::oneOf(rc::gen::elementOf(edges), anywhere);
}

// In the order of Size.
constexpr int64_t kShortest[] = {1, 7, 71, 511, 2047, 32768};
constexpr int64_t kLongest[] = {6, 70, 300, 1100, 4400, 33100};

// Of tiny cases, the share in which a given length, or the batch, is 0.
constexpr double kEmptyShare = 0.06;

}  // namespace

Draft::Draft(const Recipe& recipe, const Limits& limits, Params fixed)
    : recipe_(recipe),
      replayed_(recipe.choices.begin(), recipe.choices.end()),
      limits_(limits),
      fixed_(std::move(fixed)),
      case_{.variant = recipe.variant} {
  recipe_.choices.clear();
  for (const auto& [name, type] : limits.types) {
    if (find_variant(recipe.variant).find_input(name) == nullptr) {
      case_.output_types[name] = type;
    }
  }
}

std::optional<int64_t> Draft::size_drawn_for(const std::string& dim) const {
  return dims_.contains(dim) ? std::optional(dims_.at(dim)) : std::nullopt;
}

double Draft::effort() const {
  return (dtype() == DType::f64 ? 0.1 : 1) * (recipe_.gradients ? 0.15 : 1);
}

double Draft::room(double usual, double most, double enlarged) const {
  // Past the tiled oracle's reach, f64 is worked out in long double, one element at a time.
  most *= dtype() == DType::f64 ? 0.2 * effort() : effort();
  if (is_real()) {
    return most;
  }
  for (const auto& [dim, factor] : enlargements_) {
    enlarged *= factor;
  }
  // One case in ten is long, and one in five of medium length. These shares keep all of them
  // together near the work of the real shapes. A property runs its case several times.
  const bool runs_once = recipe_.property == "agreement" || recipe_.property == "gradients";
  const double share = size() >= Size::large && runs_once ? 0.15 : 0.02;
  return std::max(usual, std::min(usual * enlarged, most * share));
}

double Draft::enlargement(const std::string& dim) const {
  return enlargements_.contains(dim) ? enlargements_.at(dim) : 1;
}

void Draft::require_room(std::string_view what, double count, double most) const {
  attncheck::require_room(what, count, most, limits_.large);
}

Draft::Originals Draft::originals(int64_t batch, int64_t key_heads) {
  // Ordinary cases have up to three of each. Two heads are enough to show a mix-up of weights, and
  // batch items also differ in their lengths.
  const Originals few{std::min<int64_t>(batch, 3), key_heads > 3 ? 2 : key_heads};
  if (few.batch < batch || few.heads < key_heads) {
    copied_to_ = {batch, key_heads};
  }
  return few;
}

const Preference* Draft::preference(std::string_view decision) const {
  const Preference* found = probe().preferred.find(decision);
  if (found != nullptr) {
    read_.insert(found->name);
  }
  return found;
}

int64_t Draft::preferred_count(std::string_view decision) const {
  return std::get<int64_t>(preference(decision)->value);
}

int64_t Draft::decide(const std::string& name, const std::function<int64_t()>& draw) {
  // A decision that first comes up while shrinking takes its simplest value.
  const int64_t value = replayed_.empty()          ? draw()
                        : replayed_.contains(name) ? replayed_.at(name)
                                                   : 0;
  recipe_.choices.emplace_back(name, value);
  return value;
}

bool Draft::chance(const std::string& name, double probability) {
  const auto draw = [&] {
    return prefers(name) ? std::get<bool>(preference(name)->value)
                         : sample_chance(probability, seed_for(name));
  };
  return decide(name, draw) != 0;
}

int64_t Draft::below(const std::string& name, int64_t count) {
  const auto draw = [&] {
    return prefers(name) ? preferred_count(name) : sample_below(count, seed_for(name));
  };
  return std::min(count - 1, decide(name, draw));
}

double Draft::one_of(const std::string& name, const std::vector<double>& options) {
  return options[below(name, std::ssize(options))];
}

bool Draft::has(Edge edge) {
  const std::string& name = name_of(edge);
  if (!prefers(name) || contains(limits_.without, name)) {
    return false;
  }
  const auto earlier =
      std::ranges::find(recipe_.choices, name, &std::pair<std::string, int64_t>::first);
  return earlier != recipe_.choices.end() ? earlier->second != 0 : chance(name, 1);
}

bool Draft::uses(const std::string& tensor, double probability) {
  return limits_.accepts(tensor) &&
         (contains(limits_.always, tensor) || chance(tensor, probability));
}

Names Draft::options_for(const std::string& param, Names options) const {
  if (limits_.menus.contains(param)) {
    return limits_.menus.at(param);
  }
  if (prefers(param) && preference(param)->is_number() &&
      !contains(options, preference(param)->text())) {
    options.push_back(preference(param)->text());
  }
  return options;
}

void Draft::choose(const std::string& param, const Names& usual, double probability) {
  if (fixed_.has(param)) {
    case_.params = case_.params.with_value_of(param, fixed_);
    return;
  }
  const Names options = options_for(param, usual);
  const auto draw = [&]() -> int64_t {
    if (contains(limits_.needed, param)) {
      probability = 1;
    } else if (prefers(param)) {
      const auto named = std::find(options.begin(), options.end(), preference(param)->text());
      if (named != options.end()) {
        return named - options.begin();
      }
      // false asks for the first value, and anything else for another.
      probability = preference(param)->text() == "false" ? 0 : 1;
    }
    if (options.size() == 1 || !sample_chance(probability, seed_for(param))) {
      return 0;
    }
    return 1 + sample_below(std::ssize(options) - 1, seed_for(param + " value"));
  };
  const int64_t index = limits_.accepts(param) ? decide(param, draw) : 0;
  const std::string& value = options[std::min(index, std::ssize(options) - 1)];
  case_.params = case_.params.merged(Params::from_assignments({param + "=" + value}));
}

bool Draft::may_choose(std::string_view param) const {
  return accepts(param) && !is_fixed(param) && !limits_.menus.contains(param);
}

bool Draft::flag(const std::string& param, double probability) {
  choose(param, {"false", "true"}, probability);
  return params().flag(param);
}

bool Draft::allows(const std::string& dim, int64_t size) const {
  return limits_.dims.allows(dim, size, dims_);
}

int64_t Draft::settle(const std::string& name, int64_t wanted, int64_t least, const Fits& fits) {
  wanted = std::min(wanted, limits_.dims.ceiling(name));
  const auto possible = [&](int64_t size) {
    return size >= least && (!fits || fits(size)) && allows(name, size);
  };
  Shape candidates = limits_.dims.landmarks(name);
  for (const auto& [other, size] : dims_) {
    candidates.push_back(size);
  }
  std::ranges::sort(candidates, {},
                    [&](int64_t size) { return std::pair(std::abs(size - wanted), size); });
  // Far enough for any step or head size in use. The candidates cover fixed sizes beyond it.
  constexpr int64_t kReach = 1024;
  for (int64_t distance = 0; distance <= kReach + std::ssize(candidates); ++distance) {
    const bool near = distance <= kReach;
    const int64_t lower = near ? wanted - distance : candidates[distance - kReach - 1];
    for (const int64_t size : {lower, near ? wanted + distance : lower}) {
      if (possible(size)) {
        return dims_[name] = size;
      }
    }
  }
  refuse("{}: no size of {} fits --dim and the other dimensions", recipe_.variant, name);
}

int64_t Draft::draw_dim(const std::string& name, int64_t usual) const {
  Shape landmarks = limits_.dims.landmarks(name);
  // The far end of a range has cases of its own, and would make many of the others slow.
  constexpr int64_t kLargestUsualSize = 256;
  for (const DimRules::Bound& bound : limits_.dims.bounds()) {
    const bool applies = bound.dim == name || limits_.dims.ties(bound.dim, name);
    if (applies && bound.inward < 0 && bound.size > kLargestUsualSize) {
      std::erase(landmarks, bound.size);
    }
  }
  // A kernel's own sizes matter most, so they are drawn even where the usual one is allowed.
  const bool keep = allows(name, usual) && sample_chance(0.7, seed_for(name + " usual"));
  return keep || prefers(name) || landmarks.empty()
             ? usual
             : sample(rc::gen::elementOf(landmarks), seed_for(name + " named"));
}

int64_t Draft::dim(const std::string& name, const Shape& usual, const Fits& fits) {
  const int64_t drawn =
      prefers(name) ? preferred_count(name) : sample(rc::gen::elementOf(usual), seed_for(name));
  const int64_t size = settle(name, decide(name, [&] { return draw_dim(name, drawn); }), 1, fits);
  enlargements_[name] = std::max(1.0, static_cast<double>(size) / static_cast<double>(drawn));
  return recipe_.choices.back().second = size;
}

int64_t Draft::batch() {
  if (recipe_.property == "batch-invariance") {
    return dim("B", {2, 2, 3});
  }
  if (size() == Size::tiny && allows("B", 0) && chance("no batch", kEmptyShare)) {
    return dims_["B"] = 0;
  }
  return dim("B", size() <= Size::medium ? Shape{1, 2, 2, 3} : Shape{1});
}

int64_t Draft::draw_length(const std::string& name, Size size, double most) const {
  if (prefers(name)) {
    // Powers of two stay as they are. Other lengths vary with the seed, by up to a sixteenth.
    const int64_t length = preferred_count(name);
    const bool stays = std::has_single_bit(static_cast<uint64_t>(length));
    const int64_t more = stays ? 0 : sample_below(length / 16 + 1, seed_for(name));
    return static_cast<int64_t>(std::min(static_cast<double>(length + more), std::max(most, 1.0)));
  }
  auto index = static_cast<size_t>(size);
  while (index > 0 && static_cast<double>(kShortest[index]) > most) {
    --index;
  }
  if (this->size() == Size::tiny && sample_chance(kEmptyShare, seed_for(name + " empty"))) {
    return 0;
  }
  const double longest = std::clamp<double>(most, kShortest[index], kLongest[index]);
  return sample(lengths(kShortest[index], static_cast<int64_t>(longest)), seed_for(name));
}

// The nearest allowed length would be the same one for every draw outside a range.
int64_t Draft::into_rule(const std::string& name, int64_t wanted) const {
  if (allows(name, wanted) || sample_chance(0.25, seed_for(name + " at the end"))) {
    return wanted;
  }
  const int64_t least = limits_.dims.least(name);
  const int64_t ceiling = limits_.dims.ceiling(name);
  int64_t moved = wanted > ceiling ? ceiling - wanted % (ceiling / 2 + 1) : wanted;
  for (const DimRules::Bound& end : limits_.dims.bounds()) {
    if (end.dim != name || std::abs(end.inward) != 1) {
      continue;
    }
    const int64_t span = std::abs(end.other_end - end.size);
    if (end.size == least && wanted < least) {
      moved = least + wanted % span;
    } else if (end.inward < 0 && wanted > end.size) {
      moved = end.size - wanted % (span / 2 + 1);
    }
  }
  return moved;
}

int64_t Draft::length(const std::string& name, Size size, double most) {
  const int64_t context = limits_.context ? limits_.context->second : INT64_MAX;
  const int64_t wanted = decide(
      name, [&] { return into_rule(name, std::min(draw_length(name, size, most), context)); });
  return recipe_.choices.back().second = settle(name, wanted, 0, {});
}

int64_t Draft::same_length(const std::string& name, int64_t other) {
  return settle(name, other, 0, {});
}

Tensor Draft::add(const std::string& name, const Shape& shape, DType dtype, const Fill& fill) {
  const auto asked = limits_.types.find(name);
  if (asked != limits_.types.end() && is_float(asked->second) && asked->second != dtype) {
    // The edges were chosen for the storage type, which may have the wider range.
    const double largest = format_of(asked->second).largest;
    return add(name, shape, asked->second, [&](const Element& e) {
      const double value = fill(e);
      return std::isfinite(value) ? std::clamp(value, -largest, largest) : value;
    });
  }
  const double count = std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies());
  require_room("elements of " + name, count, capacity().inputs);
  return case_.inputs[name] = make_tensor(dtype, shape, seed_for("values of " + name), fill);
}

void Draft::add(const std::string& name, const Shape& shape, const Fill& fill) {
  add(name, shape, dtype(), fill);
}

void Draft::add_wide(const std::string& name, const Shape& shape, const Fill& fill) {
  add(name, shape, accumulator_type(dtype()), fill);
}

void Draft::add_weight(const std::string& name, int64_t rows, int64_t columns, double gain) {
  const auto width = static_cast<double>(columns);
  add(name, {rows, columns},
      is(kConstants) ? constant(0.7 * gain / width) : gaussian(gain / std::sqrt(width)));
}

void Draft::set(const std::string& param, int64_t value) {
  case_.params = case_.params.with_integer(param, value);
}

}  // namespace attncheck
