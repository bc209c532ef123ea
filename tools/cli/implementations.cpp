#include "tools/cli/implementations.h"

#include <algorithm>

#include "core/error.h"
#include "core/presentations/presentation.h"
#include "core/tensor_files.h"
#include "optimized/builtins.h"
#include "properties/checks/properties.h"
#include "properties/gate/schedule.h"
#include "selftest/selftest.h"
#include "tools/adapters/pytorch_files.h"
#include "tools/adapters/user_kernel.h"
#include "tools/cli/commands.h"

namespace attncheck::cli {
namespace {

using adapters::UserKernel;

// A week, past which an alarm's seconds may overflow.
constexpr double kLongestTimeout = 604'800;

std::vector<Problem> examples_of(const Names& variants) {
  std::vector<Problem> examples;
  for (const std::string& variant : variants) {
    const Recipe recipe{.variant = variant, .property = kAgreement};
    examples.push_back(generate_first_fit(recipe, {}).problem);
  }
  return examples;
}

void require_valid_kernel_options(const Options& options) {
  if (options.timeout && !(*options.timeout > 0 && *options.timeout <= kLongestTimeout)) {
    refuse("--timeout: expected seconds above 0 and up to {:g}, found {:g}", kLongestTimeout,
           *options.timeout);
  }
  const Names libraries = {"torch", "numpy", "jax"};
  if (!options.arrays.empty() && !contains(libraries, options.arrays)) {
    refuse_unknown("library in --arrays", options.arrays, libraries);
  }
  const bool applies = std::ranges::any_of(options.implementations, [&](const std::string& name) {
    return adapters::names_user_kernel(name) || name == options.device;
  });
  if (!applies && !options.device.empty() && options.device != "cpu") {
    refuse("--device {} is for py:, lib: and exec:. The built-in GPU kernels are --impl cuda",
           options.device);
  }
}

ImplementationPtr open_users_kernel(const std::string& name, const Options& options) {
  adapters::KernelOptions kernel{.program = options.program,
                                 .python = options.python,
                                 .device = options.device,
                                 .arrays = options.arrays,
                                 .timeout = options.timeout,
                                 .layout = options.layout,
                                 .params = Params::from_assignments(options.params),
                                 .dims = options.dims,
                                 .guess_variant = options.variants.empty(),
                                 .gradients = options.gradients,
                                 .timed = options.command == "bench",
                                 .untrusted = options.untrusted,
                                 .interrupted = options.cancelled};
  if (options.command == "check") {
    kernel.examples = examples_of(options.variants.empty() ? variant_names() : options.variants);
    kernel.asks_for = listed_in(options.always);
  } else {
    // Handing it a case in a presentation is asking for that.
    for (const Variant& variant : all_variants()) {
      std::ranges::copy(presentation_markers(variant), std::back_inserter(kernel.asks_for));
    }
  }
  if (!options.caller.empty() && name == options.implementations.at(0)) {
    kernel.caller = options.caller.front();
    kernel.last_resort = options.caller.size() > 1 ? options.caller[1] : kernel.last_resort;
  }
  return adapters::open_user_kernel(name, kernel);
}

// A library may declare rules for variants that this run leaves out.
void follow_declaration(const UserKernel& kernel, GateOptions& gate) {
  const adapters::Declaration& declared = kernel.declaration();
  Names rules = gate.dims.items();
  for (const std::string& name : kernel.traits().variants) {
    const Variant& variant = find_variant(name);
    for (const std::string& param : declared.params.names()) {
      if (variant.has_param(param) && !gate.params.has(param)) {
        gate.params = gate.params.with_value_of(param, declared.params);
      }
    }
    for (const std::string& param : declared.replacements_in(variant)) {
      if (!gate.params.has(param) && !contains(gate.always, param)) {
        gate.always.push_back(param);
      }
    }
    for (const std::string& rule : declared.dims) {
      const std::string dim = split(rule, '=')[0];
      const auto is_for_dim = [&](const std::string& other) {
        return other.starts_with(dim + "=");
      };
      if (contains(variant.dim_names(), dim) && !contains(rules, rule) &&
          std::ranges::none_of(gate.dims.items(), is_for_dim)) {
        rules.push_back(rule);
      }
    }
  }
  gate.dims = DimRules::parse(rules);
  gate.types.insert(declared.types.begin(), declared.types.end());
}

}  // namespace

void find_helpers(Options& options) {
  options.program = std::filesystem::read_symlink("/proc/self/exe");
  if (const char* python = std::getenv("ATTNCHECK_PYTHON")) {
    options.python = python;
    set_pytorch_reader([program = options.program, python](const std::filesystem::path& path) {
      return adapters::read_pytorch_file(path, program, python);
    });
  }
}

std::vector<ImplementationPtr> listed_implementations() {
  std::vector<ImplementationPtr> all = builtin_implementations();
  all.insert(all.begin(), reference::reference_implementation());
  return all;
}

ImplementationPtr open_implementation(const std::string& name, const Options& options) {
  require_valid_kernel_options(options);
  if (adapters::names_user_kernel(name)) {
    return open_users_kernel(name, options);
  }
  Names known;
  for (const ImplementationPtr& implementation : listed_implementations()) {
    known.push_back(implementation->name());
    if (implementation->name() != name) {
      continue;
    }
    if (const auto& reason = implementation->traits().unavailable) {
      refuse("{} is unavailable: {}", name, *reason);
    }
    return implementation;
  }
  if (ImplementationPtr kernel = find_selftest_kernel(name)) {
    return kernel;
  }
  known.insert(known.end(), {"py:FILE:FUNCTION", "lib:PATH", "exec:COMMAND"});
  refuse_unknown("implementation", name, known);
}

std::vector<Candidate> select_candidates(const Options& options, Report& report) {
  require_valid_kernel_options(options);
  for (const std::string& name : options.required) {
    find_property(name);
  }
  std::vector<ImplementationPtr> selected;
  for (const std::string& name : options.implementations) {
    if (std::ranges::find(selected, name, &Implementation::name) == selected.end()) {
      selected.push_back(open_implementation(name, options));
    }
  }
  if (selected.empty()) {
    selected =
        options.command == "check" ? default_gate_implementations() : builtin_implementations();
  }
  std::vector<Candidate> candidates;
  for (const ImplementationPtr& implementation : selected) {
    const Traits& traits = implementation->traits();
    const Contract contract =
        options.precision.empty() ? traits.contract : Contract::parse(options.precision);
    if (options.gradients && contract.quantization().any()) {
      refuse("--gradients: no gradient has a budget under {}, which quantizes inside",
             contract.name());
    }
    report.implementations.push_back(
        {traits.name, contract.name(), traits.device, traits.unavailable});
    if (!traits.unavailable) {
      candidates.push_back({implementation, contract, {}, options.required});
    }
  }
  return candidates;
}

void follow_declarations(const std::vector<Candidate>& candidates, GateOptions& gate) {
  std::vector<DType> taken;
  bool takes_all = false;
  for (const Candidate& candidate : candidates) {
    const auto* kernel = dynamic_cast<const UserKernel*>(candidate.implementation.get());
    takes_all = takes_all || kernel == nullptr || kernel->declaration().dtypes.empty();
    if (kernel != nullptr) {
      follow_declaration(*kernel, gate);
      std::ranges::copy(kernel->declaration().dtypes, std::back_inserter(taken));
    }
  }
  if (gate.dtypes.empty() && !takes_all) {
    gate.dtypes = taken;
  }
}

}  // namespace attncheck::cli
