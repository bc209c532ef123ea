// Failures of a paged kernel, in terms of sequences, table entries, pages and slots.
#pragma once

#include "properties/presentations/presentation_suite.h"

namespace attncheck {

// A query of a plain problem, among the sequences of its page table.
struct SequenceRow {
  SequenceRow(const Problem& plain, const Shape& row);

  int64_t sequence;
  int64_t query;
  int64_t first_key = 0;  // of the sequence, among those of the plain problem
};

// These are the members of PresentationSuite.
std::vector<Misreading> misread_tables(const Problem& plain);
std::optional<std::string> find_stray_slot(const Problem& plain, const Shape& row,
                                           const Implementation& implementation,
                                           const Contract& contract);
std::string describe_slot(const Problem& plain, const Shape& row, std::optional<int64_t> key);
Picture picture_page_table(const Problem& plain, const Shape& row);

}  // namespace attncheck
