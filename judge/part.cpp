#include "judge/part.h"

#include <algorithm>

#include "core/error.h"

namespace attncheck {
namespace {

std::string first_of(const Problem& problem, const Names& dims) {
  for (const std::string& dim : dims) {
    if (problem.output_specs[0].axis_of(dim)) {
      return dim;
    }
  }
  return {};
}

void require_inside(const Problem& problem, const char* what, const std::string& dim, Range range) {
  if (dim.empty()) {
    refuse("--{0}: the output of {1} has no axis of {0}", what, problem.variant->name);
  }
  if (range.end > problem.dim(dim)) {
    refuse("--{}: {}..{} is outside {}={}", what, range.begin, range.end - 1, dim,
           problem.dim(dim));
  }
}

void cut(Problem& problem, const std::string& dim, Range range) {
  if (!problem.uncut_inputs) {
    problem.uncut_inputs = std::make_shared<TensorMap>(problem.inputs);
  }
  const Origin before = problem.origin(dim);
  problem.origins[dim] = {before.first + range.begin, before.whole};
  problem = slice_problem(problem, dim, range);
}

}  // namespace

Range Part::parse_range(const std::string& text) {
  const size_t colon = text.find(':');
  const size_t dots = text.find("..");
  const auto begin = parse_count(text.substr(0, std::min(colon, dots)));
  auto last = begin;
  if (colon != std::string::npos) {
    last = parse_count(text.substr(colon + 1)).value_or(0) - 1;
  } else if (dots != std::string::npos) {
    last = parse_count(text.substr(dots + 2));
  }
  if (begin && last && *last >= *begin) {
    return {*begin, *last + 1};
  }
  refuse("expected an index or a range that is not empty, such as 5, 0..63 or 0:64, found '{}'",
         text);
}

std::string Part::describe() const {
  Names items;
  if (rows) {
    items.push_back(fmt::format("rows {}..{}", rows->begin, rows->end - 1));
  }
  if (heads) {
    items.push_back(fmt::format("heads {}..{}", heads->begin, heads->end - 1));
  }
  return join(items);
}

std::string row_dim(const Problem& problem) {
  return first_of(problem, problem.variant->dims_counting({Counts::tokens, Counts::frames}));
}

std::string head_dim(const Problem& problem) {
  return first_of(problem, problem.variant->dims_counting({Counts::query_heads, Counts::heads}));
}

Problem oracle_part(const Problem& whole, const Part& part) {
  if (whole.has_gradients() && (part.rows || part.heads)) {
    refuse(
        "--rows and --heads: gradients sum over rows and heads, so a case with grad_out is judged "
        "whole");
  }
  Problem problem = whole;
  if (part.heads) {
    require_inside(whole, "heads", head_dim(whole), *part.heads);
    cut(problem, head_dim(whole), *part.heads);
  }
  if (part.rows) {
    require_inside(whole, "rows", row_dim(whole), *part.rows);
    if (row_dim(whole) == "Lq") {
      cut(problem, "Lq", *part.rows);
    }
  }
  return problem;
}

std::optional<RowFilter> row_filter(const Problem& part, const TensorSpec& output,
                                    const std::optional<Range>& rows) {
  const auto axis = output.axis_of(row_dim(part));
  if (!rows || !axis || part.origins.contains(row_dim(part))) {
    return std::nullopt;
  }
  return RowFilter{*axis, *rows};
}

TensorMap result_part(const Problem& part, const TensorMap& outputs) {
  TensorMap result = outputs;
  for (auto& [name, tensor] : result) {
    for (const auto& [dim, origin] : part.origins) {
      const Range range{origin.first, origin.first + part.dim(dim)};
      tensor = slice_along(part.output_spec(name), tensor, dim, range);
    }
  }
  return result;
}

}  // namespace attncheck
