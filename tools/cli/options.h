// The command line as typed. An option means the same in every command that has it.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "core/names.h"

namespace attncheck::cli {

inline constexpr int kMaxThreads = 1024;

struct Options {
  std::string command;
  Names arguments;

  std::string case_file;
  Names implementations;
  Names variants;
  Names properties;
  Names dtypes;
  std::string precision;
  Names params;
  Names captured;
  Names dims;
  Names without;
  Names always;
  std::string model;
  Names required;
  Names layout;
  Names inputs;
  std::string prefix;
  Names outputs;
  std::string rows;
  std::string heads;
  uint64_t seed = 0;
  std::optional<int64_t> cases;
  std::string shard;
  std::optional<int> threads;
  std::optional<double> timeout;
  std::string device;
  std::string arrays;
  std::string oracle;
  bool gradients = false;
  bool large = false;
  bool untrusted = false;
  std::string report;
  std::string junit;
  std::string markdown;
  std::string html;
  std::string failures = "failures";
  std::string result_file;
  std::string golden_folder;
  Names result_folders;
  Names vectors;
  Names saved_reports;
  std::string baseline;
  bool schema = false;
  Names workloads;
  int64_t repeats = 15;
  bool unverified = false;
  std::string save_folder;

  // Not typed by the user.
  std::string program;  // attncheck itself
  std::string python;   // from ATTNCHECK_PYTHON
  std::vector<int>
      caller;  // a socket to the Python process that serves the first --impl, and its stderr
  const std::atomic<bool>* cancelled = nullptr;
};

// The names in a repeated option, each of which may be a list with commas.
inline Names listed_in(const Names& option) {
  return option.empty() ? Names() : split(join(option, ","), ',');
}

}  // namespace attncheck::cli
