// Finding the answers under which one result is right.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "properties/conventions/questions.h"
#include "properties/conventions/samples.h"

namespace attncheck::conventions {

// By the index of a question. One that is absent has the default, or follows the case.
using Reading = std::map<size_t, Params>;

Params params_of(const Reading& reading);

// The questions that the two answer differently.
std::vector<size_t> differences(const Reading& a, const Reading& b);

enum class Fit {
  invalid,  // no such case can have this reading
  wrong,
  unclear,
  right,
};

class Reader {
 public:
  using Accepts = std::function<bool(const Reading&)>;

  struct Found {
    std::optional<Reading> accepted = {};
    std::optional<Reading> rejected = {};  // the result is right under it too
    Reading nearest = {};
    double distance = 0;  // of that
  };

  // With the questions that are open for this kernel.
  explicit Reader(const Sampler& sampler);

  const std::vector<Question>& questions() const { return questions_; }
  // Before anything is known.
  Reading first_reading() const;
  // A question's answers, and for a program the one that ignores what it is told.
  std::vector<Params> answers_to(const Question& question) const;

  // A result is right if it passes under the kernel's contract or under the loosest usual one. How
  // it rounds is the rehearsal's question.
  Fit fit(const Sample& sample, const Reading& reading) const;

  // The least distance that the tangled questions alone reach: 0 for the right answer, and about 1
  // for one that has nothing to do with it.
  double rough_distance(const Sample& sample) const;

  // Goes downhill from that many combinations of the tangled answers.
  Found search(const Sample& sample, const Reading& from, size_t starts,
               const Accepts& accepts) const;

 private:
  class Search;

  std::vector<Question> questions_;
  const Sampler& sampler_;
};

// Whether some rows of the case see no key, though it has keys.
bool has_empty_rows(const Problem& problem);

}  // namespace attncheck::conventions
