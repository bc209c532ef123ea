#include "properties/variants/softmax_sizes.h"

#include <algorithm>
#include <cmath>

#include "core/weighting.h"
#include "properties/variants/packing.h"
#include "properties/variants/parts.h"
#include "properties/variants/softmax_probes.h"
#include "properties/variants/softmax_storage.h"
#include "properties/variants/softmax_weighting.h"

namespace attncheck::suites {
namespace {

using enum SoftmaxFills::Lengths;

// Query-key pairs in a case, at head size 16: a few milliseconds, and for the one probe that makes
// both lengths long, a few tenths of a second.
constexpr double kPairs = 1.25e6;
constexpr double kPairsWhenSquare = 18e6;

// Multiply-adds at real shapes: a prefill of 1,024 tokens with 32 heads of 128. The oracle takes
// seven products for a kernel's two, so its originals get less.
constexpr double kMostWork = 1e10;
constexpr double kMostOracleWork = kMostWork / 3;

bool has_lengths(const Draft& draft, SoftmaxFills::Lengths lengths) {
  return draft.fills<SoftmaxFills>().lengths == lengths;
}

// A gradient that is summed in 16 bits stands out only after hundreds of tiles, and over enough
// rows for the grade.
SoftmaxSizes draw_long_sums(Draft& draft, bool packed) {
  constexpr double kLongest = 33'000;  // just past 32,768
  SoftmaxSizes n{draw_batch(draft, packed), 0, draw_key_heads(draft, "Hkv", {1})};
  n.hq = draft.dim("Hq", {n.hkv}, [&](int64_t heads) { return heads % n.hkv == 0; });
  n.d = draft.dim("D", {8});
  n.dv = draft.same_length("Dv", n.d);
  const bool tall = has_lengths(draft, sums_over_queries);
  const int64_t few = (tall ? n.lk : n.lq) = draft.dim(tall ? "Lk" : "Lq", {32});
  // --dim may ask for more than 32 rows of 8 channels. Past 16 times that, the sums get shorter.
  const double room = 32.0 * 8 / static_cast<double>(std::max<int64_t>(1, n.b * n.hq * few * n.d));
  (tall ? n.lq : n.lk) =
      draft.length(tall ? "Lq" : "Lk", Size::huge, kLongest * std::min(1.0, 16 * room));
  return n;
}

SoftmaxSizes draw_heads_and_widths(Draft& draft, bool packed) {
  const bool is_long = draft.size() >= Size::large;
  const bool readout = draft.probe().readout;
  SoftmaxSizes n{draw_batch(draft, packed)};
  n.hkv = draw_key_heads(draft, "Hkv", is_long ? Shape{1} : Shape{1, 1, 2, 2, 3});
  n.hq =
      draft.dim("Hq", is_long ? Shape{n.hkv} : Shape{n.hkv, n.hkv, 2 * n.hkv, 2 * n.hkv, 3 * n.hkv},
                [&](int64_t heads) { return heads % n.hkv == 0; });
  const Shape sizes = draft.channels_or(head_sizes(draft.size()));
  n.d = draw_key_width(draft, readout && is_long ? Shape{4, 8} : sizes);
  // A wide one-hot v leaves fewer keys to each channel.
  const Shape value_sizes = readout && draft.size() > Size::tiny ? Shape{24, 32} : sizes;
  n.dv = draw_value_width(draft, n.d, value_sizes, readout ? 1 : 0.35);
  return n;
}

SoftmaxRoom room_for(Draft& draft, const SoftmaxSizes& n) {
  const Capacity capacity = draft.capacity();
  const auto channels = static_cast<double>(n.d + n.dv);
  const auto heads = static_cast<double>(std::max<int64_t>(1, n.b * n.hq));
  const auto group = static_cast<double>(n.hq) / static_cast<double>(n.hkv);
  const Draft::Originals few = draft.originals(n.b, n.hkv);
  const double oracle_heads =
      group * static_cast<double>(std::max<int64_t>(1, few.batch * few.heads));
  // Faults at the edges need rows of 512 keys, also where there are gradients.
  const double effort = draft.effort() * (draft.has_gradients() && draft.probe().tilted ? 3 : 1);
  const double pairs =
      has_lengths(draft, long_square) ? kPairsWhenSquare * draft.effort() : kPairs * effort;
  // An exponential costs about as much as 32 multiply-adds.
  const double most = std::min(kMostWork / heads, kMostOracleWork / oracle_heads) / (channels + 32);
  const DimRules& rules = draft.dim_rules();
  const auto shortest =
      static_cast<double>(std::max<int64_t>(1, std::min(rules.least("Lq"), rules.least("Lk"))));
  // With gradients, the keys come back as outputs.
  const double key_elements = draft.has_gradients() ? capacity.outputs / 4 : capacity.inputs * 0.9;
  // A quarter of the capacity for outputs is 512 tokens of 32 heads of 128, in a tenth of a second.
  // Half of the scores leave room for a length that --dim rounds up.
  return {draft.room(pairs / std::max(1.0, channels / 40) / heads,
                     std::min(most, capacity.scores / 2 / heads), shortest),
          capacity.outputs / (draft.has_gradients() ? 4 * channels : 2.0 * n.dv) / heads,
          std::min(key_elements * group, capacity.repeated_keys) / heads / channels};
}

void draw_lengths(Draft& draft, SoftmaxSizes& n) {
  const SoftmaxRoom room = room_under_weighting(draft, n, room_for(draft, n));
  if (has_lengths(draft, one_query)) {
    n.lq = draft.dim("Lq", {1});
    n.lk = draft.length("Lk", draft.size(), std::min(room.pairs / n.lq, room.keys));
    return;
  }
  const double differ = draft.is_real()                    ? (draft.prefers("Lq") ? 1 : 0)
                        : draft.size() >= Size::very_large ? 1
                                                           : 0.55;
  if (draft.dim_rules().ties("Lq", "Lk") || !draft.chance("lengths differ", differ)) {
    const auto most_queries = static_cast<double>(draft.dim_rules().ceiling("Lq"));
    const double most = std::min({std::sqrt(room.pairs), room.queries, room.keys, most_queries});
    n.lk = draft.length("Lk", draft.size(), most);
    n.lq = draft.same_length("Lq", n.lk);
    return;
  }
  const bool rarely_tall = draft.size() == Size::huge || draft.is_real();
  const bool tall = draft.chance("more queries than keys", rarely_tall ? 0 : 0.25);
  const auto draw = [&](bool queries, Size size, double other) {
    const double most = std::min(room.pairs / other, queries ? room.queries : room.keys);
    return (queries ? n.lq : n.lk) = draft.length(queries ? "Lq" : "Lk", size, most);
  };
  const int64_t shortest = std::max<int64_t>(1, draft.dim_rules().least(tall ? "Lk" : "Lq"));
  const int64_t longer = draw(tall, draft.size(), static_cast<double>(shortest));
  const Size other = draft.chance("few on the short side", 0.35) ? Size::tiny : draft.size();
  draw(!tall, other, static_cast<double>(longer + 1));
}

}  // namespace

SoftmaxSizes draw_softmax_sizes(Draft& draft, bool packed) {
  const bool long_sums =
      (has_lengths(draft, sums_over_keys) || has_lengths(draft, sums_over_queries)) &&
      byte_size(draft.dtype()) == 2 && dropout_rate(draft.params()) == 0;
  SoftmaxSizes n = long_sums ? draw_long_sums(draft, packed) : draw_heads_and_widths(draft, packed);
  if (!long_sums) {
    draw_lengths(draft, n);
  }
  const double keys = static_cast<double>(n.b) * n.hq * n.lk;
  draft.require_room("scores", keys * n.lq, draft.capacity().scores);
  draft.require_room("elements of k and v over all query heads", keys * (n.d + n.dv),
                     draft.capacity().repeated_keys);
  const Draft::Originals few = draft.originals(n.b, n.hkv);
  return {few.batch, n.hq / n.hkv * few.heads, few.heads, n.d, n.dv, n.lq, n.lk};
}

}  // namespace attncheck::suites
