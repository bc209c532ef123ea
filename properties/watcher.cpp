#include "properties/watcher.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <string_view>

#include "core/error.h"
#include "core/hash.h"
#include "core/parallel.h"
#include "core/tensor_files.h"
#include "judge/judge.h"
#include "judge/score.h"
#include "properties/comparison.h"
#include "properties/gate/counterexample.h"
#include "reports/text.h"
#include "reports/watch.h"

namespace attncheck {
namespace {

// Each is as large as a layer's keys and values, and a back end that is wrong everywhere has one
// fault.
constexpr size_t kMostSavedCalls = 8;

// A model makes thousands of small calls, and budgets count the error of the next best oracle.
constexpr double kDigits50Work = 0;

// Most eager code rounds scores and weights, but neither q nor k. If the budget of all that the
// contract allows says nothing, passing this part of it still does.
Contract without_rounded_operands(const Contract& contract) {
  return contract.with("query=f32").with("intermediate=f32");
}

// The heads of an `out` [B, heads, rows, channels], by their budgets alone.
std::vector<WatchedHead> survey_heads(Expectation& expectation, const Tensor& out,
                                      const Contract& contract) {
  const reference::Allowance& allowance = expectation.allowances(contract).outputs.at("out");
  const auto* expected = reinterpret_cast<const double*>(expectation.outputs().at("out").data());
  const int64_t width = out.dim(3);
  std::vector<WatchedHead> heads(out.dim(1));
  parallel_for(std::ssize(heads), [&](int64_t h) {
    const std::vector<double> got = out.select(1, h).values();
    int64_t inexact = 0;
    int64_t vague = 0;
    for (int64_t row = 0; row < out.dim(0) * out.dim(2); ++row) {
      const int64_t b = row / out.dim(2);
      const int64_t first = ((b * out.dim(1) + h) * out.dim(2) + row % out.dim(2)) * width;
      const double* budgets = &allowance.budget[first];
      const double size = std::ranges::max(std::span(&allowance.magnitude[first], width));
      for (int64_t c = 0; c < width; ++c) {
        const double share = error_share(got[row * width + c], expected[first + c], budgets[c]);
        heads[h].worst_share = std::max(heads[h].worst_share, share);
        vague += size > 0 && !(budgets[c] <= kInformativeShare * size) ? 1 : 0;
      }
      inexact += size > 0 ? width : 0;
    }
    heads[h].outcome = 2 * vague > inexact ? Outcome::uninformative : Outcome::pass;
  });
  return heads;
}

// Judges one call, on the GPU where it can.
class CallJudge {
 public:
  CallJudge(const Problem& problem, TensorMap result, const Venue& venue)
      : expectation_(problem, kDigits50Work), gpu_(problem, venue), result_(std::move(result)) {}

  struct Judged {
    Judgement judgement;
    std::vector<WatchedHead> heads;
  };

  Judged under(const Contract& contract) {
    // Each rung of the ladder would be another run of the oracle.
    const JudgeOptions options{.find_tightest = false};
    if (auto verdict = gpu_.judge(result_, contract, options)) {
      return {std::move(verdict->judgement), std::move(verdict->heads)};
    }
    return {judge(expectation_, result_, contract, options),
            survey_heads(expectation_, result_.at("out"), contract)};
  }

  Judged decide(const Contract& contract) {
    Judged claimed = under(contract);
    if (claimed.judgement.outcome == Outcome::uninformative &&
        expectation_.problem().storage != DType::f64) {
      Judged other = under(without_rounded_operands(contract));
      if (other.judgement.outcome == Outcome::pass) {
        return other;
      }
    }
    return claimed;
  }

  std::string oracle() {
    return gpu_.describe_oracle([&] { return expectation_.oracle(); });
  }

