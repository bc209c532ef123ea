#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "reports/charts.h"
#include "reports/digest.h"
#include "reports/embedded.h"
#include "reports/text.h"
#include "reports/views.h"

namespace attncheck {
namespace {

// Every piece of text reaches the page through this.
std::string element(const std::string& tag, const std::string& text,
                    const std::string& attributes = "") {
  return fmt::format("<{0}{1}>{2}</{0}>", tag, attributes, escape_markup(text));
}

std::string class_of(Outcome outcome) {
  const bool decided = outcome == Outcome::pass || outcome == Outcome::fail ||
                       outcome == Outcome::finding || outcome == Outcome::skipped;
  return decided ? name_of(outcome) : "inconclusive";
}

std::string paragraphs(const Names& lines) {
  std::string html;
  for (const std::string& line : lines) {
    html += element("p", line) + "\n";
  }
  return html;
}

std::string table_html(const std::vector<Names>& rows) {
  std::string html;
  for (size_t i = 0; i < rows.size(); ++i) {
    html += "<tr>";
    for (const std::string& cell : rows[i]) {
      const bool alarming = cell == "FAIL" || cell == "WORSE" || cell.starts_with("MISSED");
      html += element(i == 0 ? "th" : "td", cell, alarming ? R"( class="fail")" : "");
    }
    html += "</tr>\n";
  }
  return rows.empty() ? "" : "<div class=\"scroll\"><table>\n" + html + "</table></div>\n";
}

class Page {
 public:
  explicit Page(const Report& report)
      : report_(report), cells_(cells_of(report)), incidents_(incidents_of(report)) {}

  std::string text() const {
    const std::string title =
        fmt::format("{} · attncheck {}", label(name_of(report_.verdict)), report_.command);
    std::vector<Section> sections = sections_of(report_);
    std::string changes;
    if (report_.baseline) {
      changes = section_html(sections.back());
      sections.pop_back();
    }
    std::string body = verdict() + changes + grid() + distribution() + failures();
    for (const Section& section : sections) {
      body += section_html(section);
    }
    return fmt::format(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" "
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "{}\n<style>\n{}</style>\n</head>\n<body>\n{}{}</body>\n</html>\n",
        element("title", title), kPageStyle, body, run());
  }

 private:
  static std::string section_html(const Section& section) {
    return "<section>" + element("h2", section.title) + paragraphs(section.intro) +
           table_html(section.table) + paragraphs(section.notes) + pictures(section.pictures) +
           "</section>\n";
  }

