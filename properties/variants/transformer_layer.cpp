#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

void draw_transformer_layer(Draft& draft) {
  const Heads heads = draw_hybrid_context(draft);
  add_norm_weight(draft, "attn_norm.weight", heads.channels());
  add_hybrid_weights(draft, "attention.", heads);
  add_norm_weight(draft, "ffn_norm.weight", heads.channels());
  add_swiglu_weights(draft, "ffn.", heads.channels());
}

}  // namespace

Suite transformer_layer() {
  Suite suite = hybrid();
  suite.default_cases = 64;
  suite.draw = draw_transformer_layer;
  suite.edges = with_each({Edge::zero_rows, Edge::outlier_channels});
  return suite;
}

}  // namespace attncheck::suites
