// All that the judge asks about the elements of one result, so that they may lie on a GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "judge/common_factor.h"
#include "judge/delta_drift.h"
#include "judge/judge.h"
#include "judge/local_grade.h"
#include "judge/repeats.h"
#include "judge/scale_drift.h"
#include "judge/score.h"

namespace attncheck {

class Measurer {
 public:
  virtual ~Measurer() = default;

  virtual const Problem& problem() const = 0;
  virtual bool has(const std::string& output) const = 0;

  // The rest are as the functions and fields of their names.
  virtual std::optional<std::string> out_of_range(const Contract& contract) = 0;
  virtual ScoredOutput score(const TensorSpec& output, const Contract& contract) = 0;
  virtual Independence independence(const TensorSpec& output, const Contract& contract) = 0;
  virtual bool fails_as_impossible(const Contract& contract, Judgement& judgement) = 0;
  virtual std::vector<ScaleDrift> scale_drifts(const Contract& contract) = 0;
  virtual std::optional<CommonFactor> common_factor(const TensorSpec& output,
                                                    const Contract& contract) = 0;
  virtual std::optional<DeltaDrift> delta_drift(const Contract& contract) = 0;
  virtual std::vector<bool> repeated_queries() = 0;
  virtual std::optional<Repeats> repeats(const TensorSpec& output, const Contract& contract) = 0;

  // The largest finite size in an input, or in an output of the result.
  virtual double largest_in(const std::string& tensor) = 0;
  // Of an output that is inside its budgets.
  virtual bool is_all_nan(const std::string& output) = 0;
};

// As in judge.h, for a variant that is not exact.
Judgement judge(Measurer& measurer, const Contract& contract, const JudgeOptions& options);

}  // namespace attncheck
