#include <cmath>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

// Returns the dimension that counts the states of a sequence. Only a case in which it is not H has
// Hv.
std::string declare_delta_values(Binder& binder) {
  const Tensor& v = binder.peek("v");
  if (v.rank() != 4 || v.dim(1) <= binder.dim("H") || v.dim(2) != binder.dim("L")) {
    binder.input("v");
    return "H";
  }
  binder.input("v", {"B", "Hv", "L", "Dv"});
  binder.require_divides("Hq", "Hv");
  return "Hv";
}

void declare_gated_delta(Binder& binder) {
  binder.input("q");
  binder.input("k");
  const std::string heads = declare_delta_values(binder);
  binder.require_divides("H", "Hq");
  const bool per_channel = binder.has("log_decay") && binder.peek("log_decay").rank() > 3;
  binder.optional("log_decay", per_channel ? Names{"B", heads, "L", "D"} : Names{"B", heads, "L"});
  binder.optional("beta", {"B", heads, "L"});
  const Names state = {declare_sequences(binder), heads, "D", "Dv"};
  binder.optional("state_s", state);
  binder.output("out", {"B", heads == "H" ? "Hq" : heads, "L", "Dv"});
  binder.output("final_s", state);
  if (!binder.params().is_set("scale")) {
    binder.resolve(binder.params().with_real("scale", 1 / std::sqrt(binder.dim("D"))));
  }
}

std::vector<Specialty> gated_delta_specialties() {
  const auto normalizes = [](const Problem& one) { return one.params.flag("qk_norm"); };
  const auto has_value_heads = [](const Problem& one) { return one.dims.contains("Hv"); };
  const auto has_wide_beta = [](const Problem& one) {
    const Tensor* beta = one.find("beta");
    return beta != nullptr && byte_size(one.storage) == 2 && beta->dtype() == DType::f32;
  };
  return {{.name = "qk_norm", .arguments = {"qk_norm"}, .is_in = normalizes},
          {.name = "value_heads", .arguments = {}, .is_in = has_value_heads},
          {.name = "wide_beta", .arguments = {"beta"}, .is_in = has_wide_beta, .widens = "beta"}};
}

}  // namespace

Variant gated_delta() {
  return {.name = "gated_delta",
          .summary = "the gated delta rule, and with it gated linear attention and DeltaNet",
          .params = {scale_param("null"),
                     {.name = "qk_norm",
                      .kind = Kind::flag,
                      .default_value = "false",
                      .other_names = {"use_qk_l2norm_in_kernel"},
                      .on_request = true}},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"N", Counts::sequences},
                   {"N+1", Counts::sequences, {derived}},
                   {"Hq", Counts::query_heads, {independent}},
                   {"H", Counts::heads, {independent}},
                   {"Hv", Counts::heads, {independent}},
                   {"L", Counts::tokens, {causal}},
                   {"D", Counts::channels},
                   {"Dv", Counts::channels}},
          .inputs = {queries({"B", "Hq", "L", "D"}),
                     keys({"B", "H", "L", "D"}, {bounded}),
                     values({"B", "H", "L", "Dv"}),
                     {"log_decay", kAxesVary, TensorRole::wide, {follows_layout, bounded}},
                     {"beta", {"B", "H", "L"}, TensorRole::activation, {follows_layout, bounded}},
                     sequence_offsets(),
                     {"state_s", kAxesVary, TensorRole::wide}},
          .outputs = {result({"B", "Hq", "L", "Dv"}, {follows_layout}),
                      final_state("final_s", kAxesVary, "state_s")},
          .declare = declare_gated_delta,
          .claims = {{"causality"},
                     {"state-carry"},
                     {"packing"},
                     {"linearity"},
                     {"hidden-nan"},
                     {"hidden-bits"}},
          .specialties = gated_delta_specialties()};
}

}  // namespace attncheck::schemas
