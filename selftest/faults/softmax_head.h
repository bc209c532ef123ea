// Softmax attention for one head: which keys a query sees, their scores, and the online softmax.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/problem.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults {

struct ScoredKey {
  float score;
  const float* value;
};

using SharedMatrix = std::shared_ptr<const Matrix>;

inline SharedMatrix shared(Matrix matrix) {
  return std::make_shared<const Matrix>(std::move(matrix));
}

struct SoftmaxHead {
  Matrix q;
  SharedMatrix k_transposed;  // the query heads of a group share this and `v`
  SharedMatrix v;
  Plane mask;
  Plane bias;
  int64_t key_count = 0;       // kv_len, or all of them
  int64_t first_position = 0;  // where query 0 stands among the keys
  bool causal = false;
  std::optional<int64_t> window_left;
  std::optional<int64_t> window_right;
  float scale = 1;
  float softcap = 0;
  float slope = 0;
  float sink = -INFINITY;
  const SoftmaxHead* first_head = nullptr;  // only for a faulty kernel that reads its lse

  int64_t key_of(const ScoredKey& scored) const {
    return (scored.value - v->values.data()) / v->cols;
  }
};

struct KeyRange {
  int64_t begin;
  int64_t end;

  bool holds(int64_t key) const { return begin <= key && key < end; }
};

// The scores of one query, a tile of keys at a time.
class RowScores {
 public:
  RowScores(const SoftmaxHead& head, int64_t row, const Quirks& quirks);

  // The keys that the kernel walks over.
  KeyRange visited() const;

  // The keys of the tile that take part in the softmax. Valid until the next call.
  std::span<const ScoredKey> score(KeyRange tile);

  // What the softcap makes of q·k for the key at this place in that tile.
  float capped_score(int64_t place) const { return capped(dots_[place] * head_.scale); }

  // The largest score of that tile, as the kernel sees it.
  float tile_maximum() const { return tile_maximum_; }

 private:
  float capped(float score) const;
  float score_of(float dot, int64_t key) const;
  bool only_scales() const;
  void add_plain_tile(KeyRange tile);
  void add(float score, int64_t key);
  void add_hidden(float dot, int64_t key);

  const SoftmaxHead& head_;
  const Quirks& quirks_;
  int64_t row_;
  KeyRange band_;  // what kv_len, causality and the window leave
  std::vector<float> dots_;
  std::vector<ScoredKey> keys_;
  float tile_maximum_ = -INFINITY;
  bool any_visible_ = false;
};

struct SoftmaxResult {
  Matrix out;
  Matrix lse;  // one column, in base e, -inf for an empty row
};

SoftmaxResult attend(SoftmaxHead head, const Quirks& quirks);

// Calls visit(batch item, head, its tensors) for a case of the variant `softmax`.
void for_each_head(const Problem& problem, const Quirks& quirks,
                   const std::function<void(int64_t, int64_t, SoftmaxHead)>& visit);

// As run_softmax, with each head changed by `adjust` first.
void run_adjusted_softmax(const Problem& problem, const TensorMap& outputs, const Quirks& quirks,
                          const std::function<void(SoftmaxHead&)>& adjust);

// From base e, and -inf for an empty row, to what the parameters ask for.
Matrix in_convention(Matrix lse, const Params& params, const Quirks& quirks);

// A query and a key that it sees, as the backward pass of a softmax has them.
struct BackwardPair {
  int64_t b;
  int64_t h;
  int64_t query;
  int64_t key;
  float score;
  float weight;
  float grad_weight;
  float mean;  // of the row's grad_weight, from `out`
};

struct PairGradients {
  float weight;  // with which grad_out reaches the key's value
  float grad_score;
};

using PairRule = std::function<PairGradients(const BackwardPair&)>;

// The backward pass, once `outputs` hold the forward one's. A rule replaces that of the softmax.
void add_softmax_gradients(const Problem& problem, const TensorMap& outputs, const Quirks& quirks,
                           const PairRule& rule = {});

}  // namespace attncheck::faults
