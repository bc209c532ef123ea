#include <algorithm>
#include <map>
#include <stdexcept>

#include "golden/designs/design.h"

namespace attncheck::golden {
namespace {

struct Repeat {
  std::string design;
  std::string exposes;
};

const std::map<std::string, std::vector<Repeat>> kRepeats = {
    {"softmax",
     {{"random", "any gross error"},
      {"one-key", "a gradient of q or k that should cancel to 0"},
      {"value-width", "D and Dv confused"},
      {"head-72", "channels left out of the sum of out times grad_out"},
      {"grouped-heads", "grad.k and grad.v not summed over a group of heads"},
      {"scale", "the scale left out of grad.q or grad.k"},
      {"causal", "causality ignored"},
      {"causal-tiles", "the diagonal at a tile's edge"},
      {"diagonal-at-256", "the diagonal at the edge of a late tile"},
      {"several-tiles", "errors in summing over tiles"},
      {"bottom-right", "the wrong causal corner"},
      {"bottom-right-tall", "NaN from rows before the first key"},
      {"both-windows", "a window one key too wide or narrow"},
      {"kv-len", "the gradients of padding left unwritten"},
      {"mask", "the mask ignored"},
      {"empty-rows", "NaN where no key is visible"},
      {"bias", "grad.bias scaled, or of the wrong head"},
      {"shared-bias", "a broadcast bias whose gradient is not summed"},
      {"alibi", "weights recomputed without the slopes"},
      {"sinks", "a sink missing from the recomputed weights"},
      {"softcap", "the derivative of the cap left out"},
      {"lse-base-2", "weights recomputed from lse in the wrong base"},
      {"high-scores", "weights recomputed without their maximum"},
      {"exact-high-scores", "weights recomputed from a rounded lse"},
      {"padding-nan", "padding past kv_len multiplied by 0"},
      {"packed-causal", "gradients that cross between sequences"},
      {"everything", "options that are wrong only together"}}},
    {"linear",
     {{"random", "the denominator's term missing from grad.q or grad.k"},
      {"not-causal", "causality that cannot be turned off"},
      {"state", "a wrong gradient of the initial state"},
      {"chunk-edge", "a token lost or doubled at a chunk's edge"},
      {"unnormalized", "the scale left out"},
      {"epsilon", "epsilon left out of the denominator"},
      {"offset", "the feature map's derivative taken without the offset"},
      {"below-the-guard", "a guarded denominator that is differentiated"},
      {"packed-states", "gradients that cross between sequences"}}},
    {"gated_delta",
     {{"random", "any gross error"},
      {"grouped-heads", "gradients not summed over a group of heads"},
      {"state", "a wrong gradient of the initial state"},
      {"past-32", "a gradient that stops at the edge of a chunk"},
      {"decay-per-channel", "grad.log_decay summed over channels"},
      {"packed-states", "gradients that cross between sequences"}}},
    {"rope",
     {{"halves", "a rotation that is not reversed"},
      {"interleaved", "the other pairing of channels"},
      {"offset", "position_offset ignored"},
      {"partial", "channels past rotary_dim left without a gradient"}}},
    {"axial_contract",
     {{"dense", "a kernel that is not transposed"},
      {"rank-3-middle", "the renormalization missing from grad.kernel"},
      {"dead-line", "NaN from a line with no present cell"}}},
    {"rmsnorm",
     {{"random", "the mean square taken as a constant"},
      {"many-rows", "rows missing from grad.weight"},
      {"small-inputs", "epsilon left out of the derivative"}}},
    {"swiglu",
     {{"random", "a wrong derivative of silu"}, {"high-gates", "a sigmoid that overflows"}}},
    {"fractal",
     {{"random", "any gross error"}, {"state", "a wrong gradient of the initial state"}}},
    {"hybrid",
     {{"random", "a path or the router left out"},
      {"softcap", "the derivative of the cap left out"},
      {"past", "wrong gradients of the past"}}},
    {"transformer_layer",
     {{"random", "a residual left out"},
      {"every-option", "options that do not reach the attention"}}},
    {"axial",
     {{"dense", "any gross error"},
      {"sparse", "a gradient in absent cells"},
      {"pooled", "pooling that is not differentiated"}}}};

}  // namespace

Family with_gradient_designs(Family family) {
  for (const Repeat& repeat : kRepeats.at(family.variant)) {
    const auto forward = std::ranges::find(family.designs, repeat.design, &Design::name);
    if (forward == family.designs.end()) {
      throw std::logic_error(family.variant + " has no design " + repeat.design);
    }
    Design design = *forward;
    design.name = "grad-" + repeat.design;
    design.exposes = "backward: " + repeat.exposes;
    design.gradients = true;
    family.designs.push_back(design);
  }
  return family;
}

}  // namespace attncheck::golden
