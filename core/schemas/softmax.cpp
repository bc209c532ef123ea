#include <algorithm>
#include <cmath>

#include "core/key_selection.h"
#include "core/presentations/paged_cache.h"
#include "core/schemas/schemas.h"
#include "core/weighting.h"

namespace attncheck::schemas {
namespace {

Extents declare_key_counts(Binder& binder) {
  const auto queries = static_cast<double>(binder.dim("Lq"));
  const auto keys = static_cast<double>(binder.dim("Lk"));
  const Tensor* kv_len = binder.optional("kv_len");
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

void declare_bias(Binder& binder) {
  const Tensor* bias = binder.optional_broadcast("bias");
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
                              params.is_set("window_right") || params.is_set("attention_chunk") ||
                              has_alibi;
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
  binder.input("q");
  binder.input("k");
  binder.input("v");
  binder.require_divides("Hkv", "Hq");
  declare_stored_inputs(binder);
  binder.output("out");
  if (!has_sigmoid_weights(binder.params())) {
    binder.output("lse");
  }

  const std::optional<Extents> packed = declare_packed_counts(binder);
  binder.optional_broadcast("mask");
  declare_bias(binder);
  binder.optional("sinks");
  const bool has_alibi = declare_slopes(binder);
  const Extents extents = packed ? *packed : declare_key_counts(binder);
  declare_key_selection(binder, extents);
  declare_weighting(binder);
  declare_mods(binder, extents);
  resolve_align(binder, extents, has_alibi);
  if (!binder.params().is_set("scale")) {
    binder.resolve(binder.params().with_real("scale", 1 / std::sqrt(binder.dim("D"))));
  }
}

std::vector<ParamSpec> softmax_params() {
  return {scale_param("null"),
          causal_param("false"),
          {"window_left", Kind::count, "null"},
          {"window_right", Kind::count, "null"},
          {"softcap", Kind::non_negative, "0"},
          {"align", Kind::word, "null", {"top_left", "bottom_right"}},
          {"lse_base", Kind::word, R"("e")", {"e", "2"}},
          {"lse_empty", Kind::word, R"("-inf")", {"-inf", "inf"}},
          {.name = "attention_chunk",
           .kind = Kind::positive_count,
           .default_value = "null",
           .other_names = {"attention_chunk_size"},
           .on_request = true},
          block_size_param(),
          mod_param(kScoreMod),
          mod_param(kMaskMod),
          {.name = "lse_sinks", .kind = Kind::flag, .default_value = "true", .on_request = true},
          {"empty_rows", Kind::word, R"("zero")", {"zero", "any"}, /*only_judges=*/true}};
}

}  // namespace

Variant softmax() {
  const Names scores = {"B", "Hq", "Lq", "Lk"};
  const Params own_values = Params::parse(R"({"value_dim": null})");
  const auto index = [](const char* name, Names axes, Names other_names) {
    return TensorSchema{.name = name,
                        .axes = std::move(axes),
                        .role = TensorRole::index,
                        .other_names = std::move(other_names)};
  };
  const auto or_pool = [](TensorSchema tensor, const char* name) {
    tensor.other_names.emplace_back(name);
    return tensor;
  };
  Variant variant = {
      .name = "softmax",
      .summary = "softmax attention: masks, windows, bias, softcap, sinks, grouped heads",
      .params = softmax_params(),
      .dims = {{"B", Counts::batch_items, {independent}},
               {"N", Counts::sequences},
               {"N+1", Counts::sequences, {derived}},
               {"Hq", Counts::query_heads, {independent}},
               {"Hkv", Counts::heads, {independent}},
               {"Lq", Counts::tokens},
               {"Lk", Counts::keys, {causal, attended}},
               {"D", Counts::channels},
               {"Dv", Counts::channels},
               {"K", Counts::entries},
               {"Mq", Counts::blocks, {derived}},
               {"Mk", Counts::blocks, {derived}},
               {"P", Counts::pages},
               {"S", Counts::slots},
               {"M", Counts::pages},
               {"entries", Counts::pages, {derived}}},
      .inputs =
          {queries({"B", "Hq", "Lq", "D"}),
           or_pool(keys({"B", "Hkv", "Lk", "D"}), "k_cache"),
           or_pool(values({"B", "Hkv", "Lk", "Dv"}), "v_cache"),
           sequence_offsets(),
           {.name = "cu_seqlens_k",
            .axes = {"N+1"},
            .role = TensorRole::index,
            .other_names = {"cu_seqlens_kv"}},
           // It has no other names: libraries disagree on what true means in an `attn_mask`.
           {"mask", scores, TensorRole::mask},
           {"bias", scores},
           {"sinks", {"Hq"}, TensorRole::wide},
           {"alibi_slopes", {"Hq"}, TensorRole::wide},
           {.name = "indices",
            .axes = {"B", "Lq", "K"},
            .role = TensorRole::index,
            .traits = {TensorTrait::lists_keys, TensorTrait::on_request},
            .other_names = {"topk_indices"}},
           {"block_mask", {"B", "Hq", "Mq", "Mk"}, TensorRole::mask, {TensorTrait::on_request}},
           index("kv_len", {"B"}, {"cache_seqlens", "seqused_k", "seq_lens"}),
           index("block_table", {"N", "M"}, {"block_tables", "page_table"}),
           index("kv_indptr", {"N+1"}, {"paged_kv_indptr"}),
           index("kv_indices", {"entries"}, {"paged_kv_indices"}),
           index("kv_last_page_len", {"N"}, {"paged_kv_last_page_len"})},
      .outputs = {result({"B", "Hq", "Lq", "Dv"}, {follows_layout}),
                  {.name = "lse",
                   .axes = {"B", "Hq", "Lq"},
                   .role = TensorRole::wide,
                   .other_names = {"softmax_lse", "logsumexp"}}},
      .declare = declare_softmax,
      .claims = {{"causality", Params::parse(R"({"causal": true})")},
                 {"state-carry"},
                 {"packing"},
                 {"hidden-keys"},
                 {"weights-sum", own_values},
                 {"linearity", own_values},
                 {"hidden-nan"},
                 {"unused-nan"},
                 {"unused-entries"},
                 {"scale-sign"},
                 {"hidden-bits"}},
      .presentations = {&paged_cache()},
      .specialties = softmax_specialties()};
  return with_weighting(with_stored_inputs(std::move(variant)));
}

}  // namespace attncheck::schemas
