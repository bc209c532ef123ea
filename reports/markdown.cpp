#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "reports/digest.h"
#include "reports/text.h"
#include "reports/views.h"

namespace attncheck {
namespace {

// GitHub refuses a comment past 65,536 characters. Failures get half of that, and tables the rest.
constexpr size_t kRoomForIncidents = 30'000;
constexpr size_t kRoomForAll = 60'000;
constexpr size_t kLongestMessage = 1500;
constexpr size_t kMostRows = 60;

std::string shortened(const std::string& text) {
  return text.size() <= kLongestMessage ? text : text.substr(0, kLongestMessage) + "…";
}

// Anything that Markdown or a forge could act on (markup, a link, an emoji, a mention of a user or
// an issue) goes into <code>, where forges leave it alone, with its punctuation as entities.
std::string inline_text(const std::string& raw) {
  constexpr std::string_view kActive = "\\`*[]<>&|~#@$!\"'";
  const std::string text = one_line(shortened(raw));
  const auto is_active = [&](size_t i) {
    const auto is_word = [&](size_t at) {
      return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
    };
    return kActive.find(text[i]) != std::string_view::npos ||
           (text[i] == '_' && !(is_word(i - 1) && is_word(i + 1))) ||
           (text[i] == ':' && i + 1 < text.size() && text[i + 1] != ' ') ||
           (text[i] == '.' && i >= 3 && text.compare(i - 3, 3, "www") == 0);
  };
  std::string escaped;
  for (size_t i = 0; i < text.size(); ++i) {
    escaped += is_active(i) ? fmt::format("&#{};", static_cast<int>(text[i])) : text.substr(i, 1);
  }
  return escaped == text ? text : "<code>" + escaped + "</code>";
}

// Nothing inside is Markdown, and only </pre> ends it.
std::string block(const Names& lines) {
  Names shown;
  std::ranges::transform(lines, std::back_inserter(shown), shortened);
  return lines.empty() ? "" : "<pre>\n" + escape_markup(join(shown, "\n")) + "\n</pre>\n\n";
}

std::string markdown_table(const std::vector<Names>& rows) {
  std::string text;
  for (size_t i = 0; i < std::min(rows.size(), kMostRows); ++i) {
    Names cells;
    std::ranges::transform(rows[i], std::back_inserter(cells), inline_text);
    cells.resize(rows[0].size());
    text += "| " + join(cells, " | ") + " |\n";
    text += i == 0 ? "|" + join(Names(cells.size(), "---"), "|") + "|\n" : "";
  }
  if (rows.size() > kMostRows) {
    text += fmt::format("\n{} more rows are in the full report.\n", rows.size() - kMostRows);
  }
  return rows.empty() ? "" : text + "\n";
}

std::string incidents_text(const std::vector<Incident>& incidents) {
  std::string text;
  for (size_t i = 0; i < incidents.size(); ++i) {
    Names lines = incidents[i].lines;
    if (!incidents[i].replay.empty()) {
      lines.push_back("replay: " + incidents[i].replay);
    }
    const std::string next = fmt::format("**{}** {}\n\n{}", label(name_of(incidents[i].outcome)),
                                         inline_text(incidents[i].title), block(lines));
    if (text.size() + next.size() > kRoomForIncidents) {
      return text + fmt::format("{} more are in the full report.\n\n", incidents.size() - i);
    }
    text += next;
  }
  return text;
}

}  // namespace

std::string to_markdown_text(const Report& report) {
  std::string text = fmt::format("## attncheck {}: {}\n\n", inline_text(report.command),
                                 label(name_of(report.verdict)));
  text += report.reason.empty() ? "" : "Reason: " + inline_text(report.reason) + "\n\n";
  text += incidents_text(incidents_of(report));
  std::vector<Section> sections = sections_of(report);
  if (report.baseline) {
    // On a pull request, what changed matters most.
    std::rotate(sections.begin(), sections.end() - 1, sections.end());
  }
  Names facts;
  for (const Names& fact : circumstances_of(report)) {
    facts.push_back(fact[0] + ": " + fact[1]);
  }
  sections.push_back({"Run", facts});
  for (const Section& section : sections) {
    const std::string next = "### " + section.title + "\n\n" + block(section.intro) +
                             markdown_table(section.table) + block(section.notes);
    text += text.size() + next.size() <= kRoomForAll
                ? next
                : "### " + section.title + "\n\nThis is in the full report.\n\n";
  }
  return text;
}

}  // namespace attncheck
