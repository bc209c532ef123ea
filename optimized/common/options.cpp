#include "optimized/common/options.h"

namespace attncheck {

SoftmaxOptions SoftmaxOptions::from(const Params& params) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return {.scale = params.real("scale"),
          .causal = params.flag("causal"),
          .window_left = params.optional_integer("window_left"),
          .window_right = params.optional_integer("window_right"),
          .softcap = params.real("softcap"),
          .bottom_right = params.word("align") == "bottom_right",
          .lse_base_2 = params.word("lse_base") == "2",
          .lse_empty = params.word("lse_empty") == "inf" ? kInfinity : -kInfinity,
          .sigmoid = params.word("weight") == "sigmoid",
          .dropout_p = params.real("dropout_p")};
}

LinearOptions LinearOptions::from(const Params& params) {
  LinearOptions options{.elu1 = params.word("feature_map") == "elu1",
                        .offset = params.real("offset"),
                        .scale = params.real("scale"),
                        .causal = params.flag("causal"),
                        .epsilon = params.real("epsilon")};
  const std::string normalize = params.word("normalize");
  if (normalize != "guard") {
    options.normalize = normalize == "epsilon" ? Normalize::epsilon : Normalize::none;
  }
  return options;
}

RopeOptions RopeOptions::from(const Params& params) {
  return {.base = params.real("base"),
          .position_offset = params.integer("position_offset"),
          .rotary_dim = params.integer("rotary_dim"),
          .interleaved = params.flag("interleaved")};
}

HybridOptions HybridOptions::from(const Params& params) {
  return {.causal = params.flag("causal"),
          .softcap = params.real("softcap"),
          .rope_base = params.real("rope_base"),
          .linear_sees_all = params.word("linear_scope") == "all"};
}

AxialOptions AxialOptions::from(const Params& params) {
  AxialOptions options{.layers = params.integer("layers"),
                       .axes = params.integers("axes"),
                       .per_line = params.flag("per_line"),
                       .softmax_gate = params.word("gate") == "softmax",
                       .qk_norm = params.flag("qk_norm"),
                       .kernel_residual = params.flag("kernel_residual"),
                       .norm = params.flag("norm"),
                       .residual = params.flag("residual"),
                       .pool_all = params.word("pooling") == "all",
                       .mixer = Mixer::none,
                       .mixer_params = params.nested("mixer_params")};
  const std::string mixer = params.word("mixer");
  if (mixer != "none") {
    options.mixer = mixer == "fractal" ? Mixer::fractal : Mixer::hybrid;
  }
  return options;
}

}  // namespace attncheck
