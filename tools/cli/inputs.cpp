#include "tools/cli/inputs.h"

#include "core/error.h"
#include "core/expressions/captured.h"
#include "core/layout.h"
#include "core/stored/requests.h"
#include "properties/gate/schedule.h"
#include "properties/presentations/presentation_suite.h"
#include "tools/cli/layout_advice.h"
#include "tools/cli/loose_files.h"
#include "tools/cli/loose_names.h"
#include "tools/cli/loose_params.h"

namespace attncheck::cli {
namespace {

TensorMap under_own_names(const Case& gathered) {
  TensorMap renamed;
  for (const auto& [given, tensor] : gathered.inputs) {
    const std::string name = input_name(find_variant(gathered.variant), given);
    if (!renamed.emplace(name, tensor).second) {
      refuse("tensor '{}' is given twice, under different names", name);
    }
  }
  return renamed;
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
  add_loose_inputs(options, gathered);
  add_params(Params::from_assignments(options.params), "--param", gathered);
  gathered.params = with_captured_files(gathered.params, options);
  return gathered;
}

// A schema stops at the first tensor that is missing, so ask the generator for a whole case.
Names needed_tensors(const Case& gathered) {
  const Recipe recipe{.variant = gathered.variant, .property = kAgreement};
  const Limits limits{.params = gathered.params, .arguments = Names()};
  Names needed;
  for (const TensorSpec& spec : generate_first_fit(recipe, limits).problem.input_specs) {
    if (!spec.optional && spec.role != TensorRole::scale) {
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
  for (const TensorSchema& input : find_variant(gathered.variant).inputs) {
    const auto is_given = [&](const std::string& name) {
      return name == input.name || gathered.inputs.contains(name);
    };
    if (!input.replaced_by.empty() && !gathered.inputs.contains(input.name) &&
        !gathered.params.is_set(input.replaced_by) && std::ranges::all_of(needed, is_given)) {
      refuse("{}. A case of {} has {}, or --param {}=N in place of {}. Pass --input {}=FILE",
             error.what(), gathered.variant, join(needed), input.replaced_by, input.name,
             input.name);
    }
  }
  refuse("{}. A case of {} has {}. Name the tensors when saving them, or pass --input NAME=FILE",
         error.what(), gathered.variant, join(needed));
}

// Only zeros in a floating type read well in both ways, and the two are opposites.
void refuse_ambiguous_mask(const Case& gathered) {
  const auto mask = gathered.inputs.find("mask");
  if (mask != gathered.inputs.end() && is_float(mask->second.dtype()) && mask->second.size() > 0 &&
      !find_element(mask->second, [](double x) { return x != 0; })) {
    refuse(
        "tensor 'mask' is ambiguous: it is {} and holds only zeros. As an additive mask it hides "
        "no key: leave it out, or pass it to softmax as `bias`. As `mask`, where 1 means visible, "
        "it hides every key: save it as bool if you mean that",
        name_of(mask->second.dtype()));
  }
}

bool is_valid_when_exchanged(Case gathered) try {
  for (auto& [name, tensor] : gathered.inputs) {
    tensor = Layout::parse({"bshd"}).convert(name, tensor, find_variant(gathered.variant));
  }
  validate(gathered);
  return true;
} catch (const InputError&) {
  return false;
}

Problem validate_in_layout(const Case& gathered, const Names& layout) try {
  return validate_loose(gathered);
} catch (const InputError& error) {
  if (!is_valid_when_exchanged(gathered)) {
    throw;
  }
  refuse("{}. The case is valid with sequence and heads exchanged: {}", error.what(),
         advice_to_exchange_all(layout));
}

Problem validate_unquantized(const Case& unquantized, const Problem& quantized) try {
  const Problem problem = validate(unquantized);
  for (const char* name : {"q", "k", "v"}) {
    if (problem.input(name).shape() != quantized.input(name).shape()) {
      refuse("'{}' has the shape {} in place of {}", name, to_string(problem.input(name).shape()),
             to_string(quantized.input(name).shape()));
    }
  }
  return problem;
} catch (const InputError& error) {
  refuse("with the unquantized inputs: {}", error.what());
}

}  // namespace

std::vector<Problem> load_problems(const Options& options) {
  return problems_of(options, gather_case(options));
}

std::vector<Problem> problems_of(const Options& options, Case gathered) {
  gathered.params = with_captured_from(gathered.params, gathered.inputs);
  gathered.inputs = under_own_names(gathered);
  const Layout layout = Layout::parse(options.layout);
  Names tensors;
  for (auto& [name, tensor] : gathered.inputs) {
    tensor = layout.convert(name, tensor, find_variant(gathered.variant));
    tensors.push_back(name);
  }
  refuse_ambiguous_mask(gathered);
  const TypeRequests types = TypeRequests::parse(options.dtypes);
  const std::optional<Case> unquantized = take_unquantized(gathered, types.by_name);
  const Problem problem =
      validate_in_layout(with_quantized_types(gathered, types.by_name), options.layout);
  for (const TensorSpec& spec : problem.output_specs) {
    tensors.push_back(spec.name);
  }
  layout.require_known(tensors);

  TypeRequest request{.by_name = types.by_name};
  std::erase_if(request.by_name, [&](const auto& named) {
    return is_quantized(named.second) && problem.variant->find_input(named.first) != nullptr;
  });
  std::vector<Problem> problems;
  for (const DType storage : types.storages) {
    request.storage = storage;
    problems.push_back(with_types(problem, request));
  }
  if (problems.empty()) {
    problems.push_back(request.by_name.empty() ? problem : with_types(problem, request));
  }
  const Limits limits{.dims = DimRules::parse(options.dims), .needed = listed_in(options.always)};
  limits.dims.require_known(problem.variant->dim_names());
  for (Problem& one : problems) {
    one = presented_as_needed(one, limits.needed, limits.dims, /*seed=*/0);
    if (const auto objection = limits.objection(one)) {
      refuse("the case does not fit the options: {}", *objection);
    }
    if (unquantized) {
      one.unquantized = std::make_shared<Problem>(validate_unquantized(*unquantized, one));
    }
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
    try {
      results.back().outputs.merge(read_in_layout(options, problem, loose.outputs));
    } catch (const InputError& error) {
      refuse("{}: {}", loose.path, error.what());
    }
    open = loose.named;
  }
  return results;
}

TensorMap convert_layout(const Options& options, const Problem& problem, const TensorMap& outputs) {
  const Layout layout = Layout::parse(options.layout);
  TensorMap converted;
  for (const auto& [name, tensor] : outputs) {
    converted[name] = layout.convert(name, tensor, *problem.variant);
  }
  return converted;
}

TensorMap read_in_layout(const Options& options, const Problem& problem, const TensorMap& saved) {
  TensorMap outputs = convert_layout(options, problem, saved);
  for (const TensorSpec& spec : problem.output_specs) {
    const auto found = outputs.find(spec.name);
    // Servers and NumPy keep 8-bit types as bytes.
    if (found != outputs.end() && found->second.dtype() == DType::u8 && is_quantized(spec.dtype)) {
      found->second = found->second.viewed_as(spec.dtype);
    }
    if (found != outputs.end() && found->second.rank() >= 3 &&
        found->second.shape() != spec.shape &&
        found->second.swap_axes(1, 2).shape() == spec.shape) {
      const Tensor& given = saved.at(spec.name);
      std::string advice = advice_to_exchange(spec.name, options.layout);
      // --layout bshd leaves lse as it is, so lse may be the only tensor that was read rightly.
      if (spec.name == "lse" && is_valid_when_exchanged(problem.to_case())) {
        advice = fmt::format("{}. If only lse has them the other way round, {}",
                             advice_to_exchange_all(options.layout), advice);
      }
      refuse("output '{}': expected shape {}, found {}. Sequence and heads are exchanged: {}",
             spec.name, to_string(given.swap_axes(1, 2).shape()), to_string(given.shape()), advice);
    }
  }
  return outputs;
}

}  // namespace attncheck::cli
