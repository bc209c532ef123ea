#include <algorithm>
#include <cmath>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

std::vector<double> declare_key_counts(Binder& binder) {
  const auto keys = static_cast<double>(binder.dim("Lk"));
  const Tensor* kv_len = binder.optional("kv_len", {"B"}, TensorRole::index);
  if (kv_len == nullptr) {
    return {keys};
  }
  std::vector<double> counts = kv_len->values();
  for (const double count : counts) {
    if (count > keys) {
      refuse("tensor 'kv_len': expected values from 0 to Lk={}, found {}", keys, count);
    }
  }
  return counts;
}

void declare_bias(Binder& binder, const Names& axes) {
  const Tensor* bias = binder.optional_broadcast("bias", axes, TensorRole::activation);
  if (bias == nullptr) {
    return;
  }
  if (const auto index = find_element(*bias, [](double x) { return x == INFINITY; })) {
    refuse("tensor 'bias' holds +inf at {}; only -inf, which hides a key, has a meaning",
           to_string(*index));
  }
}

void resolve_align(Binder& binder, const std::vector<double>& key_counts, bool has_alibi) {
  const Params& params = binder.params();
  if (params.is_set("align")) {
    return;
  }
  const bool uses_positions = params.flag("causal") || params.is_set("window_left") ||
                              params.is_set("window_right") || has_alibi;
  for (const double count : key_counts) {
    if (uses_positions && count != static_cast<double>(binder.dim("Lq"))) {
      refuse(
          "parameter 'align' is needed, because positions matter here and there are {} queries "
          "for {} keys. With align=top_left, query i stands at key i (PyTorch). With "
          "align=bottom_right, the last query stands at the last key (FlashAttention)",
          binder.dim("Lq"), count);
    }
  }
  // Here both corners give the same answer.
  binder.resolve(params.with_word("align", "top_left"));
}

void declare_softmax(Binder& binder) {
  binder.input("q", {"B", "Hq", "Lq", "D"});
  binder.input("k", {"B", "Hkv", "Lk", "D"});
  binder.input("v", {"B", "Hkv", "Lk", "Dv"});
  binder.require_divides("Hkv", "Hq");
  binder.output("out", {"B", "Hq", "Lq", "Dv"});
  binder.output("lse", {"B", "Hq", "Lq"}, TensorRole::wide);

  const Names scores = {"B", "Hq", "Lq", "Lk"};
  binder.optional_broadcast("mask", scores, TensorRole::mask);
  declare_bias(binder, scores);
  binder.optional("sinks", {"Hq"}, TensorRole::wide);
  const bool has_alibi = binder.optional("alibi_slopes", {"Hq"}, TensorRole::wide) != nullptr;
  resolve_align(binder, declare_key_counts(binder), has_alibi);
  if (!binder.params().is_set("scale")) {
    binder.resolve(binder.params().with_real("scale", 1 / std::sqrt(binder.dim("D"))));
  }
}

}  // namespace

Variant softmax() {
  return {.name = "softmax",
          .summary = "softmax attention: masks, windows, bias, softcap, sinks, grouped heads",
          .params = {{"scale", Kind::real, "null"},
                     {"causal", Kind::flag, "false"},
                     {"window_left", Kind::count, "null"},
                     {"window_right", Kind::count, "null"},
                     {"softcap", Kind::non_negative, "0"},
                     {"align", Kind::word, "null", {"top_left", "bottom_right"}},
                     {"lse_base", Kind::word, R"("e")", {"e", "2"}},
                     {"lse_empty", Kind::word, R"("-inf")", {"-inf", "inf"}}},
          .declare = declare_softmax,
          .dims = {"B", "Hq", "Hkv", "Lq", "Lk", "D", "Dv"},
          .claims = {{"causality", Params::parse(R"({"causal": true})")},
                     {"state-carry"},
                     {"hidden-keys"},
                     {"weights-sum"},
                     {"linearity"},
                     {"hidden-nan"},
                     {"hidden-bits"}},
          .per_head = true};
}

}  // namespace attncheck::schemas
