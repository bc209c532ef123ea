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
  suspect,        // inside the budget with a high grade, on data that repeats or underflows
};

inline constexpr Outcome kOutcomes[] = {
    Outcome::pass,          Outcome::fail,         Outcome::finding, Outcome::skipped,
    Outcome::uninformative, Outcome::out_of_range, Outcome::suspect};

std::string name_of(Verdict verdict);
std::string name_of(Outcome outcome);
int exit_status(Verdict verdict);

// Correct kernels grade up to about 1.3. This is the limit from 64 independent rows on.
inline constexpr double kGradeLimit = 2;

// Error over budget is counted in bins that end at these, and in a last one for the rest and NaN.
inline constexpr double kShareEdges[] = {0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100, 1000};
inline constexpr size_t kShareBins = std::size(kShareEdges) + 1;

size_t share_bin(double share);

// A count for each bin, or empty.
using Histogram = std::vector<int64_t>;

void add_share(Histogram& histogram, double share);

struct PictureAxis {
  std::string name;
  int64_t first = 0;
  int64_t step = 1;  // a cell shows the largest of this many
  int64_t count = 0;
};

// A small matrix that shows a failure.
struct Picture {
  std::string title;
  std::string kind;  // "share" for error over budget, or "weight"
  PictureAxis rows;
  PictureAxis columns;
  std::vector<std::vector<double>> values;
};

// The grade of some rows of an output, such as one head.
struct LocalGrade {
  std::string group;  // "head 4", or "batch item 1, rows 64 to 127"
  double grade = 0;
  double limit = INFINITY;
};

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
  int64_t exact = 0;                // known without rounding: zeros of empty rows, NaN and Inf
  std::optional<LocalGrade> local;  // of the group that is nearest to its limit, or furthest past

  bool grade_is_high() const {
    return grade > grade_limit || (local && local->grade > local->limit);
  }
};

struct Judgement {
  Outcome outcome = Outcome::pass;
  std::string reason;   // for any outcome but a pass
  std::string symptom;  // a word for the kind of failure, by which repeats are grouped
  std::vector<OutputScore> scores;
  bool graded = false;  // the grade counted toward the outcome
  Names not_judged;     // outputs that the result lacks
  std::optional<std::string> tightest_contract;
  // A tighter contract than the claimed one, if passing that settled it. The scores are then its.
  std::optional<std::string> scored_under;
  bool may_be_underflow = false;  // for the diagnosis. A stored report has it only in `reason`.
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
  Histogram shares;  // of the elements of `out`
  std::vector<Picture> pictures;
};

struct Distance {
  std::string first;
  std::string second;
  std::string output;
  double max_difference;
  double share;  // of the two budgets together
};

// How far quantizing the inputs has moved the exact `out`. It is no part of any verdict.
struct QuantizingCost {
  double max_error = 0;
  double relative_rms = 0;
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
  std::optional<QuantizingCost> quantizing;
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
  std::optional<int64_t> first_skip;             // its case
  Histogram shares;                              // of each case's worst element
  // Of a cell that stands for a compared result. It is not saved.
  std::optional<std::string> scored_under;

  int64_t count(Outcome outcome) const;
  // Sums and maxima only, so the order of adding does not matter.
  void add(const Cell& other);
};

// The place of a contract on the ladder. One with overrides comes after them, and "none" last.
size_t looseness(const std::string& contract);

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
  std::string symptom;  // as in Judgement
  std::vector<Picture> pictures;
  std::optional<std::string> warning;  // why the case could not be saved
  std::optional<std::string> advised_contract;
};

// Puts them in order, and joins those that have one diagnosis or one smallest case.
std::vector<Failure> distinct_faults(std::vector<Failure> failures);

// How often an implementation returned an output that it may leave out, such as `lse`.
struct OutputUse {
  std::string variant;
  std::string implementation;
  std::string output;
  int64_t returned = 0;
  int64_t left_out = 0;
  int64_t first_left_out = 0;  // its case
  std::string example;         // that case's dimensions and options
};

struct CaseCounts {
  int64_t judged = 0;
  int64_t skipped = 0;
  int64_t declined = 0;  // skipped, as follows from what the implementation declares
  int64_t unclear = 0;   // uninformative or out of range
};

// Something that a run can judge: a type, a size, a probe, a feature, an edge or a promise.
struct Topic {
  std::string kind;
  std::string name;
  bool named = false;         // by the user, so that there is no verdict without it
  std::string obstacle = {};  // why no case could have it
  CaseCounts cases = {};
};

// What was judged of one implementation, in one variant and pass. Empty cases are not counted.
struct Coverage {
  std::string variant;
  std::string implementation = {};
  bool gradients = false;
  CaseCounts cases = {};
  std::vector<Topic> topics = {};
  std::map<std::string, int64_t> largest = {};            // by dimension
  std::map<std::string, int64_t> largest_when_long = {};  // the others, in the long cases
  std::map<std::string, int64_t> models = {};             // the most tokens at each one's shapes
};

