#include <fmt/core.h>

#include <algorithm>

#include "reports/digest.h"
#include "reports/text.h"
#include "reports/views.h"

namespace attncheck {
namespace {

struct TestCase {
  std::string group;
  std::string name;
  std::string element = {};  // "failure", "error" or "skipped"; none for a pass
  std::string message = {};
  std::string details = {};
};

std::string attribute(std::string_view text) {
  return escape_markup(one_line(text));
}

// Those about the cell's own property, or failing that the faults that were seen first elsewhere.
std::vector<Incident> incidents_for(const Cell& cell, std::vector<Incident> incidents) {
  std::erase_if(incidents, [&](const Incident& incident) {
    return incident.implementation != cell.implementation ||
           (incident.variant != cell.variant && cell.variant != "controls");
  });
  if (std::ranges::count(incidents, cell.property, &Incident::property) > 0) {
    std::erase_if(incidents, [&](const Incident& one) { return one.property != cell.property; });
  }
  return incidents;
}

TestCase test_case(const Cell& cell, const std::vector<Incident>& incidents) {
  TestCase test{cell.variant + "." + cell.implementation, cell.property + " " + cell.dtype};
  const Outcome outcome = outcome_of(cell);
  test.details = describe_counts(cell) + "\n";
  if (outcome == Outcome::pass) {
    return test;
  }
  test.element = outcome == Outcome::fail      ? "failure"
                 : outcome == Outcome::finding ? ""
                                               : "skipped";
  test.message = outcome == Outcome::skipped ? cell.skip_reason : describe_counts(cell);
  const std::vector<Incident> own = incidents_for(cell, incidents);
  if (outcome == Outcome::fail && !own.empty() && !own.front().lines.empty()) {
    test.message = own.front().lines.front();
  }
  for (const Incident& incident : outcome == Outcome::skipped ? std::vector<Incident>() : own) {
    test.details += fmt::format("{}  {}\n  {}\n", label(name_of(incident.outcome)), incident.title,
                                join(incident.lines, "\n  "));
    test.details += incident.replay.empty() ? "" : "  replay: " + incident.replay + "\n";
  }
  return test;
}

std::vector<TestCase> test_cases(const Report& report) {
  const std::vector<Incident> incidents = incidents_of(report);
  std::vector<TestCase> tests;
  for (const Cell& cell : cells_of(report)) {
    tests.push_back(test_case(cell, incidents));
  }
  const bool shows_failure = std::ranges::count(tests, "failure", &TestCase::element) > 0;
  if (report.verdict == Verdict::inconclusive) {
    const std::string damaged = report.golden ? join(report.golden->damaged, "\n") : "";
    tests.push_back({"attncheck", "verdict", "error", report.reason, damaged});
  } else if (report.verdict == Verdict::fail && !shows_failure) {
    tests.push_back({"attncheck", "verdict", "failure", "an implementation failed"});
  } else if (tests.empty()) {
    tests.push_back({"attncheck", "verdict"});
  }
  return tests;
}

std::string test_case_text(const TestCase& test) {
  const std::string inside =
      test.element.empty() ? fmt::format("<system-out>{}</system-out>", escape_markup(test.details))
                           : fmt::format("<{0} message=\"{1}\">{2}</{0}>", test.element,
                                         attribute(test.message), escape_markup(test.details));
  return fmt::format("  <testcase classname=\"{}\" name=\"{}\">{}</testcase>\n",
                     attribute(test.group), attribute(test.name), inside);
}

}  // namespace

std::string to_junit_text(const Report& report) {
  const std::vector<TestCase> tests = test_cases(report);
  const auto with = [&](const std::string& element) {
    return std::ranges::count(tests, element, &TestCase::element);
  };
  const std::string totals = fmt::format(
      R"(name="attncheck {}" tests="{}" failures="{}" errors="{}" time="{:.3f}")",
      attribute(report.command), tests.size(), with("failure"), with("error"), report.seconds);
  std::string text = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n"
      " <testsuite {0} skipped=\"{1}\">\n  <properties>\n",
      totals, with("skipped"));
  for (const Names& fact : circumstances_of(report)) {
    text += fmt::format("   <property name=\"{}\" value=\"{}\"/>\n", fact[0], attribute(fact[1]));
  }
  text += "  </properties>\n";
  for (const TestCase& test : tests) {
    text += test_case_text(test);
  }
  return text + " </testsuite>\n</testsuites>\n";
}

}  // namespace attncheck
