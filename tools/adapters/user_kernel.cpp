#include "tools/adapters/user_kernel.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "core/cuda_errors.h"
#include "core/error.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "properties/checks/sparse.h"
#include "properties/gate/given_up.h"
#include "reports/json.h"

namespace attncheck::adapters {
namespace {

// A screenful. Compilers that fail inside a kernel can say megabytes.
constexpr size_t kLongestMessage = 2000;

// The options win over what the kernel says, except where they would change its meaning.
Declaration with_options(const std::string& name, Declaration own, const KernelOptions& options) {
  for (const std::string& param : options.params.conflicts(own.params)) {
    refuse("--param {}={} conflicts with {}, which declares {}", param, options.params.text(param),
           name, own.params.text(param));
  }
  own.params = own.params.merged(options.params);
  for (const std::string& rule : options.dims) {
    const std::string start = rule.substr(0, rule.find('=') + 1);
    std::erase_if(own.dims, [&](const std::string& other) { return other.starts_with(start); });
  }
  own.dims.insert(own.dims.end(), options.dims.begin(), options.dims.end());
  own.layout.insert(own.layout.end(), options.layout.begin(), options.layout.end());
  return own;
}

[[noreturn]] void refuse_misfit(const std::string& name, const Declaration& declaration,
                                const std::vector<Problem>& examples) {
  const auto distance = [&](const Problem& example) {
    return std::pair(!contains(declaration.variants, example.variant->name),
                     declaration.foreign_names(example).size());
  };
  refuse("{}: {}", name, *declaration.misfit(std::ranges::min(examples, {}, distance)));
}

// Judging a softmax kernel as linear attention would be a false alarm.
void keep_best_fit(const std::string& name, const Declaration& declaration,
                   std::vector<Problem>& fits) {
  const auto foreign = [&](const Problem& fit) { return declaration.foreign_names(fit).size(); };
  const size_t fewest = foreign(std::ranges::min(fits, {}, foreign));
  std::erase_if(fits, [&](const Problem& fit) { return foreign(fit) > fewest; });
  if (fits.size() > 1) {
    Names variants;
    for (const Problem& fit : fits) {
      variants.push_back(fit.variant->name);
    }
    refuse("{}: its arguments fit {}. Say which it is with --variant", name,
           join(variants, " and "));
  }
}

// Such as is_causal=False, which would leave causality unchecked behind a pass.
void note_near_misses(const std::string& name, const Declaration& declaration, const Problem& fit) {
  for (const std::string& foreign : declaration.foreign_names(fit)) {
    Names unused = keywords_of(fit);
    std::erase_if(unused, [&](const std::string& known) {
      return known.size() < 4 || contains(*declaration.arguments, known);
    });
    const auto within = std::ranges::find_if(
        unused, [&](const std::string& known) { return foreign.find(known) != std::string::npos; });
    const auto meant = within != unused.end() ? *within : nearest_name(foreign, unused);
    if (meant && contains(*declaration.arguments, foreign)) {
      fmt::print(stderr, "attncheck: {} takes '{}', which is never passed. {} calls it '{}'\n",
                 name, foreign, fit.variant->name, *meant);
    }
  }
}

Names fitting_variants(const std::string& name, const Declaration& declaration,
                       const KernelOptions& options) {
  if (options.examples.empty()) {
    return declaration.variants.empty() ? variant_names() : declaration.variants;
  }
  std::vector<Problem> fits = options.examples;
  std::erase_if(fits, [&](const Problem& example) { return declaration.misfit(example); });
  if (declaration.variants.empty() && !declaration.by_signature && options.guess_variant) {
    // Nothing shows that it knows of a later variant.
    std::erase_if(
        fits, [](const Problem& fit) { return !contains(original_variants(), fit.variant->name); });
  }
  if (fits.empty()) {
    refuse_misfit(name, declaration, options.examples);
  }
  if (declaration.by_signature && options.guess_variant) {
    keep_best_fit(name, declaration, fits);
  }
  Names variants;
  for (const Problem& fit : fits) {
    variants.push_back(fit.variant->name);
    if (declaration.by_signature) {
      note_near_misses(name, declaration, fit);
    }
  }
  return variants;
}

Traits traits_of(const std::string& name, const Declaration& own, const KernelOptions& options,
                 const std::string& replay_function) {
  Traits traits{
      .name = name,
      .summary = "the user's kernel",
      .variants = fitting_variants(name, with_options(name, own, options), options),
      .contract = own.precision.empty() ? Contract::fused() : Contract::parse(own.precision),
      .device = own.device,
      .arguments = own.arguments,
      .replay_function = replay_function,
      .asks_for = own.arguments.value_or(options.asks_for),
      .needs_requests = !own.arguments,
      .takes_stored_types = true};
  if (contains(traits.variants, "rmsnorm") || contains(own.variants, "rmsnorm")) {
    // There it is the name of a tensor, and says nothing of sigmoid weights.
    std::erase(traits.asks_for, kWeight);
  }
  if (options.gradients && own.arguments && !own.autograd && !own.gives_gradients()) {
    refuse("--gradients: {} gives none. {}", name,
           own.by_signature ? "NumPy has no autograd, so take grad_out and return grad.NAME"
                            : "List them in its `outputs`, as grad.NAME or grad.*");
  }
  if (options.gradients || own.gives_gradients()) {
    traits.differentiates = traits.variants;
  }
  if (own.by_signature && !options.arrays.empty()) {
    traits.replay_options = {"--arrays", options.arrays};
  }
  if (options.untrusted) {
    traits.replay_options.emplace_back("--untrusted");
  }
  if (options.timeout) {
    traits.replay_options.insert(traits.replay_options.end(),
                                 {"--timeout", fmt::format("{}", *options.timeout)});
  }
  return traits;
}

// A tensor that is contiguous here is contiguous for the kernel too, in its own order of axes.
Tensor in_layout(const Layout& layout, const Problem& problem, const std::string& name,
                 const Tensor& tensor) {
  Tensor converted = layout.convert(name, tensor, *problem.variant);
  const bool runs_backward = std::ranges::any_of(tensor.strides(), [](int64_t s) { return s < 0; });
  if (!tensor.is_contiguous() && !runs_backward) {
    return converted;
  }
  const Tensor packed = converted.contiguous();
  // Axes of size 1 may have any stride, which would surprise a kernel that tests them.
  return {packed.dtype(), packed.shape(), row_major_strides(packed.shape()), packed.data(),
          std::make_shared<Tensor>(packed)};
}

std::string empty_case_hint(const Problem& problem) {
  std::string rules;
  for (const std::string& dim : problem.variant->dim_names()) {
    // An empty past is one that the kernel was not given.
    const bool is_past = problem.variant->find_dim(dim)->counts == Counts::past_tokens;
    if (problem.dims.contains(dim) && problem.dim(dim) == 0 && !is_past) {
      rules += fmt::format(" --dim {}=1n", dim);
    }
  }
  return rules.empty() ? "" : "\n    This case has empty inputs. If it takes none, say so:" + rules;
}

std::string plain_case_hint(const Problem& problem, const Traits& traits) {
  for (const Specialty& specialty : problem.variant->specialties) {
    if (specialty.name == "k_type" && !specialty.is_in(problem) && traits.arguments &&
        (contains(*traits.arguments, "k_descale") || contains(*traits.arguments, "k_type"))) {
      return "\n    This case has no quantized tensor, and so no scales. If it needs them, name "
             "their types: --dtype k=e4m3 --dtype v=e4m3";
    }
    if (specialty.name == "quantized_pools" && !specialty.is_in(problem) && traits.arguments &&
        contains(*traits.arguments, "k_descale")) {
      return "\n    This case has floating pools, and so no descales. If it needs them, name the "
             "pools' types: --dtype k_cache=e4m3 --dtype v_cache=e4m3";
    }
    // A parameter with a default is never missing.
    if (!specialty.is_in(problem) && !problem.params.is_set(specialty.name) && traits.arguments &&
        contains(*traits.arguments, specialty.name)) {
      return fmt::format("\n    This case has no {0}. If it needs that, say so: --always {0}",
                         specialty.name);
    }
  }
  for (const std::string& marker : presentation_markers(*problem.variant)) {
    if (!problem.is_presented && traits.arguments && contains(*traits.arguments, marker)) {
      return fmt::format("\n    This case has no {0}. If it needs one, say so: --always {0}",
                         marker);
    }
  }
  return "";
}

std::optional<std::string> wrong_output(const TensorSpec& spec, const Tensor& got,
                                        const Tensor& wanted) {
  if (got.shape() != wanted.shape()) {
    const bool swapped = got.rank() >= 3 && got.swap_axes(1, 2).shape() == wanted.shape();
    const std::string advice =
        wanted.shape() == spec.shape
            ? fmt::format("If it returns the sequence first, pass --layout {}=bshd", spec.name)
            : fmt::format("Leave out --layout bshd, or pass --layout {}=bhsd", spec.name);
    return fmt::format("'{}' has shape {}, expected {}{}", spec.name, to_string(got.shape()),
                       to_string(wanted.shape()),
                       swapped ? ". Heads and sequence are swapped. " + advice : "");
  }
  // A state or lse may come in any floating type: the judge sees what it has lost.
  const bool fits =
      spec.role == TensorRole::wide ? is_float(got.dtype()) : got.dtype() == wanted.dtype();
  if (!fits) {
    return fmt::format("'{}' has dtype {}, expected {}", spec.name, name_of(got.dtype()),
                       name_of(wanted.dtype()));
  }
  return std::nullopt;
}

RunResult as_declared(RunResult skip) {
  skip.declared = true;
  return skip;
}

}  // namespace

UserKernel::UserKernel(const std::string& name, const Declaration& own,
                       const KernelOptions& options, const std::string& replay_function)
    : IsolatedImplementation(traits_of(name, own, options, replay_function)),
      declaration_(with_options(name, own, options)),
      dims_(DimRules::parse(declaration_.dims)),
      layout_(Layout::parse(declaration_.layout)),
      untrusted_(options.untrusted),
      interrupted_(options.interrupted),
      time_limits_(options.timeout) {
  Names tensors;
  for (const Problem& example : options.examples) {
    tensors.insert(tensors.end(), example.absent.begin(), example.absent.end());
    for (const auto* specs : {&example.input_specs, &example.output_specs}) {
      std::ranges::transform(*specs, std::back_inserter(tensors), &TensorSpec::name);
    }
  }
  if (!tensors.empty()) {
    std::ranges::sort(tensors);
    tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
    layout_.require_known(tensors);
  }
}

std::optional<std::string> UserKernel::objection(const Problem& problem) const {
  if (auto misfit = declaration_.misfit(problem)) {
    return misfit;
  }
  if (!dims_.allows_case(problem)) {
    return problem.describe_dims() + " is outside " + join(dims_.items(), " ");
  }
  return declaration_.unmet_need(problem);
}

RunResult UserKernel::run_turn(const Problem& problem, const TensorMap& outputs,
                               const std::optional<Turn>& turn) const {
  const std::vector<DType>& dtypes = declaration_.dtypes;
  if (!dtypes.empty() && std::ranges::count(dtypes, problem.storage) == 0) {
    return as_declared(declined("it does not take " + name_of(problem.storage)));
  }
  if (const auto reason = interrupted() ? "interrupted" : objection(problem)) {
    return as_declared(skip(*reason));
  }
  if (const auto reason = time_limits_.reason_to_stop(problem)) {
    return as_declared(give_up(*reason));
  }
  return run_in_layout(layout_, problem, outputs, turn);
}

RunResult UserKernel::run_in_layout(const Layout& layout, const Problem& problem,
                                    const TensorMap& outputs,
                                    const std::optional<Turn>& turn) const {
  TensorMap inputs;
  for (const auto& [name, tensor] : problem.inputs) {
    if (!(declaration_.strided && declaration_.spreads) && spread_axis(tensor)) {
      return skip(fmt::format(
          "it gets contiguous inputs only, so offsets past 2^31 are not checked: each tensor "
          "would take {} GiB of real memory",
          in_gibibytes(static_cast<double>(kPastInt32 * byte_size(problem.storage)))));
    }
    if (!declaration_.strided && !tensor.is_contiguous()) {
      return skip("it gets contiguous inputs only, so strides are not checked");
    }
    inputs[name] = in_layout(layout, problem, name, tensor);
  }
  TensorMap views;
  for (const auto& [name, tensor] : outputs) {
    views[name] = layout.convert(name, tensor, *problem.variant);
  }
  RunResult result = call(problem, inputs, views, turn);
  if (result.status == RunResult::Status::failed) {
    result.message += empty_case_hint(problem) + plain_case_hint(problem, traits());
  }
  return result;
}

RunResult UserKernel::deliver(const Problem& problem, const TensorMap& returned,
                              const TensorMap& outputs) {
  Names known;
  std::ranges::transform(problem.output_specs, std::back_inserter(known), &TensorSpec::name);
  for (const auto& [name, tensor] : returned) {
    if (!contains(known, name)) {
      return failure("name", fmt::format("it returned '{}', but the outputs of {} are: {}", name,
                                         problem.variant->name, join(known)));
    }
  }
  for (const std::string& name : known) {
    if (problem.variant->requires_output(name) && !returned.contains(name)) {
      return failure("name", fmt::format("its result has no '{}'", name));
    }
  }
  RunResult result;
  for (const TensorSpec& spec : problem.output_specs) {
    if (!returned.contains(spec.name)) {
      result.omitted.push_back(spec.name);
    } else if (const auto wrong =
                   wrong_output(spec, returned.at(spec.name), outputs.at(spec.name))) {
      return failure("result", *wrong);
    } else {
      outputs.at(spec.name).copy_from(returned.at(spec.name));
    }
  }
  return result;
}

RunResult UserKernel::failure(const std::string& kind, const std::string& message,
                              const std::string& printed) {
  const std::string words = excerpt(printed);
  return {.status = RunResult::Status::failed,
          .message = excerpt(message) + (words.empty() ? "" : ". It printed:\n    " + words),
          .kind = kind};
}

RunResult UserKernel::hang(double seconds, const std::string& printed) {
  return failure(kHang, fmt::format("it hung: timed out after {:.3g} s (see --timeout)", seconds),
                 printed);
}

RunResult UserKernel::skip(const std::string& reason) {
  return {RunResult::Status::unsupported, excerpt(reason)};
}

RunResult UserKernel::give_up(const std::string& reason) {
  return skip(kGivenUp + reason);
}

RunResult UserKernel::declined(const std::string& reason) const {
  return untrusted_
             ? failure("skip", "it skipped the case, which fails under --untrusted: " + reason)
             : skip(reason);
}

std::string without_malloc_cache() {
  const char* others = std::getenv("GLIBC_TUNABLES");
  return fmt::format("GLIBC_TUNABLES={}glibc.malloc.tcache_count=0",
                     others != nullptr ? std::string(others) + ":" : "");
}

bool names_user_kernel(std::string_view name) {
  return name.starts_with("py:") || name.starts_with("lib:") || name.starts_with("exec:") ||
         name.starts_with("worker:");
}

UserKernelPtr open_user_kernel(const std::string& name, const KernelOptions& options) {
  return name.starts_with("exec:") ? open_program(name, options) : open_worker(name, options);
}

std::string excerpt(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);
  std::string plain;
  for (size_t i = 0; i < std::min(text.size(), kLongestMessage); ++i) {
    if (text.substr(i).starts_with("\033[")) {
      // A colour ends at its first letter.
      i = std::find_if(text.begin() + i, text.end(),
                       [](unsigned char c) { return std::isalpha(c); }) -
          text.begin();
    } else if (text[i] == '\n') {
      plain += "\n    ";
    } else {
      plain += std::iscntrl(static_cast<unsigned char>(text[i])) != 0 ? ' ' : text[i];
    }
  }
  plain += text.size() > kLongestMessage ? " ..." : "";
  return as_utf8(plain);
}

}  // namespace attncheck::adapters
