#include "properties/conventions/faults.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "core/cuda_errors.h"
#include "properties/diagnosis/diagnosis.h"

namespace attncheck::conventions {
namespace {

// As many as fit a line.
constexpr size_t kMostLabels = 8;
// `check` has the time to shrink and diagnose them all.
constexpr size_t kMostDiagnosed = 4;
constexpr std::chrono::seconds kTimePerDiagnosis(2);

void add_label(const std::string& label, Names& labels) {
  if (!label.empty() && !contains(labels, label)) {
    labels.push_back(label);
  }
}

std::string some_of(Names labels) {
  const size_t more = labels.size() - std::min(labels.size(), kMostLabels);
  labels.resize(labels.size() - more);
  return join(labels) + (more > 0 ? fmt::format(" and {} more", more) : "");
}

struct WrongTopic {
  const Account::Entry* example;
  Witness witness;
  std::string reason;
  Names labels = {};
};

std::string headline(const WrongTopic& wrong, const Account& account) {
  const std::string& topic = wrong.example->sample->topic;
  if (topic == kFirstCase) {
    return "no convention explains its result on a plain case";
  }
  if (wrong.labels.empty()) {
    return fmt::format("wrong on a case that was made to show the {}", topic);
  }
  Names right;
  for (const Account::Entry& entry : account.entries()) {
    if (entry.sample->topic == topic && entry.fit == Fit::right &&
        !contains(wrong.labels, entry.sample->label)) {
      add_label(entry.sample->label, right);
    }
  }
  return fmt::format("wrong with {}{}", some_of(wrong.labels),
                     right.empty() ? "" : ", and right with " + some_of(right));
}

Names diagnosis_of(const Witness& witness, const Contract& contract) {
  if (witness.problem.variant->is_exact) {
    return diagnose_exact(witness);
  }
  Diagnosis diagnosis =
      diagnose({witness}, contract, std::chrono::steady_clock::now() + kTimePerDiagnosis);
  // One case is too few to advise a contract on.
  return diagnosis.advised_contract ? Names() : diagnosis.lines(std::nullopt);
}

}  // namespace

std::vector<LikelyFault> wrong_results(const Account& account, const Contract& contract) {
  std::vector<WrongTopic> topics;
  for (const Account::Entry& entry : account.entries()) {
    if (entry.fit != Fit::wrong) {
      continue;
    }
    const Sample& sample = *entry.sample;
    const Witness witness{*sample.read_with(params_of(account.reading())), sample.outputs,
                          sample.grading()};
    Expectation expectation(witness.problem, /*digits50_work=*/0);
    const Judgement judgement =
        judge(expectation, sample.outputs, contract, {sample.grading(), /*find_tightest=*/false});
    if (judgement.outcome != Outcome::fail) {
      continue;
    }
    auto same = std::ranges::find(topics, sample.topic,
                                  [](const WrongTopic& one) { return one.example->sample->topic; });
    if (same == topics.end()) {
      same = topics.insert(same, {&entry, witness, judgement.reason});
    }
    add_label(sample.label, same->labels);
  }
  // Those with labels say where it is right, too.
  std::ranges::stable_sort(topics, {}, [](const WrongTopic& one) { return one.labels.empty(); });
  std::vector<LikelyFault> faults;
  std::set<Names> diagnoses;
  for (const WrongTopic& wrong : topics) {
    LikelyFault fault{headline(wrong, account)};
    if (faults.size() < kMostDiagnosed) {
      fault.details = diagnosis_of(wrong.witness, contract);
    }
    const bool is_repeat = !diagnoses.insert(fault.details).second;
    if (is_repeat && wrong.labels.empty()) {
      continue;
    }
    if (!wrong.example->remark.empty()) {
      fault.details.push_back(wrong.example->remark);
    }
    fault.details.push_back(wrong.reason);
    fault.details.push_back("case: " + wrong.example->sample->description);
    faults.push_back(fault);
  }
  return faults;
}

std::vector<LikelyFault> failed_calls(const Sampler& sampler, const Params& conventions) {
  std::vector<std::pair<const Sample*, Names>> kinds;
  for (const Sample& sample : sampler.samples()) {
    if (sample.reception != Reception::failed || !sample.read_with(conventions)) {
      continue;
    }
    auto same = std::ranges::find(kinds, sample.result.kind,
                                  [](const auto& kind) { return kind.first->result.kind; });
    if (same == kinds.end()) {
      same = kinds.insert(same, {&sample, {}});
    }
    add_label(sample.label, same->second);
  }
  std::vector<LikelyFault> faults;
  for (const auto& [example, labels] : kinds) {
    const char* what = example->result.kind == kHang ? "it hangs"
                       : example->is_lost()          ? "it crashes"
                                                     : "it ends in an error";
    faults.push_back({what + (labels.empty() ? "" : " with " + some_of(labels)),
                      {example->result.message, "case: " + example->description}});
  }
  return faults;
}

LikelyFault fault_in(const Failure& failure) {
  LikelyFault fault{
      fmt::format("`{}` does not hold in {} case{} of the rehearsal, in {}", failure.property,
                  failure.count, failure.count == 1 ? "" : "s", join(failure.all_dtypes)),
      failure.diagnosis};
  fault.details.push_back(failure.message);
  fault.details.push_back(fmt::format("smallest case: {} {}", failure.dtype, failure.smallest));
  return fault;
}

}  // namespace attncheck::conventions
