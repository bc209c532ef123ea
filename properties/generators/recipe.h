// A generated case in a few numbers. Shrinking works on these, never on tensors.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/problem.h"
#include "properties/generators/dim_rules.h"
#include "properties/generators/probe.h"

namespace attncheck {

struct Recipe {
  std::string variant;
  DType dtype = DType::f32;
  std::string property;
  Probe probe = kRandom;
  Size size = Size::tiny;
  uint64_t seed = 0;
  bool gradients = false;
  bool real = false;  // it has the shapes that models use, and may take far more work
  // A size that --dim names, which the first draw has to have.
  std::optional<std::pair<std::string, int64_t>> named_size = {};
  // Every decision that the generator made, in order. Smaller is simpler. Empty until drawn.
  std::vector<std::pair<std::string, int64_t>> choices;
};

// What every case has to stay inside.
struct Limits {
  DimRules dims;
  Params params;
  // The optional tensors and parameters that may be used, if not all.
  std::optional<Names> arguments;
  bool large = false;  // as with --large
  Names without = {};  // optional tensors, parameters and edges that are ruled out
  // From --model: the values of a parameter in place of the generator's, and tensors for every
  // case.
  std::map<std::string, Names, std::less<>> menus = {};
  Names always = {};
  // Also from --model: a dimension, and the most tokens that it or any other length has.
  std::optional<std::pair<std::string, int64_t>> context = {};
  Names needed = {};   // from --always: every case has these, also one that a property derives
  Names offered = {};  // the presentations that a case may have, by a spelling's first tensor
  Names only_presented = {};    // arguments that no kernel takes, but a presentation replaces
  Names specialties = {};       // each case has one or more of these
  TypesByName types = {};       // from --dtype TENSOR=TYPE. `params` names the quantized ones too
  bool for_quantizers = false;  // only kernels that quantize inside get these cases

  bool accepts(std::string_view argument) const;

  // Why a problem is outside the limits, if it is.
  std::optional<std::string> objection(const Problem& problem) const;
};

// The optional tensors of a problem, and its parameters that differ from their defaults.
Names features_of(const Problem& problem);

// The edges that a drawn recipe has.
Names edges_of(const Recipe& recipe);

}  // namespace attncheck
