// Which query sees which wrong key.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "core/stored/names.h"
#include "core/stored/stored.h"
#include "core/weighting.h"
#include "judge/score.h"
#include "properties/checks/execution.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/presentations/presentation_suite.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

using Clock = std::chrono::steady_clock;

// Each group of Dv keys takes a run of the kernel.
constexpr std::chrono::seconds kReadoutTime(5);

struct WrongWeight {
  Shape row;  // batch item, head, query
  int64_t key;
  double got;
  double expected;
  double share;
  std::optional<std::string> hidden_by;

  // A leaked or dropped key says more than the shift that it causes in the other weights.
  auto rank() const { return std::tuple(hidden_by.has_value(), got == 0, share); }
};

// Where a presentation keeps that key, as the end of a line.
std::string place_of(const Problem& problem, const Shape& row, std::optional<int64_t> key) {
  const PresentationSuite* suite = presentation_suite_of(problem);
  return suite == nullptr ? "" : "; " + suite->describe_place(problem, row, key);
}

std::optional<Shape> worst_row(const Judgement& judgement) {
  const bool has_one = !judgement.scores.empty() && judgement.scores.front().over_budget > 0;
  return has_one ? std::optional(judgement.scores.front().worst_index) : std::nullopt;
}

// What is left to say of a presented problem where no key is to blame.
std::optional<std::string> place_alone(const Problem& problem, const std::optional<Shape>& row) {
  if (!problem.example || !row) {
    return std::nullopt;
  }
  return fmt::format("the worst element is out{}{}", to_string(*row),
                     place_of(problem, *row, std::nullopt));
}

std::optional<Shape> worst_presented_row(const Problem& problem,
                                         const Implementation& implementation,
                                         const Contract& contract) {
  const Execution execution = problem.example ? execute(implementation, problem) : Execution();
  if (!execution.done() || execution.outputs.empty()) {
    return std::nullopt;
  }
  Expectation expectation(problem, /*digits50_work=*/0);
  return worst_row(
      judge(expectation, execution.outputs, contract, {Grading::off, /*find_tightest=*/false}));
}

std::string describe(const WrongWeight& wrong, const Problem& problem) {
  const Shape& shape = problem.output_specs[0].shape;
  const std::string where =
      shape[0] * shape[1] > 1 ? fmt::format(" (batch item {}, head {})", wrong.row[0], wrong.row[1])
                              : "";
  const std::string start = fmt::format("query {}{} gives weight {:.3g} to key {}", wrong.row[2],
                                        where, wrong.got, wrong.key);
  const std::string place = place_of(problem, wrong.row, wrong.key);
  const Tensor* keep = problem.find(kKeep);
  if (!wrong.hidden_by && keep != nullptr &&
      keep->at({wrong.row[0], wrong.row[1], wrong.row[2], wrong.key}) == 0) {
    return fmt::format("{}, which the dropout pattern drops{}", start, place);
  }
  return wrong.hidden_by
             ? fmt::format("{}, which {} hides{}", start, *wrong.hidden_by, place)
             : fmt::format("{}, which should get {:.3g}{}", start, wrong.expected, place);
}

std::optional<WrongWeight> worst_weight(const Problem& problem,
                                        const Implementation& implementation,
                                        const Contract& contract, const Limits& limits) {
  const Suite& suite = suite_for(problem.variant->name);
  if (!can_mark_keys(problem) ||
      limits.objection(with_seed_or_pattern(implementation.traits(), problem))) {
    return std::nullopt;
  }
  const auto deadline = Clock::now() + kReadoutTime;
  const int64_t keys = problem.input("v").dim(-2);
  const int64_t width = problem.dim("Dv");
  std::optional<WrongWeight> worst;
  // From the end, where tiles are partial and faults are most common.
  for (int64_t first = (keys - 1) / width * width; first >= 0 && Clock::now() < deadline;
       first -= width) {
    Expectation expectation(with_marked_keys(problem, first), /*digits50_work=*/0);
    const Execution execution = execute(implementation, expectation.problem());
    if (!execution.done()) {
      break;
    }
    const reference::Allowance& allowance = expectation.allowances(contract).outputs.at("out");
    const Tensor& out = execution.outputs.at("out");
    const std::vector<double> got = out.values();
    const std::vector<double> expected = expectation.outputs().at("out").values();
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      const double share = error_share(got[i], expected[i], slack(allowance, i));
      const int64_t key = first + i % width;
      if (share <= 1 || key >= keys || !std::isfinite(got[i])) {
        continue;
      }
      const Shape row = unravel(i, out.shape());
      const WrongWeight wrong{
          row,         key,   got[i],
          expected[i], share, expected[i] == 0 ? suite.hidden_by(problem, row, key) : std::nullopt};
      worst = !worst || wrong.rank() > worst->rank() ? wrong : worst;
    }
  }
  return worst;
}

