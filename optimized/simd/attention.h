// Tiled attention. Scores are held transposed, a row for each key and a lane for each query, so
// that keys and values are read where they lie and the softmax needs no sums across lanes.
#pragma once

#include <optional>
#include <vector>

#include "optimized/common/operands.h"
#include "optimized/common/options.h"
#include "optimized/common/sequences.h"
#include "optimized/simd/key_rows.h"
#include "optimized/simd/rows.h"

namespace attncheck::simd {

struct Attention {
  SoftmaxOptions options;
  std::vector<SoftmaxSequence> sequences;
  int64_t heads;
  int64_t group = 1;  // query heads for each key head
  Heads q;
  Heads k;  // with a page in place of each batch item, if the sequences list pages
  Heads v;
  std::optional<Coding> k_coding;  // if `k` holds codes
  std::optional<Coding> v_coding;
  Heads out;
  std::optional<Heads> lse;  // one row
  Planes<uint8_t> mask{nullptr};
  Planes<float> bias{nullptr};
  // Each of these may be empty.
  std::vector<float> slopes;
  std::vector<float> sinks;
  // Weigh by elu1(q)·elu1(k) in place of the softmax: the hybrid layer's masked linear path.
  bool linear_weights = false;
};

// For a case of the variant `softmax`.
Attention attention_of(const Problem& problem, const TensorMap& outputs);

void attend(const Attention& attention);

// Four vectors of queries fill the registers of a product.
inline constexpr int64_t kQueryTile = 64;

// The queries of one task. They take up lanes head by head, and share their keys.
struct QueryBlock {
  int64_t sequence;
  int64_t first_head;
  int64_t heads;
  int64_t first_query;  // in its sequence
  int64_t queries;

  int64_t size() const { return heads * queries; }
};

}  // namespace attncheck::simd
