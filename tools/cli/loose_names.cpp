#include "tools/cli/loose_names.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "core/problem.h"

namespace attncheck::cli {
namespace {

std::map<std::string, std::string> schema_names_by_other_name() {
  std::map<std::string, std::string> names;
  const auto add = [&](const Names& others, const std::string& own) {
    for (const std::string& other : others) {
      const auto has_it = [&](const Variant& any) { return any.find_input(other) != nullptr; };
      if (std::ranges::none_of(all_variants(), has_it)) {
        names[other] = own;
      }
    }
  };
  for (const Variant& variant : all_variants()) {
    for (const ParamSpec& param : variant.params) {
      add(param.other_names, param.name);
    }
    for (const TensorSchema& input : variant.inputs) {
      add(input.other_names, input.name);
      add(input.other_gradient_names, gradient_of(input.name));
    }
    for (const TensorSchema& output : variant.outputs) {
      add(output.other_names, output.name);
      add(output.other_gradient_names, kGradOut);
    }
  }
  return names;
}

}  // namespace

std::string schema_name(std::string name) {
  static const auto kSchemaNames = schema_names_by_other_name();
  for (char& letter : name) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return kSchemaNames.contains(name) ? kSchemaNames.at(name) : name;
}

std::string input_name(const Variant& variant, const std::string& name) {
  const std::string general = schema_name(name);
  for (const TensorSchema& input : variant.inputs) {
    if (input.name == general || contains(input.other_names, general)) {
      return input.name;
    }
  }
  return name;
}

bool may_be_floating(const std::string& name) {
  return std::ranges::all_of(all_variants(), [&](const Variant& variant) {
    const TensorSchema* input = variant.find_input(name);
    return input == nullptr || input->is_floating();
  });
}

bool is_layer_input(const std::string& name) {
  return name == kGradOut || std::ranges::any_of(all_variants(), [&](const Variant& variant) {
           return variant.has_weights && variant.find_input(name) != nullptr;
         });
}

bool is_output(const Variant& variant, const std::string& name) {
  const auto returns_it = [&](const Variant& any) { return any.find_output(name) != nullptr; };
  return is_gradient(name) || (variant.find_input(input_name(variant, name)) == nullptr &&
                               std::ranges::any_of(all_variants(), returns_it));
}

}  // namespace attncheck::cli
