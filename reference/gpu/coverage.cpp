#include "reference/gpu/coverage.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/weighting.h"
#include "reference/budgets/softmax_formulas.h"
#include "reference/gpu/venue.h"
#include "reference/sequences.h"

namespace attncheck::reference::gpu {
namespace {

const Names kCoveredInputs = {"q",           "k",     "v",      kGradOut,       "mask",
                              "bias",        "sinks", "kv_len", "alibi_slopes", "cu_seqlens",
                              "cu_seqlens_k"};
// None of these says how a tensor is stored.
const Names kPlainParams = {"scale",     "causal",     "window_left",    "window_right",
                            "softcap",   "align",      "lse_base",       "lse_empty",
                            "lse_sinks", "empty_rows", "attention_chunk"};

void leave_if(bool condition, std::string_view what) {
  if (condition) {
    throw NotCovered(fmt::format("it does not cover {}", what));
  }
}

void require_tame_options(const Problem& problem) {
  const Tensor* slopes = problem.find("alibi_slopes");
  const Tensor* sinks = problem.find("sinks");
  const auto is_wild_sink = [](double sink) { return is_wild(std::max(sink, 0.0)); };
  leave_if((slopes != nullptr && find_element(*slopes, is_wild)) ||
               (sinks != nullptr && find_element(*sinks, is_wild_sink)),
           "NaN, Inf or huge inputs");
  leave_if(is_packed(problem) && problem.has_gradients() && (slopes != nullptr || sinks != nullptr),
           "the gradients of sinks and slopes that sequences share");
}

}  // namespace

void require_covered(const Problem& problem) {
  leave_if(problem.variant->name != "softmax", problem.variant->name);
  leave_if(problem.storage == DType::f64, "f64 kernels");
  leave_if(std::ranges::any_of(problem.dims, [](const auto& dim) { return dim.second == 0; }),
           "empty cases");
  // The products count their depth in 32 bits.
  leave_if(problem.dim("Lk") > INT32_MAX, "2^31 keys");
  leave_if(has_sigmoid_weights(problem.params), "sigmoid weights");
  leave_if(dropout_rate(problem.params) > 0, "dropout");
  for (const TensorSpec& spec : problem.input_specs) {
    leave_if(!contains(kCoveredInputs, spec.name) && spec.role != TensorRole::scale, spec.name);
  }
  leave_if(problem.mods.score || problem.mods.mask, "score_mod and mask_mod");
  require_tame_options(problem);
}

void require_covered(const Precision& precision) {
  leave_if(precision.quantization.any(), "kernels that quantize inside");
  leave_if(precision.flushes_f16 || std::ranges::any_of(precision.formats, &Format::flushes),
           "flush-f16");
}

bool is_validated_unread(const Case& given) {
  const auto is_plain_input = [](const auto& input) {
    return contains(kCoveredInputs, input.first) && !is_quantized(input.second.dtype());
  };
  const auto is_plain_param = [](const std::string& name) { return contains(kPlainParams, name); };
  return given.variant == "softmax" && std::ranges::all_of(given.inputs, is_plain_input) &&
         std::ranges::all_of(given.params.names(), is_plain_param);
}

}  // namespace attncheck::reference::gpu
