#include "properties/checks/rotation.h"
#include "properties/variants/magnitudes.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

constexpr double kRotatedElements = 4e4;

struct RopeFills {
  Fill x = {};  // in place of Gaussian values with the case's edges
  bool long_positions = false;
};

void draw_rope(Draft& draft) {
  const auto fills = draft.fills<RopeFills>();
  draft.flag("interleaved", 0.4);
  draft.choose("base", {"10000", "500000", "100", "1000000"}, 0.4);
  const bool farthest = draft.has(Edge::far_positions);
  const bool far = fills.long_positions || draft.is_real();
  const Names offsets = farthest ? Names{"262144", "1048575"}
                        : far    ? Names{"0", "2048", "4097", "32768", "131071"}
                                 : Names{"0", "1", "7", "100"};
  // A kernel that takes no offset has the first.
  draft.choose("position_offset", draft.accepts("position_offset") ? offsets : Names{"0"},
               far ? 1 : 0.4);
  draft.choose("rotary_dim", {"null", "2", "4", "6", "16"}, 0.3);
  const auto rotary = draft.params().optional_integer("rotary_dim");
  const int64_t b = draft.batch();
  const int64_t h = draft.dim("H", {1, 2, 3});
  const int64_t d = draft.dim("D", head_sizes(draft.size()), [&](int64_t size) {
    return rotary ? size >= *rotary : size % 2 == 0;
  });
  const auto width = static_cast<double>(h * d);
  const double most = most_tokens(draft, width * static_cast<double>(std::max<int64_t>(b, 1)));
  const int64_t length =
      draft.length("L", draft.size(), draft.room(kRotatedElements / width, most));
  // A rotated pair is up to √2 times as large.
  draft.add("x", {b, h, length, d},
            fills.x ? fills.x : with_edges(draft, gaussian(), value_size(draft, 2)));
  if (draft.uses("positions", 0.4)) {
    const int64_t span = farthest ? 1 << 20 : far ? 131072 : 2 * length + 8;
    draft.add("positions", {b, length}, DType::i64,
              [=](const Element& e) { return static_cast<double>(e.below(span)); });
  }
}

Conventions rope_conventions(const Problem& problem) {
  const bool interleaved = problem.params.flag("interleaved");
  return {{interleaved ? "the other RoPE pairing: halves, interleaved=false"
                       : "the other RoPE pairing: interleaved=true",
           with_params(problem, {interleaved ? "interleaved=false" : "interleaved=true"})},
          {"position_offset=0: it ignores the offset", with_params(problem, {"position_offset=0"})},
          {"rotary_dim=D: it rotates every channel", with_params(problem, {"rotary_dim=null"})},
          {"base=10000: it ignores the base", with_params(problem, {"base=10000"})}};
}

}  // namespace

Suite rope() {
  using namespace prefer;
  Extras edges = with_each({Edge::far_positions, Edge::huge_values, Edge::tiny_values});
  edges.push_back({kEdgeValues, {positions(true), Edge::far_positions}});
  return {.default_cases = 144,
          .draw = draw_rope,
          .probes = {kRandom.up_to(Size::very_large),
                     {.name = "long positions",
                      .largest = Size::small,
                      .fills = RopeFills{.long_positions = true}},
                     kConstants.up_to(Size::very_large).filling(RopeFills{.x = constant(1)})},
          .real_shapes = {{kPrefill, {H(32), D(128), L(70), base(500000), rotary_dim(false)}},
                          {kDecode, {B(65), H(8), D(128), L(1), positions(true)}},
                          {kWideAndLong, {H(1), D(64), L(4100)}},
                          {kPrefill, {H(16), D(256), L(17), rotary_dim(64), base(10000000)}},
                          {kPrefill, {B(2), H(128), D(64), L(9)}},
                          {kDecode, {B(3), H(71), D(96), L(1)}},
                          {kManyAndLong, {B(2), H(12), D(8), L(1030)}},
                          {kManyAndLong, {H(1), D(2), L(131072), rotary_dim(false)}}},
          .real_shapes_with_gradients = {{kPrefill, {B(2), H(32), D(64), L(5)}}},
          .edges = edges,
          .checks = {{"rotation", rotation}},
          .conventions = rope_conventions};
}

}  // namespace attncheck::suites
