#include "optimized/simd/attention_tasks.h"

#include <algorithm>

#include "core/parallel.h"

namespace attncheck::simd {
namespace {

// A head with one block of queries splits its keys among tasks. The span is fixed, so that the
// result does not depend on the number of threads, and long enough to hide the cost of merging.
constexpr int64_t kKeySpan = 2048;
// The sums and queries of so many heads of 128 take a quarter of a small second-level cache.
constexpr int64_t kMostHeadsInTurn = 8;

int64_t spans_of(const SoftmaxSequence& sequence) {
  const bool whole = sequence.queries > kQueryTile || sequence.keys <= kKeySpan;
  return whole ? 1 : blocks_of(kKeySpan, sequence.keys);
}

// Short sequences put several heads of a group in one block. A head's last block comes first,
// because under a causal mask it takes longest.
std::vector<QueryBlock> blocks_for(const Attention& attention, int64_t n) {
  const int64_t length = attention.sequences[n].queries;
  const int64_t most_heads = std::max<int64_t>(kQueryTile / std::max<int64_t>(length, 1), 1);
  std::vector<QueryBlock> blocks;
  for (int64_t head = 0; head < attention.heads;) {
    const int64_t heads = std::min(most_heads, attention.group - head % attention.group);
    for (int64_t tile = blocks_of(kQueryTile, length) - 1; tile >= 0; --tile) {
      const int64_t first = tile * kQueryTile;
      blocks.push_back({n, head, heads, first, std::min(kQueryTile, length - first)});
    }
    head += heads;
  }
  return blocks;
}

// In a page, or with the tokens before the heads, a tile's heads lie side by side. Decoding them in
// turn reads that memory in one go, which spares most of the misses in the TLB.
int64_t key_heads_in_turn(const Attention& attention) {
  int64_t spans = 0;
  bool side_by_side = attention.k.head_stride < attention.k.first.stride;
  for (const SoftmaxSequence& sequence : attention.sequences) {
    spans += spans_of(sequence);
    side_by_side = side_by_side || !sequence.pages.empty();
  }
  constexpr int64_t kTasksPerThread = 4;  // so that one that starts late holds up little
  const int64_t heads = spans * (attention.heads / attention.group);
  const int64_t affordable = heads / (kTasksPerThread * thread_count());
  return side_by_side ? std::clamp<int64_t>(affordable, 1, kMostHeadsInTurn) : 1;
}

}  // namespace

std::vector<AttentionTask> tasks_for(const Attention& attention) {
  const int64_t in_turn = key_heads_in_turn(attention);
  std::vector<AttentionTask> tasks;
  for (int64_t n = 0; n < std::ssize(attention.sequences); ++n) {
    const SoftmaxSequence& sequence = attention.sequences[n];
    const std::vector<QueryBlock> blocks = blocks_for(attention, n);
    const int64_t together = sequence.queries * attention.group <= kMostDecodeQueries ? in_turn : 1;
    const int64_t spans = spans_of(sequence);
    for (int64_t first = 0; first < std::ssize(blocks); first += together) {
      const int64_t end = std::min(first + together, std::ssize(blocks));
      for (int64_t span = 0; span < spans; ++span) {
        tasks.push_back({.blocks = {blocks.begin() + first, blocks.begin() + end},
                         .first_key = span * kKeySpan,
                         .end_key = span + 1 < spans ? (span + 1) * kKeySpan : sequence.keys,
                         .span = span,
                         .spans = spans});
      }
    }
  }
  return tasks;
}

}  // namespace attncheck::simd
