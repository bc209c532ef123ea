#include "tools/cli/inputs.h"

#include <filesystem>

#include "core/error.h"
#include "core/layout.h"

namespace attncheck::cli {
namespace {

struct FileArgument {
  std::string tensor;  // empty for every tensor of the file
  std::string path;
};

// A path may itself hold '=', so a file that exists wins over NAME=FILE.
FileArgument parse_file_argument(const std::string& text) {
  const size_t equals = text.find('=');
  std::error_code ignored;
  if (equals == std::string::npos || std::filesystem::exists(text, ignored)) {
    return {"", text};
  }
  return {text.substr(0, equals), text.substr(equals + 1)};
}

TensorMap read_tensors(const FileArgument& argument) {
  TensorMap tensors = read_safetensors(argument.path).tensors;
  if (argument.tensor.empty()) {
    return tensors;
  }
  if (tensors.contains(argument.tensor) || tensors.size() == 1) {
    return {{argument.tensor,
             tensors.size() == 1 ? tensors.begin()->second : tensors.at(argument.tensor)}};
  }
  Names found;
  for (const auto& [name, tensor] : tensors) {
    found.push_back(name);
  }
  refuse("{}: expected a tensor '{}' or a single tensor, found: {}", argument.path, argument.tensor,
         join(found));
}

Case gather_case(const Options& options) {
  if (options.case_file.empty() && (options.variants.empty() || options.inputs.empty())) {
    refuse("expected a case file, or --variant with --input files");
  }
  Case gathered = options.case_file.empty() ? Case{.variant = options.variants[0]}
                                            : load_case(options.case_file);
  for (const std::string& variant : options.variants) {
    if (variant != gathered.variant) {
      refuse("--variant {} conflicts with the case, which is {}", variant, gathered.variant);
    }
  }
  const Params fixed = Params::from_assignments(options.params);
  for (const std::string& name : fixed.conflicts(gathered.params)) {
    refuse("--param {}={} conflicts with the case, which has {}", name, fixed.text(name),
           gathered.params.text(name));
  }
  gathered.params = gathered.params.merged(fixed);
  for (const std::string& text : options.inputs) {
    for (const auto& [name, tensor] : read_tensors(parse_file_argument(text))) {
      if (!gathered.inputs.emplace(name, tensor).second) {
        refuse("--input {}: tensor '{}' is given twice", text, name);
      }
    }
  }
  return gathered;
}

}  // namespace

std::vector<Problem> load_problems(const Options& options) {
  Case gathered = gather_case(options);
  const Layout layout = Layout::parse(options.layout);
  Names tensors;
  for (auto& [name, tensor] : gathered.inputs) {
    tensor = layout.convert(name, tensor, find_variant(gathered.variant).per_head);
    tensors.push_back(name);
  }
  const Problem problem = validate(gathered);
  for (const TensorSpec& spec : problem.output_specs) {
    tensors.push_back(spec.name);
  }
  layout.require_known(tensors);

  TypeRequest request;
  std::vector<DType> storages;
  for (const std::string& item : options.dtypes) {
    const Names sides = split(item, '=');
    if (sides.size() == 2) {
      request.by_name[sides[0]] = parse_float_type(sides[1]);
    } else {
      storages.push_back(parse_float_type(item));
    }
  }
  std::vector<Problem> problems;
  for (const DType storage : storages) {
    request.storage = storage;
    problems.push_back(with_types(problem, request));
  }
  if (problems.empty()) {
    problems.push_back(request.by_name.empty() ? problem : with_types(problem, request));
  }
  return problems;
}

std::vector<SavedResult> load_results(const Options& options, const Problem& problem) {
  const Contract contract =
      options.precision.empty() ? Contract::fused() : Contract::parse(options.precision);
  std::vector<SavedResult> results;
  bool open = false;
  for (const std::string& text : options.outputs) {
    const FileArgument argument = parse_file_argument(text);
    const bool named = !argument.tensor.empty();
    if (!open || !named || results.back().outputs.contains(argument.tensor)) {
      results.push_back({argument.path, {}, contract});
    }
    results.back().outputs.merge(convert_layout(options, problem, read_tensors(argument)));
    open = named;
  }
  return results;
}

TensorMap convert_layout(const Options& options, const Problem& problem, const TensorMap& outputs) {
  const Layout layout = Layout::parse(options.layout);
  TensorMap converted;
  for (const auto& [name, tensor] : outputs) {
    converted[name] = layout.convert(name, tensor, problem.variant->per_head);
  }
  return converted;
}

}  // namespace attncheck::cli
