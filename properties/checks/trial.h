// What a property works with. It sees the implementation through its interface alone.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "judge/judge.h"
#include "properties/checks/execution.h"
#include "properties/generators/recipe.h"

namespace attncheck {

struct Suite;

// One case, shared by all implementations.
struct Subject {
  Subject(Problem problem, const Limits& case_limits, uint64_t case_seed,
          std::shared_ptr<const reference::Copies> copies = {});

  const Problem& problem() const { return expectation.problem(); }

  // A number in [0, count) for a named decision of the property.
  int64_t draw(std::string_view name, int64_t count) const;

  // A problem of the same variant, with an oracle of its own.
  static std::shared_ptr<Expectation> derive(const Case& changed);

  Expectation expectation;
  const Suite& suite;
  const Limits& limits;
  uint64_t seed;
};

// Thrown when the property does not hold.
class Violation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// More than the property is broken: a rerun crashed, was wrong or strayed in memory. That fails the
// gate even where the property is an optional promise.
class BadRerun : public Violation {
 public:
  using Violation::Violation;
};

// What the first plain run showed. A fault of its own is not counted again in the reruns.
struct FirstRun {
  TensorMap outputs;
  bool right = true;
  bool clean = true;  // in its use of memory
  Grading grading = Grading::off;
};

// One implementation on one subject, after a first plain run.
class Trial {
 public:
  Trial(Subject& subject, const Implementation& implementation, const Contract& contract,
        FirstRun first)
      : subject_(subject),
        implementation_(implementation),
        contract_(contract),
        first_(std::move(first)) {}

  const Problem& problem() const { return subject_.problem(); }
  const Contract& contract() const { return contract_; }
  const TensorMap& outputs() const { return first_.outputs; }

  // Whether the kernel may round a token by a scale or a mean that other tokens have a part in. Its
  // errors in a changed case are then not held by the subject's budgets.
  bool couples_tokens() const;

  // The subject's own budget for an output, or a derived problem's.
  const reference::Allowance& allowance(const std::string& output = "out") const;
  const reference::Allowance& allowance(Expectation& derived,
                                        const std::string& output = "out") const;

  // Nothing if the problem is outside the limits or unsupported. A crash is a violation, and so is
  // a stray write, a changed input, or a wrong answer to `problem()` itself.
  // `when` completes messages, as in "when split into 3+0+5".
  std::optional<TensorMap> run(const Problem& problem, const std::string& when,
                               const Views& views = {});

  // The same for inputs on which only a promise says what happens, so that a crash just breaks it.
  std::optional<TensorMap> run_hostile(const Problem& problem, const std::string& when);

  // The subject as the implementation gets it.
  Problem presented() const;

  // As run(), for calls between which the kernel gets no other.
  Series begin_series() const { return Series(implementation_); }
  std::optional<TensorMap> run(Series& series, const Problem& problem, const Turn& turn,
                               const std::string& when);

  // `got` is inside the budgets of that problem.
  void expect_answer(Expectation& expectation, const TensorMap& got, const std::string& when);

  // `got` is a right answer to the subject, and so within both budgets of the first run.
  void expect_right(const TensorMap& got, const std::string& when);

  // |got − wanted| ≤ tolerance(position), over an output's elements.
  void expect_near(const std::string& output, const Tensor& got, const Tensor& wanted,
                   const std::function<double(int64_t)>& tolerance, const std::string& when);

  void expect_same_bits(const TensorMap& got, const TensorMap& wanted, const std::string& when);

  // Whether anything was compared, and if not, why.
  bool compared() const { return compared_; }
  const std::string& skip_reason() const { return skip_reason_; }
  void skip(std::string reason) { skip_reason_ = std::move(reason); }
  void note_compared() { compared_ = true; }

  // Parts of the check that could not run. Each counts as a skip, whatever the rest shows.
  const Names& left_out() const { return left_out_; }
  void leave_out(std::string reason) { left_out_.push_back(std::move(reason)); }

 private:
  Problem in_form_of_subject(Problem derived) const;
  bool is_inside_limits(const Problem& problem, const std::string& when);
  std::optional<TensorMap> accept(const Problem& problem, Execution execution,
                                  const std::string& when);
  void judge_repeat(const TensorMap& got, const std::string& when);

  Subject& subject_;
  const Implementation& implementation_;
  const Contract& contract_;
  FirstRun first_;
  bool compared_ = false;
  std::string skip_reason_;
  Names left_out_;
};

// An element's budget, or no limit where either branch of a guard is right.
double slack(const reference::Allowance& allowance, int64_t position);

// A property has two steps: it derives what it needs from the subject once, and returns the check
// to run on each implementation. An empty check means that the case has nothing to show.
using Check = std::function<void(Trial&)>;
using Prepare = Check (*)(Subject&);

}  // namespace attncheck
