// Plain cases at chosen sizes, and what a kernel does with each.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "properties/conventions/findings.h"
#include "properties/diagnosis/evidence.h"

namespace attncheck::conventions {

// A case has no option but those that are asked for here.
struct Setup {
  DType dtype = DType::f32;
  Dims sizes = {};
  Params params = {};
  Names always = {};
  Names layout = {};
  Probe probe = kRandom;
  std::map<std::string, double> gains = {};  // on inputs
  uint64_t seed = 0;

  Setup with(const Params& more) const;
};

// Of several calls, the last in this order counts.
enum class Reception { untried, refused, failed, answered };

struct Sample {
  Setup setup;
  Reception reception = Reception::untried;
  RunResult result = {};
  Case handed = {};        // without the parameters that were only assumed
  TensorMap outputs = {};  // empty if it is not to be judged
  std::string description = {};
  std::string topic = {};  // what it was made to show, such as "Lk"
  std::string label = {};  // its place in that, such as "Lk=33"

  // The case under these conventions. Nothing if they make it invalid.
  std::optional<Problem> read_with(const Params& conventions) const;
  Grading grading() const { return setup.probe.graded ? Grading::random_inputs : Grading::off; }
  // It took its process with it, or hung.
  bool is_lost() const;
};

// Setups that are run in turn, until the kernel answers one. So it counts as refusing something
// only if it does so in every form.
struct Attempt {
  std::string topic;
  std::string label;
  std::vector<Setup> setups;
};

class Sampler {
 public:
  // Refuses the options that `check` refuses.
  explicit Sampler(const Access& access);

  const Access& access() const { return access_; }
  const Variant& variant() const { return *variant_; }
  const Limits& limits() const { return limits_; }
  const std::vector<DType>& types() const { return types_; }
  // The optional tensors, parameters and specialties that `check` would try.
  const Names& features() const { return features_; }
  // The dimensions that each setup fixes.
  const Names& dims() const { return dims_; }
  // Its oracle is slow, so its cases stay small.
  bool is_layer() const { return !variant_->has_layout(); }
  bool is_program() const;

  // Whether cases may differ in it, and the kernel is told.
  bool hands(const std::string& argument) const;
  // Whether the kernel may have a value of its own. One that takes a parameter has to follow it.
  bool is_open(const std::string& param) const;

  // The nearest sizes that --dim allows.
  Dims nearest(const Dims& wanted) const;

  // Cases are drawn to suit these conventions from now on.
  void assume(const Params& conventions) { assumed_ = conventions; }
  void rule_out(const std::string& name);
  // Only cases up to some multiple of its size are judged. Losses before this are forgotten.
  void start_from(const Sample& first);

  Sample run(const Setup& setup);
  // These two keep the samples.
  std::vector<Reception> run(const std::vector<Attempt>& attempts);
  Reception run(const Attempt& attempt) { return run(std::vector{attempt})[0]; }

  const std::deque<Sample>& samples() const { return samples_; }
  int64_t calls() const { return calls_; }
  // Crashes and hangs had taken too long, and some calls were not made.
  bool was_cut_short() const { return cut_short_; }

 private:
  Limits limits_with(const Names& always);
  Problem draw(const Setup& setup);
  Case without_assumed(const Problem& drawn, const Setup& setup) const;
  bool is_worth_judging(const Setup& setup) const;
  bool has_lost_too_much();
  void note_loss(const Sample& sample, Deadline start);

  const Access& access_;
  GateOptions gate_;
  const Variant* variant_;
  Limits limits_;
  std::vector<DType> types_;
  Names features_;
  Names dims_;
  Preferences plain_;
  Params assumed_;
  Dims first_sizes_;
  std::deque<Sample> samples_;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<bool> cut_short_ = false;
  std::mutex mutex_;
  std::map<Names, Limits> limits_by_always_;
  Deadline patience_ = Deadline::max();
  int hangs_ = 0;
};

// A word without a default, as `align` is. `check` leaves out the cases that depend on it unless it
// is stated.
bool needs_a_value(const Variant& variant, const std::string& param);

// The values of a flag or a word, as assignments. Empty for any other parameter.
std::vector<Params> values_of(const ParamSpec& spec);

}  // namespace attncheck::conventions
