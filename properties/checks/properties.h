// The table of properties.
#pragma once

#include <string>
#include <vector>

#include "properties/checks/trial.h"

namespace attncheck {

inline constexpr const char* kAgreement = "agreement";
inline constexpr const char* kGradients = "gradients";  // agreement, of a backward pass
inline constexpr const char* kDropout = "dropout";
inline constexpr const char* kEquivalence = "equivalence";
inline constexpr const char* kInputsUnchanged = "inputs-unchanged";
inline constexpr const char* kOutputsWritten = "outputs-written";

struct Property {
  enum class Scope {
    every_case,     // seen in the first run of every case
    every_variant,  // has cases of its own
    unless_exact,   // the same, but agreement bit for bit leaves it nothing to find
    where_claimed,  // the same, for the variants whose schema claims it
  };

  // Whether its cases hold `grad_out`.
  enum class Pass { forward, backward, either };

  std::string name;
  std::string summary;
  Scope scope;
  Size largest = Size::medium;
  Prepare prepare = nullptr;  // a variant's suite may replace it
  bool is_promise = false;    // breaking it is only a finding, unless it is required
  Size smallest = Size::tiny;
  Pass pass = Pass::forward;
  std::string claimed_as = {};    // the name in a schema's claims, if it is another
  int64_t large_cases = 0;        // if above 0, it runs only under --large, on this many cases
  std::string needs_tensor = {};  // if set, it is about the presentation that this one chooses

  bool applies_to(const Variant& variant) const;
  bool runs_with(bool gradients) const {
    return pass != (gradients ? Pass::forward : Pass::backward);
  }
};

inline bool is_agreement(std::string_view property) {
  return property == kAgreement || property == kGradients;
}

const std::vector<Property>& all_properties();
const Property& find_property(std::string_view name);

// The check of a property for one subject. Empty for a property that every case shows.
Check prepare_check(const Property& property, Subject& subject);

}  // namespace attncheck
