// score_mod and mask_mod in the gate: the sizes at which they have values, why they hide a key, and
// how a kernel may misread them.
#pragma once

#include <optional>
#include <string>

#include "properties/variants/suite.h"

namespace attncheck::suites {

// The rules, with a ceiling on each dimension that would take an index outside a captured tensor.
// Refuses rules whose smallest case does.
DimRules within_mods(DimRules rules, const Params& params);

// `row` is a batch item, a head and a query.
std::optional<std::string> hidden_by_mods(const Problem& problem, const Shape& row, int64_t key);

// `score` is scale·q·k.
double after_score_mod(const Problem& problem, const Shape& row, int64_t key, double score);

void add_mod_readings(const Problem& problem, Conventions& found);

}  // namespace attncheck::suites
