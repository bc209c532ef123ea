// The rows from which the catalogue of faulty kernels is made.
#pragma once

#include <span>
#include <vector>

#include "core/problem.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

enum class Types { all, half, f16, bf16, f32, wide_range };

// When a deviation counts as a fault.
struct Conditions {
  Types types = Types::all;
  const char* contract = "fused";  // the one that the kernel claims
  const char* required = nullptr;  // an optional promise
};

struct Entry {
  const char* name;
  const char* description;
  Quirks quirks;
  Conditions conditions = {};
  // For a fault that no quirk describes.
  void (*own_kernel)(const Problem&, const TensorMap&) = nullptr;
};

// The kind of the faults whose kernels give gradients.
inline constexpr const char* kBackward = "backward";

// The kind of those that need more heads, items, channels or tokens than a small case has.
inline constexpr const char* kRealShapes = "real shapes";

struct Group {
  const char* variant;
  const char* kind;
  std::span<const Entry> entries;
  bool paged = false;        // its kernels take a paged cache
  bool specialties = false;  // they ask for those of the variant, and run on no other cases
};

inline Group of_specialties(const char* variant, const char* kind, std::span<const Entry> entries) {
  return {.variant = variant, .kind = kind, .entries = entries, .specialties = true};
}

#define ATTNCHECK_VARIANT(name) std::vector<Group> name##_faults();
#include "selftest/faults/tables.inc"

// Tables that span variants.
std::vector<Group> core_faults();  // of the other cores
std::vector<Group> packing_faults();
std::vector<Group> paging_faults();
std::vector<Group> layer_faults();
std::vector<Group> backward_faults();  // of softmax and linear
std::vector<Group> autograd_faults();  // of the other variants' gradients
std::vector<Group> real_shape_faults();
std::vector<Group> real_value_faults();

}  // namespace attncheck::faults
