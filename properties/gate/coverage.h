// Keeping track of what a run judges, and of what it does not.
#pragma once

#include <string>
#include <vector>

#include "core/implementation.h"
#include "properties/generators/dim_rules.h"
#include "reports/report.h"

namespace attncheck {

// The optional tensors and parameters of a case's variant.
Names optional_arguments(const Problem& example);

// What one case stands for.
struct CaseTopics {
  CaseTopics(int64_t case_number, const Problem& problem, const std::string& probe = {},
             const Names& edges = {});

  int64_t number;
  Coverage coverage;  // with its topics and sizes, and no counts
  bool is_empty;
};

// What came of it for one implementation.
struct KernelOutcome {
  std::string implementation;
  Outcome outcome;
  bool declared = false;  // the skip follows from what it has declared
  // A program cannot list its variants and arguments. It declares them by never accepting others.
  bool lists_its_arguments = true;
};

class CoverageRecorder {
 public:
  // Adds topics that may never come, or that were named. Only such sizes and promises are counted.
  void expect(const Coverage& topics);

  void add(const CaseTopics& case_topics, const KernelOutcome& kernel);
  void add_promise(const CaseTopics& case_topics, const KernelOutcome& kernel,
                   const std::string& promise);
  void add_skip(const std::string& implementation, int64_t number, const std::string& reason);

  void finish(GateSummary& summary);

 private:
  void count(const CaseTopics& case_topics, const KernelOutcome& kernel);
  bool never_accepts(const CaseTopics& case_topics, const std::string& implementation);

  std::vector<Coverage> coverage_;
  std::vector<SkipReason> skips_;
  std::vector<std::pair<CaseTopics, KernelOutcome>> programs_skips_;
};

}  // namespace attncheck