// grad_out in which channel c marks query first + c, in one head of each group.
Problem with_marked_queries(const Problem& problem, int64_t member, int64_t group, int64_t first) {
  const Tensor& model = problem.input(kGradOut);
  Problem marked = problem;
  const Tensor marks = marked.inputs[kGradOut] = Tensor::zeros(model.dtype(), model.shape());
  for (int64_t head = member; head < marks.dim(1); head += group) {
    for (int64_t query = first; query < std::min(first + marks.dim(3), marks.dim(2)); ++query) {
      marks.select(3, query - first).select(2, query).select(1, head).fill(1);
    }
  }
  return marked;
}

// Under such a grad_out, grad.v holds the weights as the backward pass sees them.
std::optional<WrongWeight> worst_backward_weight(const Problem& problem,
                                                 const Implementation& implementation,
                                                 const Contract& contract) {
  const Suite& suite = suite_for(problem.variant->name);
  if (suite.hidden_by == nullptr || !problem.has_gradients()) {
    return std::nullopt;
  }
  const auto deadline = Clock::now() + kReadoutTime;
  const Shape& shape = problem.input(kGradOut).shape();
  const int64_t group = shape[1] / problem.input("v").dim(1);
  const int64_t runs = (shape[2] + shape[3] - 1) / shape[3] * group;
  std::optional<WrongWeight> worst;
  for (int64_t run = runs - 1; run >= 0 && Clock::now() < deadline; --run) {
    const int64_t first = run / group * shape[3];
    Expectation expectation(with_marked_queries(problem, run % group, group, first),
                            /*digits50_work=*/0);
    const Execution execution = execute(implementation, expectation.problem());
    if (!execution.done() || !execution.outputs.contains("grad.v")) {
      break;
    }
    const auto& allowance = expectation.allowances(contract).outputs.at("grad.v");
    const std::vector<double> got = execution.outputs.at("grad.v").values();
    const std::vector<double> expected = expectation.outputs().at("grad.v").values();
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      const double share = error_share(got[i], expected[i], slack(allowance, i));
      const int64_t query = first + i % shape[3];
      if (share > 1 && query < shape[2] && std::isfinite(got[i])) {
        const Shape at = unravel(i, problem.input("v").shape());
        const Shape row = {at[0], at[1] * group + run % group, query};
        const auto hidden_by =
            expected[i] == 0 ? suite.hidden_by(problem, row, at[2]) : std::nullopt;
        const WrongWeight wrong{row, at[2], got[i], expected[i], share, hidden_by};
        worst = !worst || wrong.rank() > worst->rank() ? wrong : worst;
      }
    }
  }
  return worst;
}

}  // namespace

bool can_mark_keys(const Problem& problem) {
  return suite_for(problem.variant->name).hidden_by != nullptr && !problem.given.is_set(kValueDim);
}

Problem with_marked_keys(const Problem& problem, int64_t first) {
  Case marked = problem.forward().to_case();
  const Tensor& v = problem.input("v");
  const Tensor marks = Tensor::zeros(v.dtype(), {v.dim(-2), v.dim(-1)});
  for (int64_t key = first; key < std::min(first + v.dim(-1), v.dim(-2)); ++key) {
    marks.set({key, key - first}, 1);
  }
  marked.inputs["v"] = marks.broadcast_to(v.shape());
  use_unit_scales(marked, "v");
  if (const std::vector<TensorSchema> states = problem.variant->carried(); !states.empty()) {
    marked.inputs.erase(states[0].feeds);
  }
  return validate(marked);
}

std::optional<std::string> read_out_weights(const Problem& problem,
                                            const Implementation& implementation,
                                            const Contract& contract, const Limits& limits) {
  // One-hot values would say nothing of what is read from outside the plain problem.
  const auto row = worst_presented_row(problem, implementation, contract);
  const PresentationSuite* suite = presentation_suite_of(problem);
  if (auto stray =
          row ? suite->find_stray_read(problem, *row, implementation, contract) : std::nullopt) {
    return stray;
  }
  if (const auto worst = worst_weight(problem, implementation, contract, limits)) {
    return describe(*worst, problem);
  }
  if (row) {
    return place_alone(problem, row);
  }
  const auto worst = worst_backward_weight(problem, implementation, contract);
  return worst ? std::optional("in the backward pass, " + describe(*worst, problem)) : std::nullopt;
}

