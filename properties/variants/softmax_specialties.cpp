#include "properties/variants/softmax_specialties.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/key_selection.h"
#include "core/presentations/page_pools.h"
#include "core/weighting.h"
#include "properties/variants/decisions.h"
#include "properties/variants/probes.h"
#include "properties/variants/softmax_probes.h"
#include "properties/variants/softmax_weighting.h"
#include "properties/variants/specialty_draws.h"
#include "reports/coverage.h"

namespace attncheck::suites {
namespace prefer {

inline constexpr Decision<int64_t> K{"K"};
inline constexpr Decision<bool> indices{"indices"};
inline constexpr Decision<bool> block_mask{"block_mask"};
inline constexpr Decision<bool> batched_slopes{"batched_slopes"};
inline constexpr Decision<Preference::Value> block_size{"block_size"};
inline constexpr Decision<Preference::Value> attention_chunk{"attention_chunk"};
inline constexpr Decision<Preference::Value> lse_sinks{"lse_sinks"};

}  // namespace prefer

namespace {

int64_t sequence_count(const Draft& draft) {
  return std::ssize(key_counts(draft.drawn().inputs));
}

// How the lists of one case are untidy.
struct ListStyle {
  bool holes;            // negative entries among the keys, and not only after them
  bool short_lists;      // with fewer keys than would fit
  bool empty_lists;      // some without any key, and some without any in their first half
  bool other_negatives;  // than -1
};

class ListMaker {
 public:
  ListMaker(int64_t width, ListStyle style, uint64_t seed)
      : width_(width), style_(style), seed_(seed) {}

  void append(int64_t keys, std::vector<double>& entries) {
    const int64_t kind = below(8);
    int64_t count = std::min(width_, keys);
    if (style_.empty_lists && kind < 2) {
      count = kind == 0 ? 0 : std::min(count, (width_ + 1) / 2);
    } else if (style_.short_lists && kind < 5) {
      count -= below(count / 2 + 1);
    }
    Shape list = distinct_keys(keys, count);
    while (std::ssize(list) < width_) {
      const int64_t negatives[] = {-1, -2, -keys - 1, INT32_MIN};
      list.push_back(negatives[style_.other_negatives ? below(std::ssize(negatives)) : 0]);
    }
    if (style_.empty_lists && kind == 1) {
      std::ranges::reverse(list);
    } else if (style_.holes) {
      shuffle_front(list, width_);
    }
    entries.insert(entries.end(), list.begin(), list.end());
  }

 private:
  int64_t below(int64_t count) { return static_cast<int64_t>(mix(seed_, draws_++) % count); }

  void shuffle_front(Shape& items, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      std::swap(items[i], items[i + below(std::ssize(items) - i)]);
    }
  }

  Shape distinct_keys(int64_t keys, int64_t count) {
    if (std::ssize(order_) != keys) {
      order_.resize(keys);
      std::iota(order_.begin(), order_.end(), 0);
    }
    shuffle_front(order_, count);
    Shape list(order_.begin(), order_.begin() + count);
    if (count > 0) {
      // Bounds are wrong at the ends, so the list is turned to hold the first or the last key.
      const int64_t end = below(2) * (keys - 1);
      const int64_t turn = keys + end - list[below(count)];
      std::ranges::transform(list, list.begin(), [&](int64_t key) { return (key + turn) % keys; });
    }
    return list;
  }

