// What the budgets of softmax's outputs and of its gradients share.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "reference/budgets/error_model.h"
#include "reference/budgets/softmax_formulas.h"
#include "reference/fast/softmax_sweep.h"
#include "reference/mods/running_error.h"

namespace attncheck::reference {

struct WildValue {
  int64_t key;
  int64_t channel;
};

// Of factor·matrix.
fast::Moments moments_of(const Tensor& matrix, std::vector<WildValue>& wild, double factor = 1);

struct KeyHead {
  // Whether `k` and `v` have their sizes and squares.
  enum class Sizes { kept, left_out };

  KeyHead(const Problem& problem, int64_t b, int64_t h, Sizes sizes = Sizes::kept);
  KeyHead(const KeyHead&) = delete;
  KeyHead& operator=(const KeyHead&) = delete;
  ~KeyHead();

  int64_t keys;
  std::vector<WildValue> wild_k;
  std::vector<WildValue> wild_v;
  fast::Moments k;
  fast::Moments v;
  std::vector<double> key_sizes;
  double flushable_key;             // the largest Σ|k| over the elements that are subnormal in f32
  std::vector<double> value_means;  // of each channel
  std::vector<double> block_values;  // Survey::block_sizes
  double largest_value;
  std::optional<fast::Singles> singles;  // for floors
};

fast::ScoreErrors score_errors(const Problem& problem, const ErrorModel& model);

// Whether bounds may be summed in f32. Golden vectors are smaller, and so their budgets do not
// depend on the CPU's vectors.
bool has_many_scores(const Problem& problem);

// Whether the contract allows an approximation that errs to one side throughout.
bool weights_may_lean(const Problem& problem, const ErrorModel& model);

// Up to kPanelWidth queries of one head.
struct PanelPlace {
  int64_t b;
  int64_t h;
  int64_t first;
};

// Up to kPanelWidth queries of one head: which keys they see, and what is added to their scores.
class QueryRows {
 public:
  QueryRows(const Problem& problem, int64_t keys, int64_t b, int64_t h, int64_t first);
  // As budgets need them: `base` also allows for keys that a kernel may flush to 0.
  QueryRows(const Problem& problem, const KeyHead& head, int64_t b, int64_t h, int64_t first);

  // These queries' rows of a tensor [B,Hq,Lq,*].
  Tensor of(const Tensor& tensor) const;

  int64_t first_visible(int64_t i) const { return first_visible_[i]; }
  int64_t end_visible(int64_t i) const { return end_visible_[i]; }
  // Among the keys.
  int64_t place_of_query(int64_t i) const { return first_position_ + i; }
  double distance(int64_t i, int64_t j) const {
    return static_cast<double>(std::abs(first_position_ + i - j));
  }

  // As score_mod has it.
  expressions::Position position(int64_t i, int64_t j) const {
    expressions::Position pair = first_pair_;
    pair[expressions::kQuery] += i;
    pair[expressions::kKey] = j;
    return pair;
  }

  bool sees(int64_t i, int64_t j) const {
    const int64_t at = i * keys_in_case_ + j;
    return j >= first_visible_[i] && j < end_visible_[i] && (mask_.empty() || mask_[at] != 0) &&
           (bias_.empty() || bias_[at] != -INFINITY);
  }

  // [count, Dv]: for each query and channel, the largest size among the values that it sees.
  std::vector<double> largest_seen(const KeyHead& head) const;

  bool has_offsets() const { return !mask_.empty() || !bias_.empty() || slope_ != 0; }

  // bias − slope·distance
  double offset(int64_t i, int64_t j) const {
    const double bias = bias_.empty() ? 0 : std::max(bias_[i * keys_in_case_ + j], kLowestScore);
    return bias - slope_ * distance(i, j);
  }

  // The row-major position of a pair's element in `bias`, which may broadcast.
  int64_t place_in_bias(int64_t i, int64_t j) const {
    return first_in_bias_ + i * bias_steps_[2] + j * bias_steps_[3];
  }

  int64_t count;
  double sink = -INFINITY;
  double span = 0;  // no position or distance is larger
  double base = 0;  // a size that every score's error is relative to
  bool has_wild_options = false;

 private:
  int64_t b_;
  int64_t h_;
  int64_t first_;
  int64_t keys_in_case_;
  expressions::Position first_pair_;
  int64_t first_position_ = 0;
  double slope_ = 0;
  std::vector<double> mask_;
  std::vector<double> bias_;
  Shape bias_steps_ = Shape(4, 0);
  int64_t first_in_bias_ = 0;
  std::array<int64_t, fast::kPanelWidth> first_visible_ = {};
  std::array<int64_t, fast::kPanelWidth> end_visible_ = {};
};

}  // namespace attncheck::reference
