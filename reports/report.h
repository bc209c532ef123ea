// What a command found, as plain data. The views are rendered from it.
#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/names.h"
#include "core/tensor.h"

namespace attncheck {

inline constexpr int kReportFormat = 1;

std::string version();

enum class Verdict { pass, fail, inconclusive };

// Of one implementation on one case.
enum class Outcome {
  pass,
  fail,
  finding,        // an optional promise is broken
  skipped,        // the implementation does not support the case
  uninformative,  // the budget is too wide to mean anything
  out_of_range,   // the contract lets an intermediate overflow
  suspect,        // inside the budget with a high grade, on data whose roundings may correlate
};

inline constexpr Outcome kOutcomes[] = {
    Outcome::pass,          Outcome::fail,         Outcome::finding, Outcome::skipped,
    Outcome::uninformative, Outcome::out_of_range, Outcome::suspect};

std::string name_of(Verdict verdict);
std::string name_of(Outcome outcome);
int exit_status(Verdict verdict);

// Correct kernels grade up to about 1.3. This is the limit from 64 independent rows on.
inline constexpr double kGradeLimit = 2;

// One output against its budget.
struct OutputScore {
  std::string output;
  double worst_share = 0;  // error over budget; infinite where NaN or Inf disagree
  Shape worst_index;
  double got = 0;
  double expected = 0;
  double budget = 0;
  double max_error = 0;
  double max_ulps = 0;
  std::optional<double> grade;  // RMS of error over expected error
  double grade_limit = INFINITY;
  std::optional<double> bias;  // mean of error·sign(expected) over expected error
  double bias_limit = INFINITY;
  int64_t elements = 0;
  int64_t over_budget = 0;
  int64_t uninformative = 0;
  int64_t exact = 0;  // known without rounding: zeros of empty rows, NaN and Inf
};

struct Judgement {
  Outcome outcome = Outcome::pass;
  std::string reason;   // for any outcome but a pass
  std::string symptom;  // a word for the kind of failure, by which repeats are grouped
  std::vector<OutputScore> scores;
  bool graded = false;  // the grade counted toward the outcome
  Names not_judged;     // outputs that the result lacks
  std::optional<std::string> tightest_contract;
};

struct ImplementationInfo {
  std::string name;
  std::string contract;
  std::string device;
  std::optional<std::string> unavailable;
};

// `compare`: one implementation or saved result, in one storage type.
struct ComparedResult {
  std::string name;
  std::string contract;
  Judgement judgement;
  std::optional<double> seconds;
  Names diagnosis;
};

struct Distance {
  std::string first;
  std::string second;
  std::string output;
  double max_difference;
  double share;  // of the two budgets together
};

struct Comparison {
  std::string variant;
  std::string dtype;
  std::string dims;
  std::string params;  // JSON text
  std::string part;    // empty for the whole case
  std::string oracle;
  std::string budget_kind;
  double verdict_seconds = 0;  // the oracle, the budgets and the grades
  std::vector<ComparedResult> results;
  std::vector<Distance> distances;
};

// `check`: one property of one implementation, variant and type, over all its cases.
struct Cell {
  std::string variant;
  std::string implementation;
  std::string dtype;
  std::string property;
  std::map<Outcome, int64_t> counts;
  double worst_share = 0;
  double worst_grade = 0;
  std::optional<std::string> tightest_contract;  // "none" if a case met none
  std::string skip_reason;                       // of the first skip

  int64_t count(Outcome outcome) const;
};

// The repeats of one fault.
struct Failure {
  bool fails_gate = true;  // else a finding
  std::string variant;
  std::string implementation;
  std::string property;
  std::string probe;
  std::string dtype;
  Names all_dtypes;
  int64_t count = 0;
  int64_t first_case = 0;
  std::string message;
  Names diagnosis;
  std::string smallest;  // its dimensions, parameters and optional tensors
  std::string original;
  std::string file;
  std::string replay;
};

struct GateSummary {
  uint64_t seed = 0;
  int64_t shard = 1;
  int64_t shards = 1;
  int64_t planned_cases = 0;
  int64_t cases = 0;
  bool interrupted = false;
  std::vector<Cell> cells;
  std::vector<Failure> failures;
  std::map<std::string, int64_t> oracles;                           // cases by oracle
  std::map<std::string, std::string> budget_kinds;                  // by variant
  std::map<std::string, std::map<std::string, int64_t>> exercised;  // cases by variant and feature
};

// `selftest`: one faulty kernel.
struct FaultResult {
  std::string name;
  std::string kind;
  std::string variant;
  std::string description;
  Names dtypes;
  Names missed_dtypes;
  std::string caught_by;  // property and probe
  Names rules;            // the usual tolerance rules that catch it in every type
};

struct ControlResult {
  std::string name;
  std::string contract;
  int64_t cases = 0;
  int64_t uninformative = 0;
  int64_t false_alarms = 0;
  double worst_share = 0;
  double worst_grade = 0;
  Names rules;  // the usual tolerance rules that reject it
};

struct SelftestSummary {
  uint64_t seed = 0;
  int64_t cases = 0;
  Names rules;
  std::vector<FaultResult> faults;
  std::vector<ControlResult> controls;
  std::vector<Failure> false_alarms;
};

struct Report {
  std::string command;
  Names arguments;
  Verdict verdict = Verdict::inconclusive;
  std::string reason;  // why there is no verdict
  double seconds = 0;
  std::vector<ImplementationInfo> implementations;
  std::vector<Comparison> comparisons;
  std::optional<GateSummary> gate;
  std::optional<SelftestSummary> selftest;
};

}  // namespace attncheck
