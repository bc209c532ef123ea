// One reading of a kernel, held against all of its results.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "properties/conventions/first_case.h"
#include "properties/conventions/readings.h"

namespace attncheck::conventions {

// An answer is adopted where it explains a result that the reading so far does not, and all the
// earlier ones too. It is never stated if another answer explains a result that it does not.
class Account {
 public:
  struct Entry {
    const Sample* sample;
    Fit fit;
    bool is_telling;  // it is among those that were made for questions, or it has settled one
    std::string remark = {};
  };

  Account(Sampler& sampler, const Reader& reader, const FirstCase& first);

  // Takes in the sampler's new results.
  void update(bool are_telling);

  const Reading& reading() const { return reading_; }
  const std::vector<Entry>& entries() const { return entries_; }

  // Adds a line for each question, and states the answers.
  void report(Findings& findings);

 private:
  void explain(Entry& entry);
  bool may_search(const Sample& sample) const;
  const Entry* first_refuting(const Reading& other) const;
  void adopt(const Reading& other);
  std::string describe_answer(const Reading& reading, size_t question) const;
  void note_rival(Entry& entry, const Reading& rival);
  void test_leniency(size_t question);
  bool depends_on(size_t question) const;
  bool is_returned(const Question& question) const;
  // Nothing if no case can have another answer.
  std::optional<bool> is_told(size_t question) const;
  bool is_wrong_where_it_matters(const Question& question) const;
  std::string meaning_of(size_t question) const;
  void report(size_t question, Findings& findings);

  Sampler& sampler_;
  const Reader& reader_;
  bool has_footing_;
  Reading reading_;
  size_t taken_ = 0;
  std::vector<Entry> entries_;
  std::map<std::string, int> futile_searches_;  // by topic
  std::map<size_t, std::string> conflicts_;     // by question
};

}  // namespace attncheck::conventions
