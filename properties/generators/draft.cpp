#include "properties/generators/draft.h"

#include <rapidcheck/Gen.h>
#include <rapidcheck/gen/Numeric.h>
#include <rapidcheck/gen/Select.h>
#include <rapidcheck/gen/Transform.h>

#include <cmath>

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

Draft::Draft(const Recipe& recipe, const Limits& limits, Params fixed, Params preferred)
    : recipe_(recipe),
      replayed_(recipe.choices.begin(), recipe.choices.end()),
      limits_(limits),
      fixed_(std::move(fixed)),
      preferred_(std::move(preferred)),
      case_{.variant = recipe.variant} {
  recipe_.choices.clear();
}

double Draft::effort() const {
  return (dtype() == DType::f64 ? 0.1 : 1) * (recipe_.gradients ? 0.15 : 1);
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
    return preferred_.has(name) ? preferred_.flag(name)
                                : sample_chance(probability, seed_for(name));
  };
  return decide(name, draw) != 0;
}

int64_t Draft::below(const std::string& name, int64_t count) {
  return std::min(count - 1, decide(name, [&] { return sample_below(count, seed_for(name)); }));
}

double Draft::one_of(const std::string& name, const std::vector<double>& options) {
  return options[below(name, std::ssize(options))];
}

bool Draft::uses(const std::string& tensor, double probability) {
  return limits_.accepts(tensor) && chance(tensor, probability);
}

void Draft::choose(const std::string& param, const Names& options, double probability) {
  if (fixed_.has(param)) {
    case_.params = case_.params.with_value_of(param, fixed_);
    return;
  }
  const auto draw = [&]() -> int64_t {
    if (preferred_.has(param)) {
      const auto named = std::find(options.begin(), options.end(), preferred_.text(param));
      if (named != options.end()) {
        return named - options.begin();
      }
      // true asks for any value but the first, and false for the first.
      probability = preferred_.flag(param) ? 1 : 0;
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

bool Draft::flag(const std::string& param, double probability) {
  choose(param, {"false", "true"}, probability);
  return params().flag(param);
}

bool Draft::allows(const std::string& dim, int64_t size) const {
  return limits_.dims.allows(dim, size, dims_);
}

int64_t Draft::settle(const std::string& name, int64_t wanted, int64_t least, const Fits& fits) {
  const auto possible = [&](int64_t size) {
    return size >= least && (!fits || fits(size)) && allows(name, size);
  };
  Shape candidates = limits_.dims.landmarks(name);
  for (const auto& [other, size] : dims_) {
    candidates.push_back(size);
  }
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

int64_t Draft::dim(const std::string& name, const Shape& usual, const Fits& fits) {
  const int64_t wanted = decide(name, [&] {
    const int64_t size = sample(rc::gen::elementOf(usual), seed_for(name));
    const Shape landmarks = limits_.dims.landmarks(name);
    // A kernel's own sizes matter most, so they are drawn even where the usual one is allowed.
    const bool keep = allows(name, size) && sample_chance(0.7, seed_for(name + " usual"));
    return keep || landmarks.empty()
               ? size
               : sample(rc::gen::elementOf(landmarks), seed_for(name + " named"));
  });
  return recipe_.choices.back().second = settle(name, wanted, 1, fits);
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

int64_t Draft::length(const std::string& name, Size size, double most) {
  const int64_t wanted = decide(name, [&]() -> int64_t {
    auto index = static_cast<size_t>(size);
    while (index > 0 && static_cast<double>(kShortest[index]) > most) {
      --index;
    }
    if (this->size() == Size::tiny && sample_chance(kEmptyShare, seed_for(name + " empty"))) {
      return 0;
    }
    const double longest = std::clamp<double>(most, kShortest[index], kLongest[index]);
    return sample(lengths(kShortest[index], static_cast<int64_t>(longest)), seed_for(name));
  });
  return recipe_.choices.back().second = settle(name, wanted, 0, {});
}

int64_t Draft::same_length(const std::string& name, int64_t other) {
  return settle(name, other, 0, {});
}

Tensor Draft::add(const std::string& name, const Shape& shape, DType dtype, const Fill& fill) {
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
      is("constants") ? constant(0.7 * gain / width) : gaussian(gain / std::sqrt(width)));
}

void Draft::set(const std::string& param, int64_t value) {
  case_.params = case_.params.with_integer(param, value);
}

}  // namespace attncheck