  std::string verdict() const {
    // More would push the grid off the first screen. All of them follow below.
    constexpr size_t kListed = 5;
    std::string html =
        fmt::format("<header id=\"verdict\" class=\"{}\">", name_of(report_.verdict)) +
        element("h1", label(name_of(report_.verdict)));
    const std::vector<Cell> total = totals_by(cells_, {});
    html += element("p", "attncheck " + report_.command +
                             (total.empty() ? "" : ": " + describe_counts(total[0])));
    Names parts;
    for (const Comparison& comparison : report_.comparisons) {
      if (!comparison.part.empty() && !contains(parts, comparison.part)) {
        parts.push_back(comparison.part);
      }
    }
    html += parts.empty() ? "" : element("p", "judged only in part: " + join(parts, "; "));
    html += report_.reason.empty() ? "" : element("p", report_.reason);
    std::string list;
    for (size_t i = 0; i < std::min(incidents_.size(), kListed); ++i) {
      const Incident& incident = incidents_[i];
      const std::string kind = label(name_of(incident.outcome));
      list += "<li>" +
              element("a", kind + " " + incident.title, fmt::format(R"( href="#incident{}")", i)) +
              element("span", incident.lines.empty() ? "" : incident.lines[0]) + "</li>\n";
    }
    if (incidents_.size() > kListed) {
      list += fmt::format("<li><a href=\"#incident{}\">and {} more</a></li>\n", kListed,
                          incidents_.size() - kListed);
    }
    return html + (list.empty() ? "" : "<ul>\n" + list + "</ul>") + "</header>\n";
  }

  // A fault is reported once, so it may stand under another property.
  std::optional<size_t> incident_for(const Cell& cell) const {
    std::optional<size_t> found;
    for (size_t i = 0; i < incidents_.size(); ++i) {
      const Incident& one = incidents_[i];
      if (one.variant != cell.variant || one.implementation != cell.implementation ||
          one.outcome != outcome_of(cell)) {
        continue;
      }
      if (one.property == cell.property) {
        return i;
      }
      found = found.value_or(i);
    }
    return found;
  }

  std::string grid_cell(const Cell& cell) const {
    const Outcome outcome = outcome_of(cell);
    const std::string kind = class_of(outcome);
    // The sign says it too, for readers who cannot tell the colours apart.
    const std::map<std::string, std::string> signs = {
        {"pass", "✓"}, {"fail", "✗"}, {"finding", "!"}, {"inconclusive", "?"}, {"skipped", "–"}};
    std::string inside = fmt::format("{}&nbsp;{}", signs.at(kind), cell.count(outcome));
    if (const auto incident = incident_for(cell)) {
      inside = fmt::format(R"(<a href="#incident{}">{}</a>)", *incident, inside);
    }
    return fmt::format(R"(<td class="{}" title="{}">{}</td>)", kind,
                       escape_markup(cell.property + ": " + describe_counts(cell)), inside);
  }

  std::string grid() const {
    if (cells_.empty() || report_.selftest || report_.watch) {
      return "";
    }
    // With one property, the columns are free to show the types.
    const bool by_type = totals_by(cells_, {&Cell::property}).size() == 1;
    const auto across = by_type ? &Cell::dtype : &Cell::property;
    const std::vector<Cell> columns = totals_by(cells_, {across});
    std::map<Names, Cell> totals;
    for (const Cell& cell : totals_by(cells_, {&Cell::variant, &Cell::implementation, across})) {
      totals[{cell.variant, cell.implementation, cell.*across}] = cell;
    }
    std::string html = "<tr><th>variant</th><th>implementation</th>";
    for (const Cell& column : columns) {
      html += fmt::format(R"(<th class="{}">{}</th>)", by_type ? "name" : "property",
                          element("span", column.*across));
    }
    html += "</tr>\n";
    std::string variant;
    for (const Cell& row : totals_by(cells_, {&Cell::variant, &Cell::implementation})) {
      const bool first = std::exchange(variant, row.variant) != row.variant;
      html += (first ? "<tr class=\"first\">" : "<tr>") + element("th", first ? variant : "") +
              element("th", row.implementation, R"( class="name")");
      for (const Cell& column : columns) {
        const auto cell = totals.find({row.variant, row.implementation, column.*across});
        html += cell == totals.end() ? "<td></td>" : grid_cell(cell->second);
      }
      html += "</tr>\n";
    }
    return "<section id=\"grid\">" +
           element("h2", by_type ? "Cases by type: " + cells_[0].property : "Cases by property") +
           "<div class=\"scroll\"><table class=\"grid\">\n" + html +
           "</table></div><p class=\"legend\">Cases that ✓ passed, ✗ failed, ! broke an optional "
           "promise, ? gave no verdict or – were skipped. An empty cell was not checked.</p>"
           "</section>\n";
  }

  std::string distribution() const {
    std::string html;
    for (const Cell& total : totals_by(cells_, {&Cell::implementation})) {
      if (!total.shares.empty()) {
        html += "<figure>" +
                element("figcaption", fmt::format("{} (worst: {})", total.implementation,
                                                  figure(total.worst_share))) +
                histogram_svg(total.shares) + "</figure>\n";
      }
    }
    if (html.empty()) {
      return "";
    }
    return fmt::format(
        "<section id=\"distribution\"><h2>Error over budget</h2><div class=\"figures\">\n{}</div>"
        "<p class=\"legend\">{}. Heights are logarithmic.</p></section>\n",
        html, report_.gate ? "Cases, each by its worst element" : "Elements of out");
  }

  static std::string pictures(const std::vector<Picture>& all) {
    std::string html;
    Names kinds;
    for (const Picture& picture : all) {
      html +=
          "<figure>" + element("figcaption", picture.title) + picture_svg(picture) + "</figure>\n";
      if (!contains(kinds, picture.kind)) {
        kinds.push_back(picture.kind);
      }
    }
    html = html.empty() ? "" : "<div class=\"figures\">\n" + html + "</div>";
    for (const std::string& kind : kinds) {
      html += legend_html(kind);
    }
    return html;
  }

  std::string failures() const {
    std::string html;
    for (size_t i = 0; i < incidents_.size(); ++i) {
      const Incident& incident = incidents_[i];
      const std::string kind = class_of(incident.outcome);
      html += fmt::format(R"(<article id="incident{}"><h3>)", i) +
              element("b", label(name_of(incident.outcome)), " class=\"" + kind + "\"") +
              element("span", incident.title) + "</h3>\n" + paragraphs(incident.lines);
      html += incident.replay.empty() ? "" : element("pre", incident.replay, R"( class="replay")");
      html += pictures(incident.pictures) + "</article>\n";
    }
    return html.empty()
               ? ""
               : "<section id=\"failures\"><h2>What did not pass</h2>\n" + html + "</section>\n";
  }

  std::string run() const {
    std::string html;
    for (const Names& fact : circumstances_of(report_)) {
      html += element("dt", fact[0]) + element("dd", fact[1]) + "\n";
    }
    return "<section id=\"run\"><h2>Run</h2><dl>\n" + html + "</dl></section>\n";
  }

  const Report& report_;
  std::vector<Cell> cells_;
  std::vector<Incident> incidents_;
};

}  // namespace

std::string to_html_text(const Report& report) {
  return Page(report).text();
}

}  // namespace attncheck
