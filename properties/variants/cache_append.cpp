#include <algorithm>
#include <cmath>

#include "properties/variants/cache_append_codes.h"
#include "properties/variants/cache_append_diagnosis.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

// A few milliseconds of drawing values, in an ordinary case.
constexpr double kAppendedElements = 4e4;
// A sixteenth of these ids are past 2^16, and large ids are drawn from that part.
constexpr int64_t kManyIds = 70'000;

// In each, the simplest comes first.
enum class SlotOrder { consecutive, by_page, scattered, page_borders, count };
enum class Padding { none, tail, scattered, all };

struct AppendFills {
  bool large_ids = false;
  bool odd_values = false;  // NaN, infinities and -0
};

struct PoolSize {
  int64_t pages;
  int64_t page_size;

  int64_t slots() const { return pages * page_size; }
};

// Where a token would go if every slot were free.
int64_t wanted_slot(SlotOrder order, PoolSize pool, int64_t token, uint64_t seed) {
  const auto pick = [&](int64_t key, int64_t count) {
    return static_cast<int64_t>(mix(seed, key) % count);
  };
  // A prompt's next chunk starts in the middle of a page.
  const int64_t position = token + pick(-1, pool.page_size);
  switch (order) {
    case SlotOrder::consecutive:
      return token;
    case SlotOrder::by_page:
      return pick(position / pool.page_size, pool.pages) * pool.page_size +
             position % pool.page_size;
    case SlotOrder::page_borders:
      // The last slot of a page and the first of the next, starting with the pool's own two ends.
      return (token < 2 ? 0 : pick(token / 2, pool.pages)) * pool.page_size + token % 2 - 1;
    default:
      return pick(token, pool.slots());
  }
}

std::vector<bool> draw_padding(Draft& draft, int64_t tokens) {
  using enum Padding;
  const std::vector<Padding> kinds = {tail, scattered, tail, scattered, all};
  // A real shape has few cases, and each has to write its last token.
  const bool has_padding = !draft.is_real() && draft.chance("padded", 0.5);
  const Padding padding = has_padding ? kinds[draft.below("padding", std::ssize(kinds))] : none;
  std::vector<bool> padded(tokens, padding == all);
  for (int64_t token = 0; token < tokens; ++token) {
    if (padding == tail) {
      padded[token] = token >= tokens * 2 / 3;
    } else if (padding == scattered) {
      padded[token] = mix(draft.seed_for("padded tokens"), token) % 3 == 0;
    }
  }
  return padded;
}

std::vector<double> draw_slots(Draft& draft, int64_t tokens, PoolSize pool) {
  const auto order =
      static_cast<SlotOrder>(draft.below("slot order", static_cast<int64_t>(SlotOrder::count)));
  const std::vector<bool> padded = draw_padding(draft, tokens);
  const double skipped = draft.one_of("negative slot", {-1, -1, -1, -2, -1000});
  const bool from_the_end = draft.fills<AppendFills>().large_ids;
  const PoolSize used = {from_the_end ? (pool.pages + 15) / 16 : pool.pages, pool.page_size};
  std::vector<bool> taken(used.slots());
  int64_t free = used.slots();
  std::vector<double> slots(tokens, skipped);
  for (int64_t token = 0; token < tokens && free > 0; ++token) {
    if (padded[token]) {
      continue;
    }
    const int64_t wanted = wanted_slot(order, used, token, draft.seed_for("slots"));
    int64_t slot = (wanted + used.slots()) % used.slots();
    while (taken[slot]) {
      slot = (slot + 1) % used.slots();
    }
    taken[slot] = true;
    --free;
    slots[token] = static_cast<double>(pool.slots() - used.slots() + slot);
  }
  return slots;
}

int64_t draw_pages(Draft& draft, int64_t tokens, int64_t page_size, double slot_elements) {
  const Shape named = draft.dim_rules().landmarks("P");
  if (!named.empty() && std::ranges::max(named) == 0) {
    // The rule may be meant for another variant, whose P is the length of a past.
    return draft.same_length("P", 0);
  }
  // The new tokens need room beside the pools.
  const double most = 0.9 * draft.capacity().inputs / slot_elements / page_size;
  if (draft.fills<AppendFills>().large_ids) {
    // Where --dim makes that many pages slow to draw, the slots at least get large ids.
    const double pages =
        kManyIds <= most / 4 ? kManyIds : std::min(most, 1.0 * kManyIds / page_size);
    return draft.dim("P", {std::max<int64_t>(1, std::llround(pages))});
  }
  const int64_t needed = std::max<int64_t>(1, (tokens + page_size - 1) / page_size);
  return draft.dim("P", {needed, needed + 1, needed + 3, needed * 3 / 2 + 2});
}

