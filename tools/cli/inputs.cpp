#include "tools/cli/inputs.h"

#include "core/error.h"
#include "core/layout.h"
#include "properties/gate/schedule.h"
#include "tools/cli/loose_files.h"

namespace attncheck::cli {
namespace {

// np.savez(FILE, q=q, causal=True) stores the parameter as an array of rank 0.
void move_scalars_to_params(Case& gathered) {
  for (const ParamSpec& spec : find_variant(gathered.variant).params) {
    const auto found = gathered.inputs.find(spec.name);
    if (found == gathered.inputs.end() || found->second.rank() != 0 ||
        gathered.params.has(spec.name)) {
      continue;
    }
    const double value = found->second.at({});
    gathered.params = spec.kind == ParamSpec::Kind::flag && (value == 0 || value == 1)
                          ? gathered.params.with_flag(spec.name, value == 1)
                          : gathered.params.with_real(spec.name, value);
    gathered.inputs.erase(found);
  }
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
  add_loose_inputs(options, gathered.inputs);
  move_scalars_to_params(gathered);
  const Params fixed = Params::from_assignments(options.params);
  for (const std::string& name : fixed.conflicts(gathered.params)) {
    refuse("--param {}={} conflicts with the case, which has {}", name, fixed.text(name),
           gathered.params.text(name));
  }
  gathered.params = gathered.params.merged(fixed);
  return gathered;
}

// A schema stops at the first tensor that is missing, so ask the generator for a whole case.
Names needed_tensors(const Case& gathered) {
  const Recipe recipe{.variant = gathered.variant, .property = kAgreement, .probe = "random"};
  const Limits limits{.params = gathered.params, .arguments = Names()};
  Names needed;
  for (const TensorSpec& spec : generate_first_fit(recipe, limits).problem.input_specs) {
    if (!spec.optional) {
      needed.push_back(spec.name);
    }
  }
  return needed;
}

Problem validate_loose(const Case& gathered) try {
  return validate(gathered);
} catch (const InputError& error) {
  if (std::string_view(error.what()).find("' is missing") == std::string_view::npos) {
    throw;
  }
  const Names needed = needed_tensors(gathered);
  for (const std::string& wanted : needed) {
    for (const auto& [name, tensor] : gathered.inputs) {
      if (!gathered.inputs.contains(wanted) && name.ends_with("." + wanted)) {
        refuse("{}: tensor '{}' is missing, but there is '{}'. Choose a layer, as with --prefix {}",
               gathered.variant, wanted, name, name.substr(0, name.size() - wanted.size()));
      }
    }
  }
  refuse("{}. A case of {} has {}. Name the tensors when saving them, or pass --input NAME=FILE",
         error.what(), gathered.variant, join(needed));
}

}  // namespace

std::vector<Problem> load_problems(const Options& options) {
  return problems_of(options, gather_case(options));
}

std::vector<Problem> problems_of(const Options& options, Case gathered) {
  const Layout layout = Layout::parse(options.layout);
  Names tensors;
  for (auto& [name, tensor] : gathered.inputs) {
    tensor = layout.convert(name, tensor, find_variant(gathered.variant).per_head);
    tensors.push_back(name);
  }
  const Problem problem = validate_loose(gathered);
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

Contract contract_for_results(const Options& options) {
  return options.precision.empty() ? Contract::fused() : Contract::parse(options.precision);
}

std::vector<SavedResult> load_results(const Options& options, const Problem& problem) {
  const Contract contract = contract_for_results(options);
  std::vector<SavedResult> results;
  bool open = false;
  for (const std::string& text : options.outputs) {
    const LooseResult loose = read_loose_result(options, problem, text);
    if (!open || !loose.named || results.back().outputs.contains(loose.outputs.begin()->first)) {
      results.push_back({loose.path, {}, contract});
    }
    results.back().outputs.merge(convert_layout(options, problem, loose.outputs));
    open = loose.named;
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
