#include "properties/variants/magnitudes.h"

#include <cmath>

#include "core/contract.h"

namespace attncheck::suites {

double value_size(Draft& draft, double headroom) {
  const bool half = draft.dtype() == DType::f16;
  if (draft.has(Edge::huge_values)) {
    // Element::normal() stays under 3.5, so 2^14 is the most that f16 holds. At 2^40, a product of
    // two values is still inside f32.
    const double size = half ? 0x1p14 : draft.one_of("huge size", {0x1p17, 0x1p40});
    return std::exp2(std::ilogb(half ? size / headroom : size));
  }
  if (draft.has(Edge::tiny_values)) {
    // In f16, two thirds of them are subnormal.
    return half ? 0x1p-14 : draft.one_of("tiny size", {0x1p-26, 0x1p-40});
  }
  return 1;
}

double grad_out_size(Draft& draft) {
  const bool half = draft.dtype() == DType::f16;
  if (draft.has(Edge::tiny_grad_out)) {
    // 1e-5 to 1e-9. In f16, loss scaling keeps it above the subnormals.
    return half ? 0x1p-8 : draft.one_of("grad_out size", {0x1p-23, 0x1p-17, 0x1p-30});
  }
  if (draft.has(Edge::huge_grad_out)) {
    // The usual first loss scale is 2^16. In f16 it is lowered until the sums fit.
    return half ? 0x1p6 : 0x1p16;
  }
  return 1;
}

double key_size(Draft& draft) {
  if (!draft.has(Edge::huge_keys)) {
    return 1;
  }
  // Past f16's range in the other types. In f16 the small side stays clear of the subnormals.
  const double size = draft.dtype() == DType::f16 ? 0x1p7 : 0x1p20;
  return draft.chance("the queries are the huge ones", 0.5) ? 1 / size : size;
}

Fill with_edges(Draft& draft, const Fill& fill, double factor) {
  const bool outliers = draft.has(Edge::outlier_channels);
  const bool zeros = draft.has(Edge::zero_rows);
  if (!outliers && !zeros && factor == 1) {
    return fill;
  }
  return [=](const Element& e) {
    // Models have one or two in a head, which keep their sign from token to token.
    const double value = outliers && e[-1] % 61 == 1 ? 96 + 8 * fill(e) : fill(e);
    return zeros && e[-2] % 3 == 0 ? 0 : factor * value;
  };
}

void choose_scale(Draft& draft, const Names& usual, double probability) {
  if (draft.may_choose("scale") && draft.has(Edge::negative_scale)) {
    return draft.choose("scale", {"-0.125", "-1"}, 0.5);
  }
  draft.choose("scale", usual, probability);
}

double lowest_number(DType dtype) {
  return -format_of(dtype).largest;
}

}  // namespace attncheck::suites
