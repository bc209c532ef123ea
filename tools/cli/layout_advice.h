// What to change in --layout. A diagnosis sees tensors after they have been converted, so it can
// only advise someone who gave no layout.
#pragma once

#include <string>

#include "reports/report.h"

namespace attncheck::cli {

// How to get the other order of sequence and heads than `layout` gives.
std::string advice_to_exchange_all(const Names& layout);
std::string advice_to_exchange(const std::string& tensor, const Names& layout);

// Rewords the diagnoses' advice for a run that had this layout.
void fit_advice_to_layout(Report& report, const Names& layout);
void fit_advice_to_layout(Names& diagnosis, const Names& layout);

}  // namespace attncheck::cli
