#include "selftest/faults/catalogue.h"

#include "selftest/faults/append_codes.h"
#include "selftest/faults/kernels.h"
#include "selftest/faults/memory.h"
#include "selftest/faults/quantizing.h"
#include "selftest/faults/selection.h"
#include "selftest/faults/stored.h"
#include "selftest/faults/table.h"
#include "selftest/faults/weighting.h"

namespace attncheck {
namespace {

std::vector<DType> dtypes_of(faults::Types types) {
  switch (types) {
    case faults::Types::half:
      return {DType::f16, DType::bf16};
    case faults::Types::f16:
      return {DType::f16};
    case faults::Types::bf16:
      return {DType::bf16};
    case faults::Types::f32:
      return {DType::f32};
    case faults::Types::wide_range:
      return {DType::f32, DType::bf16};
    default:
      return {DType::f32, DType::f16, DType::bf16};
  }
}

ImplementationPtr implementation_of(const faults::Group& group, const faults::Entry& entry,
                                    const Traits& traits) {
  if (entry.own_kernel != nullptr) {
    return make_implementation(traits, {{group.variant, entry.own_kernel}});
  }
  if (group.paged) {
    return faults::paged_with_quirks(traits, entry.quirks);
  }
  return faults::with_quirks(traits, entry.quirks,
                             std::string_view(group.kind) == faults::kBackward);
}

FaultyKernel make_kernel(const faults::Group& group, const faults::Entry& entry) {
  const faults::Conditions& conditions = entry.conditions;
  const Traits traits{
      .name = entry.name,
      .summary = entry.description,
      .variants = {group.variant},
      .contract = Contract::parse(conditions.contract),
      .asks_for = group.specialties ? faults::specialties_of(group.variant) : Names()};
  return {.name = entry.name,
          .kind = group.kind,
          .description = entry.description,
          .variant = group.variant,
          .dtypes = dtypes_of(conditions.types),
          .required = conditions.required == nullptr ? Names{} : Names{conditions.required},
          .implementation = implementation_of(group, entry, traits)};
}

std::vector<FaultyKernel> make_catalogue() {
  std::vector<FaultyKernel> kernels;
  const std::vector tables = {
#define ATTNCHECK_VARIANT(name) faults::name##_faults,
#include "selftest/faults/tables.inc"
      faults::core_faults,       faults::packing_faults,  faults::layer_faults,
      faults::backward_faults,   faults::autograd_faults, faults::real_shape_faults,
      faults::real_value_faults, faults::paging_faults};
  for (const auto table : tables) {
    for (const faults::Group& group : table()) {
      for (const faults::Entry& entry : group.entries) {
        kernels.push_back(make_kernel(group, entry));
      }
    }
  }
  std::ranges::move(faults::selection_faults(), std::back_inserter(kernels));
  std::ranges::move(faults::stored_faults(), std::back_inserter(kernels));
  std::ranges::move(faults::weighting_faults(), std::back_inserter(kernels));
  std::ranges::move(faults::quantizing_append_faults(), std::back_inserter(kernels));
  std::ranges::move(faults::quantizing::planted_faults(), std::back_inserter(kernels));
  for (const FaultyKernel& kernel : faults::memory_faults()) {
    kernels.push_back(kernel);
  }
  return kernels;
}

}  // namespace

const std::vector<FaultyKernel>& faulty_kernels() {
  static const std::vector<FaultyKernel> kKernels = make_catalogue();
  return kKernels;
}

}  // namespace attncheck
