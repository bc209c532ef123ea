// Designs whose numbers are ordinary in f32 and bf16, and outside f16's range.
#include "core/problem.h"
#include "golden/designs/design.h"

namespace attncheck::golden {
namespace {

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
  if (!family.values.empty()) {
    designs.push_back(sized("huge-values", "values that overflow f16", family.values, 0x1p17));
    designs.push_back(sized("tiny-values", "values that underflow f16", family.values, 0x1p-26));
  }
  if (!family.with_gradients.empty()) {
    // Training gives 1e-5 to 1e-9, and the usual first loss scale is 2^16.
    designs.push_back(
        sized("grad-tiny", "backward: a grad_out that underflows f16", kGradOut, 0x1p-26));
  }
  if (family.has_huge_gradients) {
    designs.push_back(
        sized("grad-huge", "backward: a grad_out that overflows f16", kGradOut, 0x1p16));
  }
  return family;
}

}  // namespace attncheck::golden
