// Vectors that a suite has only where --always or --param names what they are about.
#include <algorithm>

#include "core/key_selection.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

// Distinct keys below `keys`, in an order of their own for each query, and with -1 among them.
Pattern untidy_lists(int64_t keys) {
  return [=](const Place& at) {
    // A prime that divides no count of keys here.
    constexpr int64_t kStep = 10007;
    const int64_t key = (at[-1] * kStep + 3 * at[-2] + 5 * at[-3]) % keys;
    return at[-1] >= keys || at.uniform() < 0.25 ? -1 : static_cast<double>(key);
  };
}

std::vector<Design> list_designs() {
  const Choice readout = {"v", one_hot()};
  const auto is_blank = [](const Place& at) { return at[-2] == 1 || (at[-2] == 2 && at[-1] < 64); };
  return {{"indices",
           "a negative index read, a list taken as sorted, or another query's list",
           "B=2 Hq=2 Lq=5 Lk=13 K=6",
           {{"indices", untidy_lists(13)}, readout}},
          {"indices-causal",
           "a listed key of the future seen",
           "Lq=5 Lk=13 K=8 causal=true align=bottom_right",
           {{"indices", untidy_lists(13)}, readout}},
          {"indices-empty",
           "NaN from a list, or from its first tile, that holds no key",
           "Lq=3 Lk=90 K=70",
           {{"indices", except(untidy_lists(90), -1, is_blank)}}},
          {"indices-other-negatives",
           "a negative index other than -1 read",
           "Lq=2 Lk=13 K=4",
           {{"indices", cycle({5, -2, 9, -14})}, readout}},
          {"indices-2048",
           "entries dropped from a long list",
           "Lq=2 Lk=2100 K=2048 D=2 Dv=32",
           {{"indices", untidy_lists(2100)}, {"q", all(0)}, readout}},
          {"indices-packed",
           "indices counted from the start of the pack",
           "Lk=12 N=2 K=4",
           {{"cu_seqlens", cycle({0, 5, 12})}, {"indices", untidy_lists(5)}, readout}}};
}

std::vector<Design> block_designs() {
  const Choice readout = {"v", one_hot()};
  const Choice blocks = {"block_mask", share(0.6)};
  return {{"block-mask",
           "another head's or item's blocks, or a partial block dropped",
           "B=2 Hq=2 Lq=10 Lk=14 block_size=4",
           {blocks, readout}},
          {"block-mask-causal",
           "a block on the diagonal taken as full",
           "Lk=14 block_size=4 causal=true",
           {blocks, readout}},
          {"block-mask-decode",
           "a row of blocks chosen by a query's position, not its index",
           "Hq=2 Lq=10 Lk=14 block_size=4 align=bottom_right",
           {blocks, readout}},
          {"block-mask-64",
           "a block's edge at a tile's edge",
           "Lk=150 D=4 block_size=64",
           {{"block_mask", cycle({1, 0, 1})}}},
          {"block-mask-128",
           "a block's edge at a tile's edge",
           "Lk=300 D=4 block_size=128",
           {{"block_mask", cycle({0, 1, 1})}}},
          {"block-mask-oblong",
           "the two sides of a block exchanged",
           "Lq=7 Lk=14 block_size=[2,4]",
           {blocks, readout}},
          {"block-mask-packed",
           "blocks counted from the start of the pack",
           "Lk=15 N=2 block_size=4",
           {{"cu_seqlens", cycle({0, 6, 15})},
            {"block_mask", share(0.6), {"N", "Hq", "Mq", "Mk"}},
            readout}}};
}

std::vector<Design> chunk_designs() {
  const Choice readout = {"v", one_hot()};
  return {{"chunks",
           "a chunk without an end, or taken as a window",
           "Lk=14 attention_chunk=4",
           {readout}},
          {"chunks-decode",
           "a query's chunk taken from its row index",
           "Lq=3 Lk=13 attention_chunk=4 causal=true align=bottom_right",
           {readout}},
          {"chunks-tall",
           "a query before the first key put into chunk 0",
           "Lq=9 Lk=6 attention_chunk=4 align=bottom_right",
           {readout}},
          {"chunks-packed",
           "chunks counted from the start of the pack",
           "Lk=15 N=2 attention_chunk=4 causal=true",
           {{"cu_seqlens", cycle({0, 6, 15})}, readout}},
          {"chunks-8192",
           "the end of one of Llama 4's chunks",
           "Lq=8 Lk=8196 D=2 Dv=16 attention_chunk=8192 causal=true align=bottom_right",
           {{"q", all(0)}, readout}}};
}

std::vector<Design> slope_designs() {
  return {{"batched-slopes",
           "another item's row of slopes",
           "B=3 Hq=2",
           {{"alibi_slopes", uniform(0.05, 0.8), {"B", "Hq"}}}},
          {"batched-slopes-packed",
           "one row of slopes for the whole pack",
           "Hq=2 Lk=12 N=2",
           {{"cu_seqlens", cycle({0, 5, 12})}, {"alibi_slopes", uniform(0.05, 0.8), {"N", "Hq"}}}}};
}

std::vector<Design> sink_designs() {
  const Choice sinks = {"sinks", normal(1, 1)};
  return {{"lse-without-sink",
           "an lse that includes the sink, or an out that lacks it",
           "Hq=2 lse_sinks=false",
           {sinks}},
          {"lse-without-sink-empty",
           "the sink as the lse of a row that sees no key",
           "Hq=2 Lq=5 Lk=3 causal=true align=bottom_right lse_sinks=false",
           {sinks}}};
}

}  // namespace

void draw_key_selection(Sketch& sketch) {
  if (sketch.has_size_for("K")) {
    sketch.settle("K", 1);
    sketch.add_optional("indices", {"B", "Lq", "K"}, TensorRole::index);
  }
  if (sketch.params().is_set("block_size")) {
    const BlockShape block = block_shape_in(sketch.params());
    sketch.define("Mq", block.rows_for(sketch.size("Lq")));
    sketch.define("Mk", block.columns_for(sketch.size("Lk")));
    sketch.add_optional("block_mask", {"B", "Hq", "Mq", "Mk"}, TensorRole::mask);
  }
}

Family with_specialty_designs(Family softmax) {
  const std::pair<const char*, std::vector<Design>> groups[] = {
      {"indices", list_designs()},
      {"block_mask", block_designs()},
      {"attention_chunk", chunk_designs()},
      {"batched_slopes", slope_designs()},
      {"lse_sinks", sink_designs()}};
  for (const auto& [specialty, designs] : groups) {
    add_specialty(softmax, specialty, designs);
  }
  return softmax;
}

}  // namespace attncheck::golden
