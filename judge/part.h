// Judging some rows or heads of a big case.
#pragma once

#include <optional>
#include <string>

#include "core/slicing.h"

namespace attncheck {

struct Part {
  std::optional<Range> rows;
  std::optional<Range> heads;

  // "5", "0..63" with both ends included, or "0:64" as in Python.
  static Range parse_range(const std::string& text);

  // "rows 0..63, heads 2..2", or empty for the whole.
  std::string describe() const;
};

// The dimension of `out` that rows, or heads, count along. Empty if there is none.
std::string row_dim(const Problem& problem);
std::string head_dim(const Problem& problem);

// The problem cut down as far as the oracle can work on a part alone: by heads, and by queries.
// Rows that depend on earlier ones stay, and the judge leaves them out. Refuses a part outside it.
Problem oracle_part(const Problem& whole, const Part& part);

// Rows of an output to judge, on one of its axes.
struct RowFilter {
  int axis;
  Range range;
};

// What oracle_part() has left of `rows` to do in an output of `part`.
std::optional<RowFilter> row_filter(const Problem& part, const TensorSpec& output,
                                    const std::optional<Range>& rows);

// A whole result, cut as by oracle_part().
TensorMap result_part(const Problem& part, const TensorMap& outputs);

}  // namespace attncheck
