#include "reference/table.h"

#include <algorithm>
#include <map>

namespace attncheck::reference {
namespace {

// Each row of x meets each weight once, and in attention each key.
double layer_work(const Problem& problem) {
  double weights = 0;
  for (const TensorSpec& spec : problem.input_specs) {
    weights += spec.role == TensorRole::weight ? static_cast<double>(element_count(spec.shape)) : 0;
  }
  const double channels = size_of(problem, "C");
  const double keys = size_of(problem, "P+L") + size_of(problem, "T");
  const double attention = keys * (4 * channels + size_of(problem, "H") * kFunctionWork);
  const double levels =
      size_of(problem, "N") * channels * (3 * size_of(problem, "D") + kFunctionWork);
  // The factor 4 allows for the functions that go with each weight in a small layer.
  return count_of(problem, "x") / channels * (4 * weights + attention + levels + kFunctionWork);
}

// Of a variant that states no cost. Unless it is a layer or exact, each input element is taken to
// meet a whole axis, the longest.
double assumed_work(const Problem& problem) {
  if (problem.find("x") != nullptr && problem.dims.contains("C")) {
    return layer_work(problem);
  }
  double elements = 0;
  int64_t longest = 0;
  for (const TensorSpec& spec : problem.input_specs) {
    elements += static_cast<double>(element_count(spec.shape));
    for (const int64_t size : spec.shape) {
      longest = std::max(longest, size);
    }
  }
  return problem.variant->is_exact ? elements
                                   : elements * (static_cast<double>(longest) + kFunctionWork);
}

}  // namespace

double size_of(const Problem& problem, const char* dim) {
  return problem.dims.contains(dim) ? static_cast<double>(problem.dim(dim)) : 0;
}

double count_of(const Problem& problem, const char* input) {
  return static_cast<double>(problem.input(input).size());
}

const Entry& entry_for(std::string_view variant) {
  static const std::map<std::string_view, Entry> kEntries = {
#define ATTNCHECK_VARIANT(name) {#name, name##_entry()},
#include "reference/budgets/variants.inc"
  };
  static const Entry kFromTheEnsemble = {assumed_work};
  const auto found = kEntries.find(variant);
  return found == kEntries.end() ? kFromTheEnsemble : found->second;
}

}  // namespace attncheck::reference
