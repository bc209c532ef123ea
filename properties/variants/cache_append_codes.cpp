#include "properties/variants/cache_append_codes.h"

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "core/stored/formats.h"
#include "core/stored/names.h"

namespace attncheck::suites {
namespace {

// Quotients of every size, from those that round to 0 to those that saturate. Every other one lies
// halfway between two codes, until the storage type rounds it.
double draw_quotient(const CodeGrid& grid, uint64_t bits) {
  const int least = std::ilogb(grid.step_at(0)) - 2;
  const int binades = std::ilogb(grid.largest) + 3 - least;
  const double fraction = 1.5 + signed_unit(mix(bits, "fraction")) / 2;
  const double size = std::ldexp(fraction, least + static_cast<int>(mix(bits, "binade") % binades));
  const double step = grid.step_at(size);
  const double quotient = bits % 2 == 0 ? size : (std::floor(size / step) + 0.5) * step;
  return bits / 2 % 2 == 0 ? quotient : -quotient;
}

std::optional<double> draw_descale(Draft& draft, const std::string& tokens) {
  const std::string name = descale_of(tokens);
  // A user's kernel that names it may not take None.
  if (!draft.uses(name, 0.8) && !(draft.accepts(name) && draft.limits().arguments)) {
    return std::nullopt;
  }
  // Those of k and v always differ. A power of two leaves ties as they are.
  const std::vector<double> sizes = tokens == "k" ? std::vector{0.25, 0.0371, 0.0113, 3.3, 7.0}
                                                  : std::vector{2.0, 0.0529, 0.0087, 0.7, 13.0};
  return round_to(DType::f32, draft.one_of("size of " + name, sizes));
}

}  // namespace

std::optional<DType> draw_pool_type(Draft& draft) {
  const Limits& limits = draft.limits();
  if (draft.prefers(kQuantizedPools) || contains(limits.specialties, kQuantizedPools)) {
    using enum DType;
    const std::vector types = {e4m3, e4m3, e5m2, i8, e4m3fnuz, e5m2fnuz};
    return types[draft.below("pool type", std::ssize(types))];
  }
  const bool has_descale =
      contains(limits.needed, "k_descale") || contains(limits.needed, "v_descale");
  const bool has_type = limits.types.contains("k_cache") || limits.types.contains("v_cache");
  return has_descale && !has_type ? std::optional(DType::e4m3) : std::nullopt;
}

void add_quantizing(Draft& draft, const std::string& tokens, const Shape& shape, const Shape& pool,
                    DType type, const Fill& usual, bool any_bits) {
  const std::optional<double> descale = draw_descale(draft, tokens);
  if (descale) {
    draft.add(descale_of(tokens), {1}, DType::f32, constant(*descale));
  }
  const CodeGrid& grid = *stored_format(type).grid;
  const double largest = format_of(draft.dtype()).largest;
  draft.add(tokens, shape, [&](const Element& e) {
    const uint64_t bits = mix(e.below(INT64_MAX), "quotient");
    const double value = draw_quotient(grid, bits / 4) * descale.value_or(1);
    return bits % 4 == 0 ? usual(e) : std::clamp(value, -largest, largest);
  });
  // Below this, every type's codes are finite.
  constexpr int64_t kFiniteCodes = 0x7c;
  const Fill stale = [&](const Element& e) {
    return static_cast<double>(any_bits ? e.below(256) : 1 + e.below(kFiniteCodes - 1));
  };
  const std::string name = tokens + "_cache";
  const Tensor bytes = draft.add(name, pool, DType::u8, stale);
  draft.drawn().inputs[name] = bytes.viewed_as(type);
}

}  // namespace attncheck::suites
