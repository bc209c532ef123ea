// What the gate knows about each variant: how to generate it, probe it and explain its failures.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/slicing.h"
#include "properties/checks/concealment.h"
#include "properties/generators/draft.h"

namespace attncheck {

// One case beside the rounds of probes.
struct Extra {
  Probe probe;
  // In place of the probe's own. The case is left out if the first of them is an optional tensor or
  // a parameter which the kernel lacks.
  Preferences preferred;
  std::string property = {};  // if not agreement
};

using Extras = std::vector<Extra>;
using ProbesByDim = std::map<std::string, std::vector<Probe>>;

// Another reading of a case, which a kernel may have followed.
struct Convention {
  std::string description;
  Case reading;
};

using Conventions = std::vector<Convention>;

// A reading that would copy more than this is not tried, so that a big dump stays within memory.
inline constexpr int64_t kMostCopiedBytes = int64_t{512} << 20;

struct Suite {
  int64_t default_cases;  // per storage type
  void (*draw)(Draft&);
  std::vector<Probe> probes;
  std::map<std::string, Preferences> preferred_by_property = {};

  // The tape and the ensemble take long over anything larger.
  Size largest_with_gradients = Size::small;
  std::vector<Probe> backward_probes = {};  // only with gradients, and of any size

  // At the shapes that models use, the most telling first.
  Extras real_shapes = {};
  Extras real_shapes_with_gradients = {};
  // The first preference of each is a specialty.
  Extras specialty_shapes = {};
  Extras specialty_shapes_with_gradients = {};
  // For a kernel that quantizes inside, the most telling first. Empty if none may.
  Extras for_quantizers = {};
  Extras (*shapes_within)(const Limits&) = nullptr;  // that fixed parameters call for
  // With an edge each. They run at several sizes, and with gradients too.
  Extras edges = {};
  // By dimension, the probes for a size that --dim names, where the first one does not reach it.
  ProbesByDim probes_by_dim = {};

  // Turns the drawn inputs into codes and scales, once a presentation has been drawn.
  void (*store)(Draft&) = nullptr;

  std::vector<Concealment> (*conceal_more)(const Subject&) = nullptr;  // in place of hidden keys
  std::map<std::string, Prepare> checks = {};  // in place of the general ones

  // The keys that no query sees.
  std::vector<Concealment> (*conceal_unused)(const Subject&) = nullptr;
  // The features of a case that change nothing in it.
  Names (*idle_features)(const Problem&) = nullptr;

  // The case as a diagnosis fits its parameters, where a problem's own would hold each other fast.
  Case (*for_fits)(const Problem&) = nullptr;
  Conventions (*conventions)(const Problem&) = nullptr;
  // Why a query's weight for a key is 0, if it is. Set where one-hot values read the weights out.
  std::optional<std::string> (*hidden_by)(const Problem&, const Shape& row, int64_t key) = nullptr;
  // Of an exact variant: what is wrong with a result, in place of the general diagnosis.
  Names (*explain_exact)(const Problem&, const TensorMap& got) = nullptr;
};

const Suite& suite_for(std::string_view variant);

// The parameters under which a variant claims a property, if it does.
std::optional<Params> claim_of(const Variant& variant, std::string_view property);

// The case with other parameters, given as "NAME=VALUE", or without some inputs.
Case with_params(const Problem& problem, const Names& assignments);
Case without_inputs(const Problem& problem, const Names& inputs);

// Softmax's geometry: where a query stands, and the keys that its length, causality, windows
// and chunk leave.
int64_t query_position(const Problem& problem, int64_t b, int64_t query);
Range keys_in_reach(const Problem& problem, int64_t b, int64_t query);

namespace suites {

#define ATTNCHECK_VARIANT(name) Suite name();
#include "properties/variants/variants.inc"

}  // namespace suites
}  // namespace attncheck