  int64_t width_;
  ListStyle style_;
  uint64_t seed_;
  uint64_t draws_ = 0;
  Shape order_;
};

Shape list_widths(const Draft& draft, const SoftmaxSizes& n) {
  if (draft.size() <= Size::small) {
    return draft.size() == Size::tiny ? Shape{1, 2, 3, 4, 8} : Shape{3, 8, 16, 17, 33, 64};
  }
  Shape widths = {16, 33, 64, 65, 128, 130, 256, 512, 1025, 2048};
  // So many entries take a few hundredths of a second to draw and to check.
  constexpr int64_t kMostEntries = 1 << 19;
  std::erase_if(widths, [&](int64_t width) {
    return width > 16 && (width > 2 * n.lk || n.b * n.lq * width > kMostEntries);
  });
  return widths;
}

void add_lists(Draft& draft, const SoftmaxSizes& n) {
  const int64_t width = draft.dim("K", list_widths(draft, n));
  draft.require_room("elements of indices", static_cast<double>(n.b * n.lq * width),
                     draft.capacity().inputs);
  const ListStyle style{.holes = draft.chance("holes in lists", 0.7),
                        .short_lists = draft.chance("short lists", 0.7),
                        .empty_lists = draft.chance("empty lists", 0.4),
                        .other_negatives = draft.chance("negatives below -1", 0.3)};
  ListMaker maker(width, style, draft.seed_for("lists"));
  std::vector<double> entries;
  for (const int64_t keys : key_counts_by_query(draft.drawn().inputs)) {
    maker.append(keys, entries);
  }
  draft.add("indices", {n.b, n.lq, width}, DType::i32,
            [&](const Element& e) { return entries[(e[0] * n.lq + e[1]) * width + e[2]]; });
}

int64_t longest_between(const Tensor& offsets) {
  std::vector<double> lengths = offsets.values();
  std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
  return static_cast<int64_t>(std::ranges::max(lengths));
}

void add_blocks(Draft& draft, const SoftmaxSizes& n) {
  // --dim may make a case of any size long, and small blocks would then take gigabytes.
  const Size size = std::min(n.lq, n.lk) > kLongInTokens ? Size::large : draft.size();
  const Names sizes = size == Size::tiny    ? Names{"2", "1", "3", "4"}
                      : size == Size::small ? Names{"4", "5", "8", "16", "32"}
                                            : Names{"16", "32", "48", "64", "128"};
  draft.choose("block_size", sizes, 0.8);
  const BlockShape block = block_shape_in(draft.params());
  const TensorMap& inputs = draft.drawn().inputs;
  const bool packed = inputs.contains("cu_seqlens");
  const int64_t queries = packed ? longest_between(inputs.at("cu_seqlens")) : n.lq;
  const int64_t keys = packed ? std::ranges::max(key_counts(inputs)) : n.lk;
  const Shape shape = {draft.chance("blocks by sequence", 0.75) ? sequence_count(draft) : 1,
                       draft.chance("blocks by head", 0.75) ? n.hq : 1, block.rows_for(queries),
                       block.columns_for(keys)};
  const bool empty_rows = draft.chance("empty rows of blocks", 0.3) && shape[2] > 1;
  // Few long rows are judged, so most of them should see something.
  const int64_t tenths = shape[3] <= 2 ? 7 : 5;
  draft.add("block_mask", shape, DType::boolean, [=](const Element& e) {
    return e.below(10) < tenths && !(empty_rows && e[2] % 3 == 1) ? 1 : 0;
  });
}

void choose_chunk(Draft& draft) {
  const Names chunks = draft.size() == Size::tiny ? Names{"null", "1", "2", "3", "4"}
                       : draft.size() == Size::small
                           ? Names{"null", "4", "5", "16", "24", "32"}
                           : Names{"null", "32", "48", "64", "100", "256"};
  // A model has chunks in some of its layers.
  const bool is_in_model = draft.limits().menus.contains("attention_chunk");
  choose_if_in_play(draft, "attention_chunk", chunks,
                    is_in_model ? 0.5 : chance_of(draft, "attention_chunk"));
}

void add_rows_of_slopes(Draft& draft, const SoftmaxSizes& n) {
  // As gentle as those for each head, so that the farthest keys still count.
  const double steepest = 8 / static_cast<double>(std::max<int64_t>({n.lq, n.lk, 16}));
  draft.add_wide("alibi_slopes", {sequence_count(draft), n.hq},
                 [=](const Element& e) { return steepest * (0.1 + e.uniform()); });
}

void choose_lse_sinks(Draft& draft, const SoftmaxSizes& n) {
  choose_if_in_play(draft, "lse_sinks", {"true", "false"}, chance_of(draft, "lse_sinks"));
  const bool is_drawn = draft.params().has("lse_sinks") && !draft.params().flag("lse_sinks") &&
                        (contains(draft.limits().specialties, "lse_sinks") || draft.is_real());
  if (is_drawn && !has_sigmoid_weights(draft.params()) && draft.accepts("sinks") &&
      !draft.drawn().inputs.contains("sinks")) {
    const double level =
        draft.has_gradients() ? draft.fills<SoftmaxFills>().sink_level_with_gradients : 1;
    draft.add_wide("sinks", {n.hq}, gaussian(2, level));
  }
}

}  // namespace

void add_specialties(Draft& draft, const SoftmaxSizes& n) {
  if (draft.uses("indices", chance_of(draft, "indices"))) {
    add_lists(draft, n);
  }
  if (draft.uses("block_mask", chance_of(draft, "block_mask"))) {
    add_blocks(draft, n);
  }
  choose_chunk(draft);
  if (contains(draft.limits().needed, "batched_slopes") ||
      draft.chance("batched_slopes", chance_of(draft, "batched_slopes"))) {
    add_rows_of_slopes(draft, n);
  }
  choose_lse_sinks(draft, n);
}

