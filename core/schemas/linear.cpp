#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

constexpr double kDefaultEpsilon = 1e-6;

void declare_linear(Binder& binder) {
  binder.input("q");
  binder.input("k");
  binder.input("v");
  const std::string states = declare_sequences(binder);
  binder.optional("state_s", {states, "H", "D", "Dv"});
  binder.optional("state_z", {states, "H", "D"});
  binder.output("out");
  binder.output("final_s", {states, "H", "D", "Dv"});
  binder.output("final_z", {states, "H", "D"});

  const Params& params = binder.params();
  if (params.real("epsilon") != kDefaultEpsilon && params.word("normalize") != "epsilon") {
    refuse("parameter 'epsilon' is unused with normalize={}; it needs normalize=epsilon",
           params.word("normalize"));
  }
}

}  // namespace

Variant linear() {
  const Params if_causal = Params::parse(R"({"causal": true})");
  return {.name = "linear",
          .summary = "linear attention with a feature map and carried state",
          .params = {{"feature_map", Kind::word, R"("elu1")", {"elu1", "identity"}},
                     {"offset", Kind::real, "0"},
                     scale_param("1"),
                     causal_param("true"),
                     {"normalize", Kind::word, R"("guard")", {"guard", "epsilon", "none"}},
                     {"epsilon", Kind::non_negative, fmt::format("{}", kDefaultEpsilon)}},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"N", Counts::sequences},
                   {"N+1", Counts::sequences, {derived}},
                   {"H", Counts::heads, {independent}},
                   {"L", Counts::tokens, {causal}},
                   {"D", Counts::channels},
                   {"Dv", Counts::channels}},
          .inputs = {queries({"B", "H", "L", "D"}),
                     keys({"B", "H", "L", "D"}),
                     values({"B", "H", "L", "Dv"}),
                     sequence_offsets(),
                     {"state_s", kAxesVary, TensorRole::wide},
                     {"state_z", kAxesVary, TensorRole::wide}},
          .outputs = {result({"B", "H", "L", "Dv"}, {follows_layout}),
                      final_state("final_s", kAxesVary, "state_s"),
                      final_state("final_z", kAxesVary, "state_z")},
          .declare = declare_linear,
          .claims = {{"causality", if_causal},
                     {"state-carry", if_causal},
                     {"packing"},
                     {"weights-sum", Params::parse(R"({"normalize": "guard"})")},
                     {"linearity"},
                     {"hidden-nan", if_causal},
                     {"hidden-bits", if_causal}}};
}

}  // namespace attncheck::schemas
