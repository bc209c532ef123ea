// Designs whose numbers are ordinary in f32 and bf16, and outside f16's range.
#include <map>

#include "core/problem.h"
#include "golden/designs/design.h"

namespace attncheck::golden {
namespace {

// The tensor whose size the output follows, or that is normalized.
const std::map<std::string, std::string> kValuesOf = {{"softmax", "v"},        {"linear", "v"},
                                                      {"gated_delta", "v"},    {"rope", "x"},
                                                      {"axial_contract", "x"}, {"rmsnorm", "x"}};

Design sized(const char* name, const char* exposes, const std::string& tensor, double deviation) {
  return {.name = name,
          .exposes = exposes,
          .choices = {{tensor, normal(deviation)}},
          .not_in = {DType::f16},
          .gradients = tensor == kGradOut};
}

}  // namespace

Family with_magnitude_designs(Family family) {
  std::vector<Design>& designs = family.designs;
  if (const auto values = kValuesOf.find(family.variant); values != kValuesOf.end()) {
    designs.push_back(sized("huge-values", "values that overflow f16", values->second, 0x1p17));
    designs.push_back(sized("tiny-values", "values that underflow f16", values->second, 0x1p-26));
  }
  // Training gives 1e-5 to 1e-9, and the usual first loss scale is 2^16.
  designs.push_back(
      sized("grad-tiny", "backward: a grad_out that underflows f16", kGradOut, 0x1p-26));
  if (family.variant == "softmax") {
    designs.push_back(
        sized("grad-huge", "backward: a grad_out that overflows f16", kGradOut, 0x1p16));
  }
  return family;
}

}  // namespace attncheck::golden
