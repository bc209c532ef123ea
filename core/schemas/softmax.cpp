#include <algorithm>
#include <cmath>

#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

// How many queries meet how many keys, in each batch item or packed sequence.
using Extents = std::vector<std::pair<double, double>>;

Extents declare_key_counts(Binder& binder) {
  const auto queries = static_cast<double>(binder.dim("Lq"));
  const auto keys = static_cast<double>(binder.dim("Lk"));
  const Tensor* kv_len = binder.optional("kv_len", {"B"}, TensorRole::index);
  if (kv_len == nullptr) {
    return {{queries, keys}};
  }
  Extents extents;
  for (const double count : kv_len->values()) {
    if (count > keys) {
      refuse("tensor 'kv_len': expected values from 0 to Lk={}, found {}", keys, count);
    }
    extents.emplace_back(queries, count);
  }
  return extents;
}

std::optional<Extents> declare_packed_counts(Binder& binder) {
  const auto queries = declare_offsets(binder, "cu_seqlens", "Lq");
  const auto keys = declare_offsets(binder, "cu_seqlens_k", "Lk");
  if (!queries && keys) {
    refuse("tensor 'cu_seqlens_k' needs 'cu_seqlens', which gives the sequences' queries");
  }
  if (!queries) {
    return std::nullopt;
  }
  if (!keys && binder.dim("Lq") != binder.dim("Lk")) {
    refuse("tensor 'cu_seqlens_k' is needed beside 'cu_seqlens', because Lq={} and Lk={} differ",
           binder.dim("Lq"), binder.dim("Lk"));
  }
  for (const char* name : {"mask", "bias", "kv_len"}) {
    if (binder.has(name)) {
      refuse("tensor '{}' cannot go with 'cu_seqlens': packed sequences take none", name);
    }
  }
  const std::vector<double>& key_offsets = keys ? *keys : *queries;
  Extents extents;
  for (size_t i = 1; i < key_offsets.size(); ++i) {
    extents.emplace_back((*queries)[i] - (*queries)[i - 1], key_offsets[i] - key_offsets[i - 1]);
  }
  return extents;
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

void resolve_align(Binder& binder, const Extents& extents, bool has_alibi) {
  const Params& params = binder.params();
  if (params.is_set("align")) {
    return;
  }
  const bool uses_positions = params.flag("causal") || params.is_set("window_left") ||
                              params.is_set("window_right") || has_alibi;
  for (const auto& [queries, keys] : extents) {
    if (uses_positions && queries != keys) {
      refuse(
          "parameter 'align' is needed, because positions matter here and there are {} queries "
          "for {} keys. With align=top_left, query i stands at key i (PyTorch). With "
          "align=bottom_right, the last query stands at the last key (FlashAttention)",
          queries, keys);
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

  const std::optional<Extents> packed = declare_packed_counts(binder);
  const Names scores = {"B", "Hq", "Lq", "Lk"};
  binder.optional_broadcast("mask", scores, TensorRole::mask);
  declare_bias(binder, scores);
  binder.optional("sinks", {"Hq"}, TensorRole::wide);
  const bool has_alibi = binder.optional("alibi_slopes", {"Hq"}, TensorRole::wide) != nullptr;
  resolve_align(binder, packed ? *packed : declare_key_counts(binder), has_alibi);
  if (!binder.params().is_set("scale")) {
    binder.resolve(binder.params().with_real("scale", 1 / std::sqrt(binder.dim("D"))));
  }
}

}  // namespace

Variant softmax() {
  return {
      .name = "softmax",
      .summary = "softmax attention: masks, windows, bias, softcap, sinks, grouped heads",
      .params = {{"scale", Kind::real, "null"},
                 {"causal", Kind::flag, "false"},
                 {"window_left", Kind::count, "null"},
                 {"window_right", Kind::count, "null"},
                 {"softcap", Kind::non_negative, "0"},
                 {"align", Kind::word, "null", {"top_left", "bottom_right"}},
                 {"lse_base", Kind::word, R"("e")", {"e", "2"}},
                 {"lse_empty", Kind::word, R"("-inf")", {"-inf", "inf"}},
                 {"empty_rows", Kind::word, R"("zero")", {"zero", "any"}, /*only_judges=*/true}},
      .declare = declare_softmax,
      .dims = {"B", "N", "Hq", "Hkv", "Lq", "Lk", "D", "Dv"},
      .claims = {{"causality", Params::parse(R"({"causal": true})")},
                 {"state-carry"},
                 {"packing"},
                 {"hidden-keys"},
                 {"weights-sum"},
                 {"linearity"},
                 {"hidden-nan"},
                 {"unused-nan"},
                 {"scale-sign"},
                 {"hidden-bits"}},
      .per_head = true};
}

}  // namespace attncheck::schemas