 private:
  Expectation expectation_;
  GpuJudge gpu_;
  TensorMap result_;
};

// A head that is inside its budgets can still fail by its grades or its scale.
std::vector<int64_t> mark_wrong_heads(const Problem& problem, const TensorMap& result,
                                      const Contract& contract, const Venue& venue,
                                      std::vector<WatchedHead>& heads) {
  const auto fails_alone = [&](int64_t h) {
    const Problem part = oracle_part(problem, {.heads = Range{h, h + 1}});
    CallJudge alone(part, result_part(part, result), venue);
    return alone.under(contract).judgement.outcome == Outcome::fail;
  };
  std::vector<int64_t> wrong;
  for (int64_t h = 0; h < std::ssize(heads); ++h) {
    if (heads[h].worst_share > 1 || fails_alone(h)) {
      heads[h].outcome = Outcome::fail;
      wrong.push_back(h);
    }
  }
  return wrong;
}

// Its name follows from its content too, since several back ends may fail on one case.
std::string save_result_beside(std::filesystem::path file, const TensorMap& result) {
  const Tensor out = result.at("out").contiguous();
  const std::string_view bytes(reinterpret_cast<const char*>(out.data()), out.byte_count());
  file.replace_extension(fmt::format("out-{:08x}.safetensors", mix(0, bytes) >> 32));
  write_result_file(file, {{"out", out}});
  return file.string();
}

}  // namespace

Watcher::Watcher(const std::string& model, std::filesystem::path folder)
    : folder_(std::move(folder)), summary_{.model = model} {}

WatchSummary Watcher::judge_call(const CallSite& site, const Problem& problem, const Tensor& out,
                                 const Contract& contract, const Venue& venue) {
  const TensorMap result = {{"out", out}};
  require_result_fits(problem, result);
  CallJudge call_judge(problem, result, venue);
  const auto [judgement, heads] = call_judge.decide(contract);
  WatchedLayer layer{.module = site.module,
                     .implementation = site.implementation,
                     .dtype = name_of(problem.storage),
                     .contract = contract.name(),
                     .counts = {{judgement.outcome, 1}},
                     .most_queries = problem.dim("Lq"),
                     .most_keys = problem.dim("Lk"),
                     .worst_grade = judgement.scores.front().grade.value_or(0),
                     .heads = heads};
  WatchSummary call{.model = summary_.model, .oracles = {call_judge.oracle()}};
  if (judgement.outcome == Outcome::fail) {
    WrongCall wrong{.call = calls_,
                    .module = site.module,
                    .implementation = site.implementation,
                    .dtype = layer.dtype,
                    .description = describe_case(problem),
                    .heads = mark_wrong_heads(problem, result, contract, venue, layer.heads),
                    .message = judgement.reason,
                    .diagnosis = site.hints};
    if (!has_failed(summary_, layer)) {
      explain(wrong, problem, result, contract, venue);
    }
    call.failures = {wrong};
  } else if (judgement.outcome != Outcome::pass) {
    layer.doubt = judgement.reason;
    for (WatchedHead& head : layer.heads) {
      head.outcome = Outcome::uninformative;
    }
  }
  call.layers = {layer};
  return counted(std::move(call));
}

WatchSummary Watcher::list_call(const CallSite& site, const std::string& reason) {
  const WatchedLayer layer{.module = site.module,
                           .implementation = site.implementation,
                           .counts = {{Outcome::skipped, 1}},
                           .doubt = "not interpreted: " + reason};
  return counted({.model = summary_.model, .layers = {layer}});
}

void Watcher::explain(WrongCall& wrong, const Problem& problem, const TensorMap& result,
                      const Contract& contract, const Venue& venue) const {
  venue.mirrors.bring_to_host();
  // A diagnosis takes many runs of the oracle. Replaying a later call gives its own.
  if (summary_.failures.empty()) {
    const Comparison comparison =
        compare(problem, {}, {{wrong.implementation, result, contract}}, {}, venue);
    for (const std::string& line : comparison.results[0].diagnosis) {
      // A model's layout is given, so there a layout that differs is the fault itself.
      wrong.diagnosis.push_back(line.substr(0, line.find(": try --layout")));
    }
    wrong.pictures = comparison.results[0].pictures;
  }
  if (summary_.failures.size() >= kMostSavedCalls) {
    return;
  }
  try {
    const std::filesystem::path file = save_counterexample(folder_, {.problem = problem,
                                                                     .violated = kAgreement,
                                                                     .probe = "given",
                                                                     .contract = contract.name()});
    const std::string output = save_result_beside(file, result);
    wrong.file = file.string();
    wrong.replay =
        command_line({"compare", *wrong.file, "--output", output, "--precision", contract.name()});
  } catch (const std::runtime_error& error) {
    wrong.diagnosis.push_back(fmt::format("warning: the case was not saved: {}", error.what()));
  }
}

WatchSummary Watcher::counted(WatchSummary call) {
  add_calls(summary_, call);
  ++calls_;
  return call;
}

}  // namespace attncheck
