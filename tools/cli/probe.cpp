// The command that finds a kernel's conventions.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/error.h"
#include "properties/conventions/findings.h"
#include "properties/gate/variant_choice.h"
#include "reports/tell.h"
#include "tools/adapters/user_kernel.h"
#include "tools/cli/commands.h"
#include "tools/cli/gate_options.h"
#include "tools/cli/implementations.h"
#include "tools/cli/layout_advice.h"

namespace attncheck::cli {
namespace {

using conventions::Findings;
using conventions::Opened;
using conventions::OptionList;

// One fault often shows in several ways.
constexpr size_t kMostFaultsShown = 6;
constexpr size_t kProbeLineWidth = 100;

// The same worker in another layout, which spares a start for each.
class InLayout final : public IsolatedImplementation {
 public:
  InLayout(adapters::UserKernelPtr kernel, const Names& layout)
      : IsolatedImplementation(kernel->traits()),
        kernel_(std::move(kernel)),
        layout_(Layout::parse(layout)) {}

  RunResult run_turn(const Problem& problem, const TensorMap& outputs,
                     const std::optional<Turn>& turn) const override {
    return kernel_->run_in_layout(layout_, problem, outputs, turn);
  }
  bool is_untrusted() const override { return false; }

 private:
  adapters::UserKernelPtr kernel_;
  Layout layout_;
};

Options with_options(Options options, const OptionList& more) {
  const std::map<std::string, Names*> lists = {
      {"--dtype", &options.dtypes}, {"--layout", &options.layout},   {"--param", &options.params},
      {"--dim", &options.dims},     {"--without", &options.without}, {"--always", &options.always}};
  for (const conventions::Option& option : more) {
    lists.at(option.name)->push_back(option.value);
  }
  return options;
}

Opened open_as_check_does(Options options, Session& session) {
  GateOptions gate = gate_options(options, session);
  options.command = "check";
  options.cancelled = gate.interrupted;
  const std::vector<Candidate> candidates = select_candidates(options, session.report());
  follow_declarations(candidates, gate);
  return {candidates.at(0), gate};
}

// Settles the variant in `options`.
Opened open_in_one_variant(Options& options, Session& session) {
  Opened opened = open_as_check_does(options, session);
  const std::vector<const Variant*> variants = variants_to_check({opened.candidate}, opened.gate);
  const std::string& variant = variants.at(0)->name;
  if (!contains(opened.candidate.implementation->traits().variants, variant)) {
    refuse("{} does not implement {}", opened.candidate.name(), variant);
  }
  options.variants = opened.gate.variants = {variant};
  if (variants.size() == 1) {
    return opened;
  }
  tell(fmt::format("this probes {}. --variant chooses another", variant));
  return open_as_check_does(options, session);
}

conventions::Access access_to(Options& options, Session& session) {
  conventions::Access access{open_in_one_variant(options, session)};
  access.types_are_given = !gate_options(options, session).dtypes.empty();
  access.reopen = [&options, &session](const OptionList& more) {
    return open_as_check_does(with_options(options, more), session);
  };
  const auto kernel =
      std::dynamic_pointer_cast<const adapters::UserKernel>(access.opened.candidate.implementation);
  if (kernel) {
    access.contract_is_open = options.precision.empty() && kernel->declaration().precision.empty();
    access.layout = kernel->declaration().layout;
    access.in_layout = [kernel](const Names& more) {
      Names layout = kernel->declaration().layout;
      std::ranges::copy(more, std::back_inserter(layout));
      return std::make_shared<InLayout>(kernel, layout);
    };
  }
  return access;
}

// `start` begins the first line, and the others are indented as far.
void print_wrapped(const std::string& start, const std::string& text) {
  std::string line = start;
  for (const std::string& word : split(printable(text), ' ')) {
    if (line.size() > start.size() && line.size() + word.size() > kProbeLineWidth) {
      fmt::print("{}\n", line.substr(0, line.size() - 1));
      line = std::string(start.size(), ' ');
    }
    line += word + " ";
  }
  fmt::print("{}\n", line.substr(0, line.size() - 1));
}

void print_faults(const Findings& findings, const Names& layout) {
  fmt::print("\nLikely faults, which the command below does not excuse:\n");
  const size_t shown = std::min(findings.faults.size(), kMostFaultsShown);
  for (size_t i = 0; i < shown; ++i) {
    print_wrapped("  ", findings.faults[i].what);
    Names details = findings.faults[i].details;
    fit_advice_to_layout(details, layout);
    for (const std::string& detail : details) {
      fmt::print("    {}\n", printable(detail));
    }
  }
  if (shown < findings.faults.size()) {
    fmt::print("  and {} more\n", findings.faults.size() - shown);
  }
}

// As it was typed, with what was found. The probe's --cases is for its rehearsal.
std::string check_line(const Options& options, const OptionList& stated) {
  Names words = without_options(options.arguments, {"--cases", "--variant"});
  words.at(0) = "check";
  words.insert(words.end(), {"--variant", options.variants.at(0)});
  std::map<std::string, Names> by_name;
  for (const conventions::Option& option : stated) {
    by_name[option.name].push_back(option.value);
  }
  if (Names& without = by_name["--without"]; !without.empty()) {
    without = {join(without, ",")};
  }
  for (const char* name :
       {"--dtype", "--layout", "--param", "--dim", "--always", "--without", "--precision"}) {
    for (const std::string& value : by_name[name]) {
      words.insert(words.end(), {name, value});
    }
  }
  return command_line(words);
}

void print_findings(const Options& options, const Findings& findings) {
  fmt::print("{} · {}: {} calls", options.variants.at(0), one_line(options.implementations.at(0)),
             findings.calls);
  if (findings.rehearsed_cases > 0) {
    fmt::print(", and a rehearsal of {} cases", findings.rehearsed_cases);
  }
  fmt::print("\n\n");
  size_t width = 0;
  for (const conventions::Line& line : findings.lines) {
    width = std::max(width, line.title.size());
  }
  for (const conventions::Line& line : findings.lines) {
    print_wrapped(fmt::format("  {:<{}}  ", line.title, width), line.text);
  }
  if (!findings.faults.empty()) {
    OptionList layout = findings.stated;
    std::erase_if(layout, [](const auto& option) { return option.name != "--layout"; });
    print_faults(findings, with_options(options, layout).layout);
  }
  for (const std::string& note : findings.notes) {
    // What follows its first line is to be pasted.
    const size_t end = std::min(note.find('\n'), note.size());
    fmt::print("\n");
    print_wrapped("", note.substr(0, end));
    if (end < note.size()) {
      fmt::print("{}\n", printable(note.substr(end + 1)));
    }
  }
  fmt::print("\nThis is no verdict. See that the above is what you meant, and then run:\n{}\n",
             printable(check_line(options, findings.stated)));
}

}  // namespace

int probe_command(const Options& given) {
  if (given.implementations.size() != 1 || given.variants.size() > 1) {
    refuse("probe takes one --impl, and at most one --variant");
  }
  Options options = given;
  Session session(options);
  const Findings findings = conventions::find_conventions(access_to(options, session));
  session.clear_progress();
  print_findings(options, findings);
  return 0;
}

}  // namespace attncheck::cli