// One element in four is one that arithmetic or a cast may change.
Fill with_odd_values(const Fill& usual, const std::vector<double>& odd) {
  return [=](const Element& e) {
    const int64_t index = e.below(4 * std::ssize(odd));
    return index < std::ssize(odd) ? odd[index] : usual(e);
  };
}

// Memory that was never written holds NaN of any payload.
void vary_payloads(const Tensor& pool) {
  const std::vector<float> values = pool.values<float>();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (std::isnan(values[i])) {
      // The lowest byte, of which bf16 leaves six bits to the payload.
      pool.data()[i * byte_size(pool.dtype())] |= static_cast<std::byte>(1 + i % 63);
    }
  }
}

void draw_cache_append(Draft& draft) {
  const bool is_long = draft.size() > Size::medium;
  const int64_t h = draft.dim("Hkv", is_long ? Shape{1, 2} : Shape{1, 2, 3, 4});
  const Shape widths = draft.channels_or(head_sizes(draft.size()));
  const int64_t d = draft.dim("D", widths);
  const int64_t dv = draw_value_size(draft, d, widths, 0.3);
  const int64_t s = draft.dim("S", {1, 2, 3, 4, 5, 8, 16, 16, 24, 32, 64});
  const auto width = static_cast<double>(h * (d + dv));
  const int64_t t = draft.length("T", draft.size(),
                                 draft.room(kAppendedElements / width, most_tokens(draft, width)));
  const int64_t p = draw_pages(draft, t, s, width);
  draft.require_room("elements of the pools", width * p * s, draft.capacity().inputs);

  const bool odd = draft.fills<AppendFills>().odd_values && draft.chance("odd values", 1);
  const Fill fresh = with_edges(draft, gaussian(), value_size(draft, 1));
  // No new token has such values, so a slot that stayed is never taken for one that was written.
  const Fill stale = gaussian(10, 100);
  const Fill token_fill = odd ? with_odd_values(fresh, {-0.0, INFINITY}) : fresh;
  const Fill pool_fill = odd ? with_odd_values(stale, {NAN, -0.0, -INFINITY}) : stale;
  const std::optional<DType> drawn_type = draw_pool_type(draft);
  for (const auto& [tokens, channels] : {std::pair("k", d), std::pair("v", dv)}) {
    const std::string name = std::string(tokens) + "_cache";
    const TypesByName& named = draft.limits().types;
    const DType type = named.contains(name) ? named.at(name) : drawn_type.value_or(draft.dtype());
    if (is_quantized(type)) {
      add_quantizing(draft, tokens, {t, h, channels}, {p, h, s, channels}, type, token_fill, odd);
      continue;
    }
    draft.add(tokens, {t, h, channels}, token_fill);
    const Tensor pool = draft.add(name, {p, h, s, channels}, draft.dtype(), pool_fill);
    if (odd) {
      vary_payloads(pool);
    }
  }
  const std::vector<double> slots = draw_slots(draft, t, {p, s});
  draft.add("slot_mapping", {t}, DType::i64, [&](const Element& e) { return slots[e[0]]; });
}

}  // namespace

Suite cache_append() {
  using namespace prefer;
  const Decision<int64_t> page_size{"S"};
  const Decision<int64_t> tokens{"T"};
  const Decision<bool> quantized{kQuantizedPools};
  const Probe padding{.name = "padding", .preferred = {{"padded", true}}};
  const Probe borders{.name = "page borders",
                      .preferred = {{"slot order", static_cast<int64_t>(SlotOrder::page_borders)}}};
  const Probe stale_bits{.name = "stale bits", .fills = AppendFills{.odd_values = true}};
  const Probe large_ids{.name = "large ids", .fills = AppendFills{.large_ids = true}};
  return {
      .default_cases = 96,
      .draw = draw_cache_append,
      .probes = {kRandom.up_to(Size::very_large), stale_bits, padding, borders, kAwkwardHeads},
      .real_shapes = {{large_ids, {Hkv(1), D(2), page_size(2), tokens(9)}},
                      {kDecode, {Hkv(8), D(128), page_size(16), tokens(65)}},
                      {kPrefill, {Hkv(1), D(2), page_size(16), tokens(66'000)}},
                      {kPrefill, {Hkv(32), D(128), page_size(16), tokens(40)}},
                      {kPrefill, {Hkv(2), D(64), page_size(256), tokens(600)}},
                      {kDecode, {Hkv(1), D(576), Dv(512), page_size(64), tokens(33)}},
                      {kPrefill, {Hkv(1), D(8), page_size(1024), tokens(2100)}},
                      {kDecode, {Hkv(128), D(192), Dv(128), page_size(1), tokens(5)}}},
      .specialty_shapes = {{kDecode, {quantized(true), Hkv(8), D(128), page_size(16), tokens(33)}}},
      .edges = with_each({Edge::huge_values, Edge::tiny_values}),
      .explain_exact = explain_cache_append};
}

}  // namespace attncheck::suites
