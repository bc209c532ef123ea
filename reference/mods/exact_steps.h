// The steps of an expression that no kernel may round, for one query against a run of keys.
#pragma once

#include <vector>

#include "core/expressions/expression.h"
#include "core/problem.h"

namespace attncheck::reference {

// Of a query in a problem that may be part of a case, against the key 0.
inline expressions::Position position_in_case(const Problem& problem, int64_t b, int64_t h,
                                              int64_t query) {
  return {problem.mods.first_item + b, problem.first_along("Hq") + h,
          problem.first_along("Lq") + query, 0};
}

// For each step a value for each key, or one for all keys where it depends on none.
template <class T>
class StepValues {
 public:
  explicit StepValues(const expressions::Expression& expression) : rows_(expression.size()) {
    for (int step = 0; step < expression.size(); ++step) {
      const bool varies =
          expression[step].reads(expressions::kKey) || expression[step].reads(expressions::kScore);
      rows_[step].stride = varies ? 1 : 0;
    }
  }

  std::vector<T>& to_fill(int step, int64_t keys) {
    rows_[step].values.resize(rows_[step].stride == 0 ? 1 : keys);
    return rows_[step].values;
  }

  const T& at(int step, int64_t key) const { return rows_[step].values[key * rows_[step].stride]; }

 private:
  struct Row {
    std::vector<T> values;
    int64_t stride = 0;
  };

  std::vector<Row> rows_;
};

class ExactSteps {
 public:
  // Those that `roots` need.
  ExactSteps(const expressions::Expression& expression, const std::vector<int>& roots);

  // For `keys` keys from the position's own on. Refuses an index outside its tensor.
  void evaluate(const expressions::Position& first, int64_t keys);

  // `key` counts from the first of those.
  double at(int step, int64_t key) const { return values_.at(step, key); }

 private:
  double look_up(const expressions::Step& step, const expressions::Position& first,
                 int64_t key) const;

  const expressions::Expression& expression_;
  std::vector<int> order_;
  StepValues<double> values_;
};

}  // namespace attncheck::reference