Extras softmax_specialty_shapes() {
  using namespace prefer;
  const Probe readout = selection_readout();
  const Preferences narrow = {Hq(2), Hkv(1), D(8), Dv(32)};
  const Preferences mixed = {cu_seqlens(true), N(5), decodes(true)};
  const auto with = [](const Preference& first, const Preferences& a, const Preferences& b = {}) {
    return Preferences{first}.with(a).with(b);
  };
  Extras shapes = {
      // A sixteenth of DeepSeek-V3.2's heads.
      {kDecode, {indices(true), K(2048), Hq(8), Hkv(1), D(576), Dv(512), Lq(1), Lk(4100)}},
      // One-hot values repeat after 65,536 keys, and would hide an index that wraps there.
      {kDecode, with(indices(true), narrow, {K(2048), B(2), Lq(2), Lk(70000), causal(false)})},
      {readout, with(indices(true), narrow, {K(2048), Lq(70), Lk(2100), causal(false)})},
      {kPrefill, {indices(true), K(512), Hq(4), Hkv(1), D(64), Lk(1030), causal(true)}},
      {kBatches, {indices(true), K(128), B(33), Hq(16), Hkv(1), D(32), Lq(1), Lk(520)}},
      {kMixed, with(indices(true), narrow.with(mixed), {K(256), Lq(70), Lk(4100)})},
      {kPrefill, {block_mask(true), block_size(128), Hq(8), Hkv(4), D(32), Lk(700)}},
      {readout, with(block_mask(true), narrow, {block_size(64), Lk(1030), causal(true)})},
      {readout, with(block_mask(true), narrow, {block_size(64), B(2), Lq(1), Lk(33000)})},
      {kMixed, with(block_mask(true), narrow.with(mixed), {block_size(64), Lq(260), Lk(2100)})},
      // Llama 4.
      {kDecode, {attention_chunk(8192), Hq(10), Hkv(2), D(128), Lq(1), Lk(8200), causal(true)}},
      {readout, with(attention_chunk(8192), narrow, {Lq(640), Lk(8200), causal(true)})},
      {readout, with(attention_chunk(512), narrow, {Lk(1100)})},
      {kMixed, with(attention_chunk(256), narrow.with(mixed), {Lq(130), Lk(4100)})},
      {kBatches, {batched_slopes(true), B(17), Hq(4), Hkv(2), D(16), Lq(1), Lk(1030)}},
      {kMixed, with(batched_slopes(true), narrow.with(mixed), {Lq(70), Lk(2100)})},
      {kDecode, {lse_sinks("false"), B(2), Hq(16), Hkv(1), D(64), Lq(1), Lk(8200)}},
  };
  std::ranges::copy(weighting_shapes(), std::back_inserter(shapes));
  return shapes;
}

Extras softmax_specialty_shapes_with_gradients() {
  using namespace prefer;
  Extras shapes = {
      {kPrefill, {indices(true), K(256), Hq(2), Hkv(1), D(32), Lk(520), causal(true)}},
      {kPrefill, {block_mask(true), block_size(128), Hq(2), Hkv(2), D(32), Lk(520)}},
      {kPrefill, {attention_chunk(256), Hq(2), Hkv(1), D(32), Lk(520), causal(true)}},
  };
  std::ranges::copy(weighting_shapes_with_gradients(), std::back_inserter(shapes));
  return shapes;
}

Extras shapes_across_chunks(const Limits& limits) {
  using namespace prefer;
  const auto menu = limits.menus.find("attention_chunk");
  const std::string fixed =
      limits.params.has("attention_chunk") ? limits.params.text("attention_chunk") : "";
  const auto chunk = parse_count(menu == limits.menus.end() ? fixed : menu->second.back());
  if (!chunk || *chunk > DimRules::kLargest) {
    return {};
  }
  const Preferences past = {attention_chunk(*chunk), Lk(*chunk + 9), causal(true)};
  // Lk varies by a sixteenth, and the queries still lie on both sides of the chunk's end.
  const Preferences across = {Lq(*chunk / 16 + 70), Hq(1), Hkv(1), D(4), Dv(32)};
  return {{selection_readout(), past.with(across)},
          {selection_readout(), past.with({Lq(17)})},
          {kDecode, past.with({Lq(1)})}};
}

std::vector<Probe> list_probes() {
  using namespace prefer;
  const Preferences long_lists = {indices(true), more_queries_than_keys(false), causal(false)};
  return {selection_readout().up_to(Size::very_large).preferring(long_lists),
          kRandom.up_to(Size::small).preferring({indices(true)})};
}

}  // namespace attncheck::suites
