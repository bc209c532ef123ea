// A validated case. Everything downstream trusts its shapes and parameters.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/case.h"
#include "core/mods.h"
#include "core/variant.h"

namespace attncheck {

// A case that holds this input also asks for the gradient of each floating input.
inline constexpr const char* kGradOut = "grad_out";
inline constexpr std::string_view kGradientPrefix = "grad.";

inline std::string gradient_of(std::string_view input) {
  return std::string(kGradientPrefix).append(input);
}

inline bool is_gradient(std::string_view output) {
  return output.starts_with(kGradientPrefix);
}

// The input that an output is the gradient of.
inline std::string_view differentiated_by(std::string_view gradient) {
  return gradient.substr(kGradientPrefix.size());
}

// A tensor of one case.
struct TensorSpec {
  std::string name;
  TensorRole role;
  Names axes;  // a dimension's name for each axis, such as B, Hq, Lq, D
  Shape shape;
  DType dtype;
  bool broadcasts = false;  // an axis of size 1 stands for the whole dimension
  bool optional = false;
  bool constant = false;  // it has no gradient, though it is floating

  std::optional<int> axis_of(std::string_view dim) const;
  // The size of the last axis. A scalar is a row of one.
  int64_t row_width() const { return shape.empty() ? 1 : shape.back(); }
};

// Where a dimension that was cut down lies in the whole case.
struct Origin {
  int64_t first;
  int64_t whole;
};

struct Problem {
  const Variant* variant = nullptr;
  DType storage = DType::f32;  // the type of `q` or `x`, or for a quantized `q` one of 16 bits
  Params given;                // as the case states them
  Params params;               // all of them, with defaults such as `scale` worked out
  TensorMap inputs;            // may be strided; masks and biases keep their broadcast shape
  std::vector<TensorSpec> input_specs;
  std::vector<TensorSpec> output_specs;  // `out` is first, if any, and gradients are last
  Names absent;                          // the optional tensors that the case lacks
  std::map<std::string, int64_t, std::less<>> dims;
  Mods mods = {};
  // Set only for the oracle, when it judges part of a case. Kernels always get whole cases.
  std::map<std::string, Origin, std::less<>> origins;
  // Also of a part: the inputs before they were cut, over which a kernel's own scales may run.
  std::shared_ptr<const TensorMap> uncut_inputs = {};
  // See core/presentations/presentation.h.
  std::shared_ptr<const Example> example = {};
  bool is_presented = false;
  bool is_stored = false;  // see core/stored/stored.h
  TypesByName output_types = {};
  // The same case before its inputs were quantized, if the user has given that too.
  std::shared_ptr<const Problem> unquantized = {};

  const Tensor& input(std::string_view name) const;
  // Null for an optional tensor that the case lacks.
  const Tensor* find(std::string_view name) const;
  // In which a kernel gets an input.
  DType stored_type(std::string_view name) const;
  int64_t dim(std::string_view name) const;
  Origin origin(std::string_view dim_name) const;
  // origin(axis).first, also for an axis that is named by its size.
  int64_t first_along(std::string_view axis) const;
  const TensorSpec& input_spec(std::string_view name) const;
  const TensorSpec& output_spec(std::string_view name) const;

  bool has_gradients() const { return find(kGradOut) != nullptr; }
  // Without `grad_out` and the gradients.
  Problem forward() const;

  Case to_case() const;
  TensorMap allocate_outputs() const;

  // "B=1 Hq=2 Lq=67"
  std::string describe_dims() const;
};

// Throws InputError, naming the tensor or parameter, what was expected and what was found. A
// presented case is read back to its plain problem.
Problem validate(const Case& unchecked);

// Kernels on a quantized `q` work in 16 bits, and return bf16 unless they are asked for f16.
DType storage_for(DType first_input, const TypesByName& output_types);

// What --dtype asks for: a storage type, and types for tensors by name.
struct TypeRequest {
  std::optional<DType> storage;
  TypesByName by_name;
};

// The problem with its floating inputs rounded as requested. Refuses a value that overflows.
Problem with_types(const Problem& problem, const TypeRequest& request);

}  // namespace attncheck
