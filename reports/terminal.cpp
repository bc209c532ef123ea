#include <fmt/core.h>

#include "reports/digest.h"
#include "reports/table.h"
#include "reports/text.h"
#include "reports/views.h"

namespace attncheck {
namespace {

// The further lines of a message are indented, so that none can pass for the program's own.
std::string paragraph(const Names& lines, const std::string& indent = "") {
  std::string text;
  for (const std::string& line : lines) {
    text += indent + join(split(printable(line), '\n'), "\n    ") + "\n";
  }
  return lines.empty() ? "" : text + "\n";
}

std::string table_text(std::vector<Names> rows) {
  for (Names& row : rows) {
    for (std::string& cell : row) {
      cell = one_line(cell);
    }
  }
  return rows.empty() ? "" : format_table(rows) + "\n";
}

std::string incident_text(const Incident& incident, const Report& report) {
  if (incident.outcome == Outcome::finding && incident.property == "hidden-nan") {
    return fmt::format("{}  {}: as in most kernels; --require hidden-nan shows the case\n\n",
                       label(name_of(incident.outcome)), one_line(incident.title));
  }
  Names lines = incident.lines;
  // The user has just typed the command that shows a comparison again.
  if (!incident.replay.empty() && incident.replay != replay_line(report.arguments)) {
    lines.push_back("replay: " + incident.replay);
  }
  return fmt::format("{}  {}\n{}", label(name_of(incident.outcome)), one_line(incident.title),
                     paragraph(lines, "  "));
}

}  // namespace

std::string to_terminal_text(const Report& report) {
  std::string text;
  for (const Section& section : sections_of(report)) {
    text += paragraph(section.intro) + table_text(section.table) + paragraph(section.notes);
    for (const Incident& incident : section.incidents) {
      text += incident_text(incident, report);
    }
  }
  return text + fmt::format("{}{} ({:.1f} s)\n", label(name_of(report.verdict)),
                            report.reason.empty() ? "" : ": " + one_line(report.reason),
                            report.seconds);
}

}  // namespace attncheck
