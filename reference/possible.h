// Limits on `out` that no rounding and no overflow can pass, such as the range of a softmax's
// values. They hold where a budget is too wide to say anything, or does not apply.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "reference/expectation.h"

namespace attncheck::reference {

struct Impossible {
  int64_t position;  // row-major in `out`
  double least;
  double most;
  std::string limit;  // in words, such as "the range of the values that it sees"
};

// The first finite element of `out` that is past its limits, among the rows that are judged. Rows
// are named by the position of their first element.
std::optional<Impossible> find_impossible(Expectation& expectation, const Contract& contract,
                                          std::span<const double> out,
                                          const std::function<bool(int64_t)>& is_judged);

}  // namespace attncheck::reference
