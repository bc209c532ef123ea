// What `attncheck probe` is given, and what it finds.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "properties/gate/gate.h"

namespace attncheck::conventions {

// Of `check`, such as {"--dim", "D=64,128"}.
struct Option {
  std::string name;
  std::string value;

  bool operator==(const Option&) const = default;
};

using OptionList = std::vector<Option>;

// A kernel, and the gate that `check` would run on it in one variant.
struct Opened {
  Candidate candidate;
  GateOptions gate;
};

struct Access {
  Opened opened;
  // The user has not chosen a contract, and the kernel declares none.
  bool contract_is_open = false;
  bool types_are_given = false;  // by --dtype
  // What the user and the kernel have said of its layout.
  Names layout = {};
  // The kernel with these items after `layout`, and without its objections to parameters that it
  // does not take. Empty for a built-in one, which has no layout.
  std::function<ImplementationPtr(const Names&)> in_layout = {};
  // As `check` opens it with these further options.
  std::function<Opened(const OptionList&)> reopen = {};
};

struct Line {
  std::string title;
  std::string text;
};

struct LikelyFault {
  std::string what;
  Names details = {};
};

struct Findings {
  std::vector<Line> lines;
  std::vector<LikelyFault> faults;
  Names notes;
  // Its conventions and its refusals. Nothing here may excuse a fault.
  OptionList stated;
  // Beside the conventions, the limits within which it neither refuses nor raises an error.
  OptionList running;
  int64_t calls = 0;
  int64_t rehearsed_cases = 0;

  void state(const Option& option) {
    stated.push_back(option);
    running.push_back(option);
  }
};

// Throws InputError if the kernel answers no case.
Findings find_conventions(const Access& access);

}  // namespace attncheck::conventions
