#include <cmath>
#include <unordered_map>

#include "core/schemas/schemas.h"
#include "core/stored/names.h"

namespace attncheck::schemas {
namespace {

TensorSchema cache_pool(std::string name, std::string width, std::string other_name) {
  return {.name = std::move(name),
          .axes = {"P", "Hkv", "S", std::move(width)},
          .traits = {follows_layout, TensorTrait::updated_in_place, TensorTrait::may_have_8_bits},
          .other_names = {std::move(other_name)}};
}

TensorSchema pool_descale(const std::string& tokens) {
  return {.name = descale_of(tokens),
          .axes = kAxesVary,
          .role = TensorRole::scale,
          .traits = {TensorTrait::on_request},
          .other_names = {tokens + "_scale"}};
}

void declare_pool_descale(Binder& binder, const std::string& tokens, DType pool) {
  const std::string name = descale_of(tokens);
  if (binder.has(name) && binder.peek(name).size() != 1) {
    refuse("tensor '{}': expected one element, found shape {}", name,
           to_string(binder.peek(name).shape()));
  }
  const Tensor* descale =
      binder.optional(name, Names(binder.has(name) ? binder.peek(name).rank() : 0, "1"));
  const double value = descale != nullptr ? descale->values()[0] : 1;
  // Within these, its reciprocal is a normal f32 too.
  if (!(value >= 0x1p-126 && value <= 0x1p126)) {
    refuse("tensor '{}': expected a number from 2^-126 to 2^126, found {:g}", name, value);
  }
  // vLLM passes 1 beside a floating pool.
  if (value != 1 && !is_quantized(pool)) {
    refuse("tensor '{}' is {:g}, but '{}_cache' is {}. Only a pool of 8 bits has a descale", name,
           value, tokens, name_of(pool));
  }
}

bool has_quantized_pool(const Problem& problem) {
  return is_quantized(problem.input("k_cache").dtype()) ||
         is_quantized(problem.input("v_cache").dtype());
}

void declare_pool(Binder& binder, const std::string& name, const std::string& tokens) {
  if (binder.peek(name).dtype() == DType::u8) {
    refuse("tensor '{0}' holds bytes. Say what they are, as with --dtype {0}=e4m3", name);
  }
  const DType found = binder.input(name).dtype();
  const DType wanted = binder.peek(tokens).dtype();
  if (found != wanted && !is_quantized(found)) {
    refuse("tensor '{}': expected the type of '{}', which is {}, or one of 8 bits, found {}", name,
           tokens, name_of(wanted), name_of(found));
  }
  declare_pool_descale(binder, tokens, found);
  binder.output(name);
}

void require_distinct_slots(const Tensor& mapping, int64_t pages, int64_t page_size) {
  const std::vector<double> slots = mapping.values();
  std::unordered_map<int64_t, int64_t> token_in;
  for (int64_t token = 0; token < std::ssize(slots); ++token) {
    if (slots[token] < 0) {
      continue;
    }
    const auto slot = static_cast<int64_t>(slots[token]);
    if (slot >= pages * page_size) {
      refuse("slot_mapping[{}] = {} is past the pool, which has P={} pages of S={} slots", token,
             slot, pages, page_size);
    }
    // A parallel kernel could leave either token there, or parts of both.
    if (const auto [earlier, is_new] = token_in.emplace(slot, token); !is_new) {
      refuse("slot_mapping[{}] = {} names the same slot as slot_mapping[{}]. Mark padding with -1",
             token, slot, earlier->second);
    }
  }
}

void declare_cache_append(Binder& binder) {
  binder.input("k");
  binder.input("v");
  declare_pool(binder, "k_cache", "k");
  declare_pool(binder, "v_cache", "v");
  const Tensor& mapping = binder.input("slot_mapping");
  require_distinct_slots(mapping, binder.dim("P"), binder.dim("S"));
}

}  // namespace

Variant cache_append() {
  const TensorSchema key_pool = cache_pool("k_cache", "D", "key_cache");
  const TensorSchema value_pool = cache_pool("v_cache", "Dv", "value_cache");
  return {.name = "cache_append",
          .summary = "writes new keys and values into the slots of a paged cache, in place",
          .dims = {{"T", Counts::tokens},
                   {"Hkv", Counts::heads},
                   {"D", Counts::channels},
                   {"Dv", Counts::channels},
                   {"P", Counts::pages},
                   {"S", Counts::slots}},
          .inputs = {{"k", {"T", "Hkv", "D"}},
                     {"v", {"T", "Hkv", "Dv"}},
                     key_pool,
                     value_pool,
                     {"slot_mapping", {"T"}, TensorRole::index, {TensorTrait::may_be_negative}},
                     pool_descale("k"),
                     pool_descale("v")},
          .outputs = {key_pool, value_pool},
          .is_exact = true,
          .declare = declare_cache_append,
          .specialties = {{"quantized_pools",
                           {"k_cache", "v_cache"},
                           has_quantized_pool,
                           {},
                           /*is_of_storage=*/true}}};
}

}  // namespace attncheck::schemas
