#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_transformer_layer(Binder& binder) {
  binder.input("x");
  binder.weight("attn_norm.weight", {"C"});
  declare_hybrid_weights(binder, "attention.");
  binder.weight("ffn_norm.weight", {"C"});
  declare_swiglu_weights(binder, "ffn.");
  declare_hybrid_context(binder);
}

}  // namespace

Variant transformer_layer() {
  Variant variant = hybrid();
  variant.name = "transformer_layer";
  variant.summary = "rmsnorm, hybrid attention, rmsnorm and swiglu, with residuals";
  variant.declare = declare_transformer_layer;
  variant.dims.push_back({"F", Counts::channels});
  return variant;
}

}  // namespace attncheck::schemas
