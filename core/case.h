// A case as it is stored or generated, before validation.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "core/params.h"
#include "core/safetensors.h"
#include "core/tensor.h"

namespace attncheck {

inline constexpr int kCaseFormat = 1;

struct Example;

using TypesByName = std::map<std::string, DType, std::less<>>;

struct Case {
  std::string variant;
  Params params;
  TensorMap inputs;
  TensorMap expected;  // stored as expected.OUTPUT
  TensorMap budgets;   // stored as budget.OUTPUT
  Params annotations;  // further keys of the `attncheck` metadata entry, such as `replay`
  Metadata metadata;   // other metadata entries, kept as they are
  // Of a case that is derived from a presented one. No file holds it.
  std::shared_ptr<const Example> example = {};
  TypesByName output_types = {};  // of those that do not have their usual one
};

bool holds_case(const TensorFile& file);
Case case_from(const TensorFile& file);
TensorFile file_from(const Case& stored);

Case load_case(const std::filesystem::path& path);
void save_case(const std::filesystem::path& path, const Case& stored);

}  // namespace attncheck
