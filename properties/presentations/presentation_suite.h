// What the gate knows about each presentation: how to draw it, vary it and explain its failures.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/presentations/presentation.h"
#include "properties/checks/trial.h"
#include "properties/generators/draft.h"
#include "reports/report.h"

namespace attncheck {

// Makes the presented case of a whole plain problem. It may draw further decisions.
using Presenter = std::function<Case(const Problem& plain)>;

// The same problem in another form, for which a kernel should give the same answer.
struct Restatement {
  std::string when;  // as in "with NaN in unused slots"
  Case presented;
};

// A way in which a kernel may have misread the presented tensors.
struct Misreading {
  std::string description;
  std::string first_place;  // where it first differs in this very case
  Case presented;
};

// A `row` is a batch item, a head and a query of the plain problem, and a `key` is one of its keys.
struct PresentationSuite {
  const Presentation* presentation;
  // It may first change the plain case that has been drawn, to suit the decisions that it takes.
  Presenter (*draw)(Draft&, const Spelling&);
  // For a case that the user gave, or a golden vector, which must stay as it is.
  Case (*present_given)(const Problem&, const Spelling&, const DimRules&, uint64_t seed);
  // Sizes that every run tries, as far as --dim and the size limits allow.
  std::vector<std::pair<std::string, int64_t>> landmarks;
  std::vector<Restatement> (*variations)(const Problem&, std::string_view property);
  std::vector<Misreading> (*misreadings)(const Problem&);
  // What a row reads that is no part of its plain problem, found by rerunning the kernel.
  std::optional<std::string> (*find_stray_read)(const Problem&, const Shape& row,
                                                const Implementation&, const Contract&);
  // Where a key lies, or without one, the row's keys.
  std::string (*describe_place)(const Problem&, const Shape& row, std::optional<int64_t> key);
  Picture (*picture)(const Problem&, const Shape& row);
};

const PresentationSuite& suite_for(const Presentation& presentation);

// Null for a plain problem.
const PresentationSuite* presentation_suite_of(const Problem& problem);

// Lets the generator use the presentations that `markers` choose, and with them the plain tensors
// that they replace.
Limits offering(const Variant& variant, const Names& markers, Limits limits);

// After the plain case has been drawn. Empty if it stays plain.
Presenter draw_presentation(Draft& draft);

// In the presentation that one of `needed` chooses, unless it has one already.
Problem presented_as_needed(const Problem& given, const Names& needed, const DimRules& rules,
                            uint64_t seed);

// `plain_check`, which may be empty, and then the property's variations.
Check with_variations(Check plain_check, const Subject& subject, std::string_view property);

}  // namespace attncheck
