// Lists of keys, block masks, chunks, slopes for each sequence and an lse without the sink: how
// the gate draws them, and how a kernel may misread them.
#pragma once

#include <optional>
#include <string>

#include "properties/variants/softmax_sizes.h"

namespace attncheck::suites {

// Once the case has its lengths, its sinks and its slopes.
void add_specialties(Draft& draft, const SoftmaxSizes& n);

Extras softmax_specialty_shapes();
Extras softmax_specialty_shapes_with_gradients();
// Rows that cross a chunk which --param or --model fixes.
Extras shapes_across_chunks(const Limits& limits);
// For a size of K that --dim names.
std::vector<Probe> list_probes();

// The packed sequence that a row belongs to, or else its batch item. `row` is a batch item, a head
// and a query.
int64_t sequence_of_row(const Problem& problem, const Shape& row);

// What leaves a key out of a query's selection, if anything does.
std::optional<std::string> unselected_by(const Problem& problem, const Shape& row, int64_t key);

// The slope of that row, or 0.
double slope_of(const Problem& problem, const Shape& row);

void add_specialty_readings(const Problem& problem, Conventions& found);

}  // namespace attncheck::suites
