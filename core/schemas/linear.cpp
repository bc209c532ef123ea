#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

constexpr double kDefaultEpsilon = 1e-6;

void declare_linear(Binder& binder) {
  binder.input("q", {"B", "H", "L", "D"});
  binder.input("k", {"B", "H", "L", "D"});
  binder.input("v", {"B", "H", "L", "Dv"});
  const std::string states = declare_sequences(binder);
  binder.optional("state_s", {states, "H", "D", "Dv"}, TensorRole::wide);
  binder.optional("state_z", {states, "H", "D"}, TensorRole::wide);
  binder.output("out", {"B", "H", "L", "Dv"});
  binder.output("final_s", {states, "H", "D", "Dv"}, TensorRole::wide);
  binder.output("final_z", {states, "H", "D"}, TensorRole::wide);

  const Params& params = binder.params();
  if (params.real("epsilon") != kDefaultEpsilon && params.word("normalize") != "epsilon") {
    refuse("parameter 'epsilon' is unused with normalize={}; it needs normalize=epsilon",
           params.word("normalize"));
  }
}

}  // namespace

Variant linear() {
  const Params causal = Params::parse(R"({"causal": true})");
  return {.name = "linear",
          .summary = "linear attention with a feature map and carried state",
          .params = {{"feature_map", Kind::word, R"("elu1")", {"elu1", "identity"}},
                     {"offset", Kind::real, "0"},
                     {"scale", Kind::real, "1"},
                     {"causal", Kind::flag, "true"},
                     {"normalize", Kind::word, R"("guard")", {"guard", "epsilon", "none"}},
                     {"epsilon", Kind::non_negative, fmt::format("{}", kDefaultEpsilon)}},
          .declare = declare_linear,
          .dims = {"B", "N", "H", "L", "D", "Dv"},
          .claims = {{"causality", causal},
                     {"state-carry", causal},
                     {"packing"},
                     {"weights-sum", Params::parse(R"({"normalize": "guard"})")},
                     {"linearity"},
                     {"hidden-nan", causal},
                     {"hidden-bits", causal}},
          .per_head = true};
}

}  // namespace attncheck::schemas
