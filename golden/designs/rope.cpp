#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

void draw_rope(Sketch& sketch) {
  const auto rotary = sketch.params().optional_integer("rotary_dim");
  sketch.settle("B", 1);
  sketch.settle("H", 1);
  sketch.settle("L", 4);
  sketch.settle("D", 8, [&](int64_t size) { return rotary ? size >= *rotary : size % 2 == 0; });
  sketch.add("x", {"B", "H", "L", "D"});
  sketch.add_optional("positions", {"B", "L"}, TensorRole::index);
}

}  // namespace

Family rope_family() {
  const Pattern scattered = [](const Place& at) { return static_cast<double>(at.bits % 40); };
  Family family{
      "rope",
      "",
      draw_rope,
      {{"halves", "the other pairing of channels", "interleaved=false B=2 H=2"},
       {"interleaved", "the other pairing of channels", "interleaved=true"},
       {"base", "a base that is always 10000", "base=500000 L=12 D=16"},
       {"offset", "position_offset ignored", "position_offset=7"},
       {"partial", "frequencies from D, or channels past rotary_dim unwritten", "rotary_dim=4 D=7"},
       {"positions",
        "the wrong item's positions, or the offset ignored beside them",
        "B=2 position_offset=3",
        {{"positions", scattered}}},
       {"past-2048", "positions or angles in 16 bits", "position_offset=2047"},
       {"long-positions",
        "a table that ends too soon",
        "",
        {{"positions", cycle({4097, 8191, 32769, 131071})}}},
       {"far-positions", "positions held in too few bits", "D=16 position_offset=1000000"},
       {"constants", "the sign of the sine", "L=9", {{"x", all(1)}}}}};
  family.with_gradients = {{"halves", "a rotation that is not reversed"},
                           {"interleaved", "the other pairing of channels"},
                           {"offset", "position_offset ignored"},
                           {"partial", "channels past rotary_dim left without a gradient"}};
  family.values = "x";
  return family;
}

}  // namespace attncheck::golden
