#include "core/schemas/schemas.h"

namespace attncheck::schemas {
namespace {

void declare_rope(Binder& binder) {
  binder.input("x");
  binder.optional("positions");
  binder.output("out");

  const int64_t channels = binder.dim("D");
  const int64_t rotary = binder.params().optional_integer("rotary_dim").value_or(channels);
  if (rotary % 2 != 0 || rotary > channels) {
    refuse("parameter 'rotary_dim' (by default D): expected an even number up to D={}, found {}",
           channels, rotary);
  }
  binder.resolve(binder.params().with_integer("rotary_dim", rotary));
}

}  // namespace

Variant rope() {
  return {.name = "rope",
          .summary = "rotary position embedding, in halves or interleaved",
          .params = {{"base", Kind::positive, "10000"},
                     {"position_offset", Kind::count, "0"},
                     {"rotary_dim", Kind::positive_count, "null"},
                     {"interleaved", Kind::flag, "false"}},
          .dims = {{"B", Counts::batch_items, {independent}},
                   {"H", Counts::heads, {independent}},
                   {"L", Counts::tokens},
                   {"D", Counts::channels}},
          .inputs = {hidden_states({"B", "H", "L", "D"}, {follows_layout}),
                     {"positions", {"B", "L"}, TensorRole::index}},
          .outputs = {result({"B", "H", "L", "D"}, {follows_layout})},
          .declare = declare_rope,
          .claims = {{"rotation"}}};
}

}  // namespace attncheck::schemas
