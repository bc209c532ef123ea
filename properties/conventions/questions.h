// The ways in which real kernels differ on purpose. Only an answer that is listed here can become a
// --param, so a value that is a well-known bug, such as window_right=1, must never be listed.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/variant.h"
#include "properties/generators/preferences.h"

namespace attncheck::conventions {

// A case that can tell answers apart, as it differs from the first that the kernel answered. It is
// left out if the kernel does not take what it names.
struct Telling {
  Names params = {};
  Names always = {};
  // Factors on sizes. 0 stands for a size of 1.
  double queries = 1;
  double keys = 1;
  double channels = 1;
  double query_heads = 1;
  std::map<std::string, double> gains = {};  // on inputs
  std::string probe = {};                    // of the variant's suite
  Preferences preferred = {};
};

struct Question {
  enum class Kind {
    tangled,   // a wrong answer hides the others' answers, so all their combinations are tried
    single,    // its answers are tried by themselves, and if there are many, they are in order
    leniency,  // its answer only says what passes
  };

  std::string title;
  Kind kind;
  std::vector<Params> answers;  // other than the default
  // What a program does that ignores the parameter. Empty where ignoring it is a fault.
  Params usual;
  std::string usual_meaning;  // empty if that is not worth a line
  std::string (*meaning)(const Params& answer);
  std::vector<Telling> tellings = {};
  std::string output = {};  // the only one that it concerns

  Names params() const { return answers[0].names(); }
};

// Something in which kernels differ, and which no option of `check` states.
struct Habit {
  struct Deviation {
    std::string reading;  // a part of its description among the suite's conventions
    std::string meaning;
  };

  std::string title;
  Telling telling;
  std::string usual_meaning;
  std::vector<Deviation> deviations;
};

std::vector<Question> questions_about(const Variant& variant);
std::vector<Habit> habits_in(const Variant& variant);

}  // namespace attncheck::conventions