struct SkipReason {
  std::string implementation;
  std::string reason;  // in the words of its first case
  int64_t count = 0;
  int64_t first_case = 0;
};

struct GateSummary {
  uint64_t seed = 0;
  int64_t shard = 1;  // 0 for a merge that lacks a shard or repeats one
  int64_t shards = 1;
  int64_t planned_cases = 0;
  int64_t cases = 0;
  bool interrupted = false;
  std::vector<Cell> cells;
  std::vector<Failure> failures;
  std::map<std::string, int64_t> oracles;                           // cases by oracle
  std::map<std::string, std::string> budget_kinds;                  // by variant
  std::map<std::string, std::map<std::string, int64_t>> exercised;  // cases by variant and feature
  std::optional<std::vector<OutputUse>> outputs;
  std::optional<std::vector<Coverage>> coverage;
  std::optional<std::vector<SkipReason>> skips;
  std::optional<Names> limits;  // as options, whether typed or declared by a kernel
  std::optional<Names> notes;   // what else a reader needs to know of how it was judged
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
  std::string contract;
  std::optional<std::string> hidden_by_advice;  // a contract that it is advised, and passes under
  std::optional<Names> own_case_rules;          // those that do so on the gate's own cases
  std::optional<Names> needs;  // the options past the defaults under which it was run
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
  std::optional<Names> own_case_rules;
};

struct SelftestSummary {
  uint64_t seed = 0;
  int64_t cases = 0;
  Names rules;
  std::vector<FaultResult> faults;
  std::vector<ControlResult> controls;
  std::vector<Failure> false_alarms;
  std::map<std::string, int64_t> oracles;
};

// `golden verify`: a vector that an implementation did not pass.
struct VectorResult {
  std::string id;
  std::string exposes;
  std::string implementation;
  Outcome outcome = Outcome::fail;
  std::string message;
};

struct GoldenSummary {
  std::string folder;
  std::string contract;
  int64_t vectors = 0;
  Names damaged;  // each names a file
  std::vector<VectorResult> not_passed;
  std::optional<std::map<std::string, Names>> not_judged;  // outputs that results lack, by whose
};

// `bench`: the figures are absent unless it passed, or was not judged.
struct BenchResult {
  std::string workload;
  std::string dtype;
  std::string dims;
  std::string implementation;
  std::string outcome;
  std::vector<double> seconds;
  std::optional<double> median_seconds;
  std::optional<double> spread;
  std::optional<double> gflops;
  std::optional<double> share_of_peak;
};

struct BenchSummary {
  int64_t threads = 0;
  std::string instruction_set;
  double peak_gflops = 0;
  int64_t peak_resident_bytes = 0;
  std::vector<BenchResult> results;
};

// What the calls showed of one head.
struct WatchedHead {
  double worst_share = 0;
  Outcome outcome = Outcome::pass;  // fail or uninformative if it was so in any call
};

// `watch`: the calls that one module made to one back end, in one type and under one contract.
struct WatchedLayer {
  std::string module;  // empty for the model itself
  std::string implementation;
  std::string dtype;  // empty, as the contract is, if the calls were not interpreted
  std::string contract;
  std::map<Outcome, int64_t> counts;  // a call that was not interpreted is `skipped`
  int64_t most_queries = 0;
  int64_t most_keys = 0;
  double worst_grade = 0;
  std::vector<WatchedHead> heads;
  std::optional<std::string> doubt;  // why the first call without a verdict has none
};

// The first call that a layer got wrong.
struct WrongCall {
  int64_t call = 0;
  std::string module;
  std::string implementation;
  std::string dtype;
  std::string description;     // its dimensions, parameters and optional tensors
  std::vector<int64_t> heads;  // that fail by themselves
  std::string message;
  Names diagnosis;
  std::optional<std::string> file;
  std::optional<std::string> replay;
  std::vector<Picture> pictures;
};

struct WatchSummary {
  std::string model;
  Names oracles;
  std::vector<WatchedLayer> layers;  // in the order of their first calls
  std::vector<WrongCall> failures;
};

// `report --baseline`
struct Change {
  bool worse = true;
  std::string subject;
  std::string before;
  std::string after;
};

struct Baseline {
  std::string file;
  Names differing_options;
  std::vector<Change> changes;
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
  std::optional<GoldenSummary> golden;
  std::optional<BenchSummary> bench;
  std::optional<Baseline> baseline;
  std::string version = attncheck::version();
  uint64_t seed = 0;
  std::string cpu;
  // The options that decide what is judged, by name. The shards of one run agree on them.
  std::map<std::string, Names> selection;
  std::optional<WatchSummary> watch;
};

}  // namespace attncheck
