#include "core/case.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/expressions/captured.h"

namespace attncheck {
namespace {

constexpr const char* kEntry = "attncheck";
constexpr const char* kOutputTypes = "output_types";
constexpr std::string_view kExpected = "expected.";
constexpr std::string_view kBudget = "budget.";

}  // namespace

bool holds_case(const TensorFile& file) {
  return file.metadata.contains(kEntry);
}

Case case_from(const TensorFile& file) {
  if (!holds_case(file)) {
    refuse(
        "not a case: it has no '{}' metadata entry. Pass loose tensors as --variant NAME "
        "--input FILE",
        kEntry);
  }
  const Params entry = Params::parse(file.metadata.at(kEntry));
  if (!entry.has("format") || entry.json().at("format") != kCaseFormat) {
    refuse("case format: this release reads format {}, found {}", kCaseFormat,
           entry.has("format") ? entry.json().at("format").dump() : "none");
  }
  if (!entry.has("variant")) {
    refuse("the '{}' metadata entry names no variant", kEntry);
  }
  Case loaded{.variant = entry.text("variant"),
              .params = entry.nested("params"),
              .annotations = entry.without("format").without("variant").without("params"),
              .metadata = file.metadata};
  loaded.metadata.erase(kEntry);
  loaded.annotations = loaded.annotations.without(kOutputTypes);
  const Params types = entry.nested(kOutputTypes);
  for (const auto& item : types.json().items()) {
    loaded.output_types[item.key()] =
        parse_float_type(item.value().is_string() ? item.value().get<std::string>() : "");
  }
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with(kExpected)) {
      loaded.expected[name.substr(kExpected.size())] = tensor;
    } else if (name.starts_with(kBudget)) {
      loaded.budgets[name.substr(kBudget.size())] = tensor;
    } else {
      loaded.inputs[name] = tensor;
    }
  }
  loaded.params = with_captured_from(loaded.params, loaded.inputs);
  return loaded;
}

Case load_case(const std::filesystem::path& path) {
  const TensorFile file = read_safetensors(path);
  try {
    return case_from(file);
  } catch (const InputError& error) {
    refuse("{}: {}", path.string(), error.what());
  }
}

TensorFile file_from(const Case& stored) {
  TensorFile file{stored.inputs, stored.metadata};
  for (const auto& [name, captured] : stored.params.captured()) {
    file.tensors[std::string(kCapturedPrefix) + name] = captured->tensor;
  }
  for (const auto& [name, tensor] : stored.expected) {
    file.tensors[std::string(kExpected) + name] = tensor;
  }
  for (const auto& [name, tensor] : stored.budgets) {
    file.tensors[std::string(kBudget) + name] = tensor;
  }
  Params entry = stored.annotations.with_integer("format", kCaseFormat)
                     .with_word("variant", stored.variant)
                     .with_json("params", stored.params.json());
  nlohmann::json types = nlohmann::json::object();
  for (const auto& [name, dtype] : stored.output_types) {
    types[name] = name_of(dtype);
  }
  entry = types.empty() ? entry : entry.with_json(kOutputTypes, types);
  file.metadata[kEntry] =
      entry.json().dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return file;
}

void save_case(const std::filesystem::path& path, const Case& stored) {
  write_safetensors(path, file_from(stored));
}

}  // namespace attncheck
