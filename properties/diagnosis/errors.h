// The errors of one output, element by element, and their level in any place of it.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "judge/judge.h"
#include "judge/places.h"

namespace attncheck {

struct Level {
  double squares = 0;  // of errors over expected errors, each capped so that no element dominates
  int64_t graded = 0;
  int64_t elements = 0;
  int64_t wrong = 0;  // past their budget, or loud in a row that is far past its expected error

  double grade() const;
  void add(const Level& other);
};

// Of the elements that `outer` has and `inner` lacks.
Level level_between(const Level& outer, const Level& inner);

// Places and indices are those of the whole case, also where the expectation is of a part.
class Errors {
 public:
  // `outputs` are cut as the expectation's problem is. The expectation must outlive this.
  Errors(Expectation& expectation, const TensorMap& outputs, const std::string& name,
         const Contract& contract, const JudgeOptions& options);

  Level level(const Place& place) const;
  // For each index of an axis, up to the last that is judged.
  std::vector<Level> profile(size_t axis, const Place& place) const;
  // Row-major, in the part.
  std::vector<int64_t> positions(const Place& place) const;
  Shape index_of(int64_t position) const;
  // Wrong elements first, and among them the one with the largest error over its expected error.
  int64_t worst_position(const Place& place) const;
  bool is_wrong(int64_t position) const { return wrong_[position]; }
  // The size of the error over the expected error, or 0 for an element that is not graded.
  double deviation(int64_t position) const;

  const TensorSpec& spec() const { return spec_; }
  std::span<const double> got() const { return got_; }
  std::span<const double> expected() const { return expected_; }
  std::span<const double> sigma() const { return allowance_.sigma; }

 private:
  void mark_loud_rows();
  Level level_at(int64_t position) const;
  void visit(const Place& place, const std::function<void(int64_t, const Shape&)>& element) const;

  const TensorSpec& spec_;
  const reference::Allowance& allowance_;
  std::vector<double> got_;
  std::span<const double> expected_;
  Shape first_;
  std::vector<Range> judged_;
  std::vector<bool> wrong_;
};

}  // namespace attncheck
