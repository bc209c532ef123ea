// Softmax's outputs and budgets for one panel of queries, from the sums of the tiled sweep.
#pragma once

#include <atomic>
#include <mutex>

#include "reference/budgets/budgets.h"
#include "reference/budgets/softmax_model.h"
#include "reference/budgets/softmax_row.h"

namespace attncheck::reference {

ForwardModel forward_model(const Problem& problem, const ErrorModel& model);

// The least that a sweep has to give.
enum class Wanted { budgets, floors, answers };

// Where the panels of all heads leave their results.
struct ForwardSweep {
  const Problem& problem;
  const ErrorModel& model;
  ClosedForm& form;
  Wanted wanted;
  ForwardModel forward = forward_model(problem, model);
  std::atomic<bool> is_floor = false;
  std::atomic<bool> read_wild = false;
  std::mutex mutex = {};
  RangeWatch range = {};
};

void sweep_panel(ForwardSweep& shared, const KeyHead& head, PanelPlace place);

}  // namespace attncheck::reference
