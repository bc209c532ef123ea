// One kernel per variant. Each is correct until its quirks name a fault.
#pragma once

#include "core/implementation.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

#define ATTNCHECK_VARIANT(name) \
  void run_##name(const Problem& problem, const TensorMap& outputs, const Quirks& quirks);
#include "selftest/faults/variants.inc"

using Runner = decltype(&run_softmax);

void run_packed(const std::function<std::remove_pointer_t<Runner>>& run, const Problem& packed,
                const TensorMap& outputs, const Quirks& quirks);

// These run the forward pass too.
#define ATTNCHECK_VARIANT(name)                                                \
  void run_##name##_backward(const Problem& problem, const TensorMap& outputs, \
                             const Quirks& quirks);
#include "selftest/faults/backward_variants.inc"

// Those that have a kernel here, and those whose gradients come from a graph.
Names kernel_variants();
Names specialties_of(std::string_view variant);
Names autograd_variants();

// The kernels of `traits.variants` with these quirks. They decline f64.
ImplementationPtr with_quirks(Traits traits, const Quirks& quirks, bool differentiates = false);

// A softmax kernel that takes only a paged cache, in either spelling.
ImplementationPtr paged_with_quirks(Traits traits, const Quirks& quirks);

}  // namespace attncheck::faults
