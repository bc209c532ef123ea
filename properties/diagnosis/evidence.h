// A result that failed, judged once, with the place where it is wrong.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "judge/part.h"
#include "properties/diagnosis/errors.h"

namespace attncheck {

using Deadline = std::chrono::steady_clock::time_point;

inline bool is_past(Deadline deadline) {
  return std::chrono::steady_clock::now() > deadline;
}

struct Witness {
  Problem problem;
  TensorMap outputs;
  Grading grading = Grading::given_inputs;
  Part part = {};                                        // what of it is judged
  std::shared_ptr<Expectation> expectation = {};         // of that part, if one is at hand
  std::shared_ptr<const reference::Copies> copies = {};  // of a whole problem, as in Expectation
};

// A result against the oracle's answer for a part of a problem.
class JudgedResult {
 public:
  // Of the witness's own part.
  explicit JudgedResult(const Witness& witness);

  Judgement under(const Contract& contract) const;
  // They refer to the oracle's answer, which copies of this share.
  Errors errors(const std::string& output, const Contract& contract) const;

  Expectation& expectation() const { return *expectation_; }
  const TensorMap& outputs() const { return outputs_; }

 private:
  std::shared_ptr<Expectation> expectation_;
  TensorMap outputs_;
  JudgeOptions options_;
};

struct Evidence {
  Evidence(Witness failed, const Contract& contract);

  const TensorSpec& spec() const { return witness.problem.output_spec(output); }
  // "head 4", or empty if the errors are everywhere.
  std::string where() const { return describe_place(witness.problem, spec(), place); }
  bool is_local() const { return !where().empty(); }
  // The witness, on the worst head and a few rows of the place, where the oracle is quick.
  Witness focused() const;
  // The witness, on the heads and rows that hold a place.
  Witness around(const Place& some) const;

  Witness witness;
  JudgedResult judged_result;
  Judgement judgement;
  std::string output;  // the first that is wrong
  Errors errors;       // of that output
  Place place;
  Shape worst;  // an element of the place
};

// A place in an output of `part`, with the indices of the whole case.
Place in_whole_case(Place place, const Problem& part, const TensorSpec& output);

// The level of all that is outside a place.
Level level_outside(const Errors& errors, const TensorSpec& whole, const Place& place);

// The same rows, with all their channels.
Place with_whole_rows(Place place, const TensorSpec& output);

}  // namespace attncheck