std::optional<Shape> locate_wrong_weight(const Problem& problem,
                                         const Implementation& implementation,
                                         const Contract& contract, const Limits& limits) {
  const auto worst = worst_weight(problem, implementation, contract, limits);
  return worst ? std::optional(Shape{worst->row[0], worst->row[1], worst->row[2], worst->key})
               : std::nullopt;
}

// Giving key j the extra weight w turns a row o into o + w·(v_j − o), with w < 0 if it is dropped.
// A sigmoid weight, or one that dropout keeps, takes nothing from the others: the row is o + w·v_j.
std::optional<std::string> infer_wrong_key(const Witness& witness, const Contract& contract) {
  // With fewer channels, some key fits by chance.
  constexpr int64_t kLeastChannels = 4;
  const Problem& problem = witness.problem;
  const Suite& suite = suite_for(problem.variant->name);
  if (suite.hidden_by == nullptr || problem.dim("Dv") < kLeastChannels) {
    return std::nullopt;
  }
  const JudgedResult judged_result(witness);
  Expectation& judged = judged_result.expectation();
  const OutputScore score = judged_result.under(contract).scores.front();
  if (score.over_budget == 0) {
    return std::nullopt;
  }
  const Shape& row = score.worst_index;
  Shape local = row;
  local.back() = 0;
  int64_t start = 0;
  const TensorSpec& spec = judged.problem().output_specs[0];
  for (size_t axis = 0; axis < local.size(); ++axis) {
    start = start * spec.shape[axis] + local[axis] - judged.problem().origin(spec.axes[axis]).first;
  }
  const int64_t width = problem.dim("Dv");
  const std::vector<double> right = judged.outputs()
                                        .at("out")
                                        .reshape({element_count(spec.shape)})
                                        .slice(0, start, start + width)
                                        .values();
  const double* budget = &judged.allowances(contract).outputs.at("out").budget[start];
  const std::vector<double> got =
      witness.outputs.at("out").select(0, row[0]).select(0, row[1]).select(0, row[2]).values();
  const Tensor& values = problem.input("v");
  const int64_t group = problem.output_specs[0].shape[1] / values.dim(1);
  const std::vector<double> v = values.select(0, row[0]).select(0, row[1] / group).values();

  const bool is_apart = has_sigmoid_weights(problem.params) || dropout_rate(problem.params) > 0;
  const std::vector<double> lost = is_apart ? std::vector<double>(width) : right;
  std::vector<std::pair<int64_t, double>> fits;
  for (int64_t key = 0; key < values.dim(2); ++key) {
    double along = 0;
    double length = 0;
    for (int64_t c = 0; c < width; ++c) {
      const double direction = v[key * width + c] - lost[c];
      along += direction * (got[c] - right[c]);
      length += direction * direction;
    }
    const double weight = along / length;
    bool fits_all = std::isfinite(weight);
    for (int64_t c = 0; c < width && fits_all; ++c) {
      const double moved = right[c] + weight * (v[key * width + c] - lost[c]);
      // The row has other weights now, and the fit has errors of its own.
      fits_all =
          std::abs(got[c] - moved) <= 2 * budget[c] + format_of(problem.storage).unit * 4 *
                                                          std::abs(weight * v[key * width + c]);
    }
    if (fits_all) {
      fits.emplace_back(key, weight);
    }
  }
  if (fits.size() != 1) {
    return std::nullopt;
  }
  const auto [key, weight] = fits[0];
  if (const auto hidden_by = suite.hidden_by(problem, row, key)) {
    return describe({row, key, weight, 0, 0, hidden_by}, problem);
  }
  return fmt::format(
      "query {} (batch item {}, head {}) gives too {} weight to key {}, and is otherwise right{}",
      row[2], row[0], row[1], weight < 0 ? "little" : "much", key, place_of(problem, row, key));
}

std::optional<std::string> locate_worst_row(const Witness& witness, const Contract& contract) {
  return witness.problem.example
             ? place_alone(witness.problem, worst_row(JudgedResult(witness).under(contract)))
             : std::nullopt;
}

}  // namespace attncheck
