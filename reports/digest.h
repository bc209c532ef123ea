// What the views say, worded once.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reports/report.h"

namespace attncheck {

// A failure, a finding or a missing verdict, with what is known about it.
struct Incident {
  Outcome outcome;
  std::string variant;
  std::string implementation;
  std::string property;
  std::string title;
  Names lines;
  std::string replay;
  std::vector<Picture> pictures;
};

struct Section {
  std::string title;
  Names intro;
  std::vector<Names> table;  // the first row is the heading
  Names notes;
  std::vector<Incident> incidents;
  std::vector<Picture> pictures;  // for the page alone
};

std::vector<Section> sections_of(const Report& report);
std::vector<Incident> incidents_of(const Report& report);

// Whatever the command judged, in the form that the gate counts in.
std::vector<Cell> cells_of(const Report& report);

// Adds up the cells that agree in these fields, in the order in which they first appear.
std::vector<Cell> totals_by(const std::vector<Cell>& cells,
                            const std::vector<std::string Cell::*>& fields);

// The outcome that speaks for a cell: any failure, else a finding, else a pass, else why not.
Outcome outcome_of(const Cell& cell);

// "3 fail, 120 pass"
std::string describe_counts(const Cell& cell);

struct Provenance {
  std::optional<std::string> gpu;
  Names oracles;
  Names contracts;
};

Provenance provenance_of(const Report& report);

// The version, the command, the machine and so on, as names and values.
std::vector<Names> circumstances_of(const Report& report);

// "OUT OF RANGE"
std::string label(std::string name);
// Three significant digits.
std::string figure(double value);

}  // namespace attncheck
