// One query in softmax's backward pass: its weights, and how wrong a kernel's weights, lse and δ
// can be. softmax_gradients.cpp has the notation.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "reference/budgets/dropout_model.h"
#include "reference/budgets/softmax_model.h"
#include "reference/budgets/softmax_pair.h"
#include "reference/mods/slope.h"

namespace attncheck::reference {

// A row for each key or channel, and a column for each query of a panel.
using Grid = fast::AlignedValues;

// What all heads share.
struct GradientModel : PairModel {
  GradientModel(const Problem& judged, const Precision& precision);

  const Problem& problem;
  ErrorModel model;
  std::optional<Differentiated> score_mod =
      problem.mods.score ? std::optional(Differentiated(*problem.mods.score)) : std::nullopt;
  bool is_sigmoid = has_sigmoid_weights(problem.params);
};

// Also sets what the allowance of that gradient says of all its elements.
LastSum last_sum_of(const GradientModel& shared, const TensorSpec& gradient, Allowance& allowance);

// The matrix products of a panel of queries with the keys that any of them can see.
struct PanelProducts {
  explicit PanelProducts(const QueryRows& rows)
      : width(fast::panel_width_for(rows.count)),
        first_key(rows.first_visible(0)),
        keys(std::max<int64_t>(rows.end_visible(rows.count - 1) - first_key, 0)) {}

  int64_t width;
  int64_t first_key;
  int64_t keys;
  fast::Moments grad_out = {};
  fast::Moments raw = {};  // scale·q·k
  fast::Moments dp = {};
  Grid out = {};  // filled in once the rows have their weights

  int64_t place(int64_t key, int64_t query) const { return (key - first_key) * width + query; }

  static ProductSums at(const fast::Moments& products, int64_t place) {
    return {products.values[place], products.sizes[place], products.squares[place]};
  }

  // The products of rows, of their sizes and of their squares.
  fast::Moments against(const fast::Moments& by_key, const fast::Moments& queries) const;
  // For each channel and query, the sum over the keys of `which` times `factors`.
  Grid over_keys(const fast::Moments& by_key, const Grid& which, const Grid& factors) const;
};

class GradientRow {
 public:
  // Works out the weights of the panel's query `i`. Sigmoid weights get their errors too, and have
  // neither lse nor δ.
  GradientRow(const GradientModel& shared, const KeyHead& head, const QueryRows& rows,
              const PanelProducts& panel, int64_t i);

  const std::vector<Pair>& pairs() const { return pairs_; }
  const WeighedRow& weighed() const { return weighed_; }

  // Also fills in the errors of the pairs. `queries` is how many rows read the key head.
  DifferentiatedRow differentiate(double queries);

 private:
  void modify_pairs(const Differentiated& score_mod);
  ProductSums dp_of(const Pair& pair) const;

  const GradientModel& g_;
  const QueryRows& rows_;
  const PanelProducts& panel_;
  int64_t i_;
  std::vector<Pair> pairs_;
  WeighedRow weighed_{{rows_.sink, rows_.sink, rows_.base}};
};

}  // namespace attncheck::reference
