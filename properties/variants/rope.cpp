#include "properties/checks/rotation.h"
#include "properties/variants/parts.h"

namespace attncheck::suites {
namespace {

constexpr double kRotatedElements = 4e4;

void draw_rope(Draft& draft) {
  draft.flag("interleaved", 0.4);
  draft.choose("base", {"10000", "500000", "100", "1000000"}, 0.4);
  const bool far = draft.is("long positions");
  draft.choose("position_offset",
               far ? Names{"0", "2048", "4097", "32768", "131071"} : Names{"0", "1", "7", "100"},
               far ? 1 : 0.4);
  draft.choose("rotary_dim", {"null", "2", "4", "6", "16"}, 0.3);
  const auto rotary = draft.params().optional_integer("rotary_dim");
  const int64_t b = draft.batch();
  const int64_t h = draft.dim("H", {1, 2, 3});
  const int64_t d = draft.dim("D", head_sizes(draft.size()), [&](int64_t size) {
    return rotary ? size >= *rotary : size % 2 == 0;
  });
  const int64_t length =
      draft.length("L", draft.size(), kRotatedElements / static_cast<double>(h * d));
  draft.add("x", {b, h, length, d}, draft.is("constants") ? constant(1) : gaussian());
  if (draft.uses("positions", 0.4)) {
    const int64_t span = far ? 131072 : 2 * length + 8;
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
  return {.default_cases = 144,
          .draw = draw_rope,
          .probes = {{"random", Size::very_large, "{}", kGraded},
                     {"long positions", Size::small},
                     {"constants", Size::very_large}},
          .independent_dims = {"B", "H"},
          .checks = {{"rotation", rotation}},
          .conventions = rope_conventions};
}

}  // namespace attncheck::suites
