// What a generator is written with. Each decision has a name. A new recipe draws it from a
// RapidCheck generator and records it; a shrunk recipe replays it.
#pragma once

#include <any>
#include <functional>
#include <set>
#include <string>

#include "properties/generators/capacity.h"
#include "properties/generators/edges.h"
#include "properties/generators/fill.h"
#include "properties/generators/recipe.h"

namespace attncheck {

class Draft {
 public:
  using Fits = std::function<bool(int64_t)>;

  // `fixed` parameters always hold. What the probe prefers holds until shrinking.
  Draft(const Recipe& recipe, const Limits& limits, Params fixed);

  DType dtype() const { return recipe_.dtype; }
  Size size() const { return recipe_.size; }
  bool has_gradients() const { return recipe_.gradients; }
  const Probe& probe() const { return recipe_.probe; }
  // Whether it is that probe, at any size and with any preferences.
  bool is(const Probe& other) const { return probe().name == other.name; }
  // Throws if the probe was written for another generator.
  template <class Fills>
  Fills fills() const {
    return probe().fills.has_value() ? std::any_cast<Fills>(probe().fills) : Fills{};
  }
  // The sizes that the probe has for a head or a row, or else `usual`.
  Shape channels_or(const Shape& usual) const {
    return probe().channels.empty() ? usual : probe().channels;
  }

  // How much work a case may be, relative to f32. The oracle is slower for f64 and for gradients.
  double effort() const;

  bool is_real() const { return recipe_.real; }
  bool prefers(std::string_view decision) const { return preference(decision) != nullptr; }
  // Whether the generator has come upon this preference of the probe.
  bool has_read(std::string_view decision) const { return read_.contains(decision); }

  // The room that length() gets: `usual` in an ordinary case, and `most` at real shapes. Where
  // --dim has enlarged the dimensions drawn so far, an ordinary case gets as much more, times
  // `enlarged`, so that it stays long.
  double room(double usual, double most, double enlarged = 1) const;
  // By how much --dim has enlarged a dimension.
  double enlargement(const std::string& dim) const;

  Capacity capacity() const { return {dtype(), limits_.large}; }
  void require_room(std::string_view what, double count, double most) const;

  // How many of the batch items and key heads that were drawn get values of their own. Tensors are
  // added at these sizes, and the rest are copies.
  struct Originals {
    int64_t batch;
    int64_t heads;
  };
  Originals originals(int64_t batch, int64_t key_heads);
  // The whole sizes, if there are to be copies.
  const std::optional<Originals>& copied_to() const { return copied_to_; }

  // In each list, the simplest comes first.
  bool chance(const std::string& name, double probability);
  int64_t below(const std::string& name, int64_t count);
  double one_of(const std::string& name, const std::vector<double>& options);

  // Whether this case has such values. Only a probe that prefers them does.
  bool has(Edge edge);

  // Whether to include an optional tensor.
  bool uses(const std::string& tensor, double probability);

  // Sets a parameter to the first of `usual`, which are JSON or bare words, or with
  // `probability` to one of the others. The first is the default, where there is one.
  void choose(const std::string& param, const Names& usual, double probability);
  bool flag(const std::string& param, double probability);
  void set(const std::string& param, int64_t value);
  void set(const Params& more) { case_.params = case_.params.merged(more); }
  bool accepts(std::string_view argument) const { return limits_.accepts(argument); }
  const Params& fixed() const { return fixed_; }
  bool is_fixed(std::string_view param) const { return fixed_.has(param); }
  // Whether choose() is free to give the parameter any value.
  bool may_choose(std::string_view param) const;
  const Params& params() const { return case_.params; }

  // One of `usual`, or the nearest size that --dim and `fits` allow.
  int64_t dim(const std::string& name, const Shape& usual, const Fits& fits = {});
  int64_t batch();
  // A length of the given size, or a smaller size if it would pass `most`.
  int64_t length(const std::string& name, Size size, double most);
  // Tries to repeat another length, and keeps following it while shrinking.
  int64_t same_length(const std::string& name, int64_t other);
  bool allows(const std::string& dim, int64_t size) const;
  const Limits& limits() const { return limits_; }
  const DimRules& dim_rules() const { return limits_.dims; }

  void add(const std::string& name, const Shape& shape, const Fill& fill);
  Tensor add(const std::string& name, const Shape& shape, DType dtype, const Fill& fill);
  void add_wide(const std::string& name, const Shape& shape, const Fill& fill);
  // A Gaussian [rows, columns] that keeps the size of what it multiplies, times `gain`.
  void add_weight(const std::string& name, int64_t rows, int64_t columns, double gain = 1);

  uint64_t seed_for(std::string_view name) const { return mix(recipe_.seed, name); }

  const Recipe& recipe() const { return recipe_; }
  const Case& drawn() const { return case_; }
  Case& drawn() { return case_; }
  std::optional<int64_t> size_drawn_for(const std::string& dim) const;

 private:
  const Preference* preference(std::string_view decision) const;
  int64_t preferred_count(std::string_view decision) const;
  int64_t decide(const std::string& name, const std::function<int64_t()>& draw);
  Names options_for(const std::string& param, Names options) const;
  int64_t draw_dim(const std::string& name, int64_t usual) const;
  int64_t draw_length(const std::string& name, Size size, double most) const;
  int64_t into_rule(const std::string& name, int64_t wanted) const;
  int64_t settle(const std::string& name, int64_t wanted, int64_t least, const Fits& fits);

  Recipe recipe_;
  Dims replayed_;
  const Limits& limits_;
  Params fixed_;
  mutable std::set<std::string_view> read_;
  Dims dims_;
  std::map<std::string, double> enlargements_;
  std::optional<Originals> copied_to_;
  Case case_;
};

}  // namespace attncheck
