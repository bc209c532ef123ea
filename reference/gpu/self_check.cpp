#include "reference/gpu/self_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "core/hash.h"
#include "reference/error_sums.h"
#include "reference/expectation.h"
#include "reference/fast/panel.h"

namespace attncheck::reference::gpu {
namespace {

// Of a budget: what it sets aside for the oracle's own error.
constexpr double kValueTolerance = 0x1p-10;
// Of a bound. Either oracle may sum those in f32, to 2^-13, and the CPU's may leave out small
// terms.
constexpr double kBoundTolerance = 0x1p-7;
// Where two keys tie for the top score, the oracles may build equally true bounds on either.
constexpr double kToleranceWithTies = 0.5;
// Of the head's largest value. Sums in f32 raise the faintest weights to at most 2^-48.
constexpr double kFaintShare = 0x1p-28;

// Whole panels, since the CPU's budgets under ALiBi depend on where a panel ends.
struct Sample {
  const Sequence& sequence;
  int64_t b;
  int64_t h;
  Range rows;  // in the sequence

  int64_t group() const {
    return sequence.problem.origin("Hq").whole / sequence.problem.dim("Hkv");
  }
  int64_t key_head() const { return (sequence.problem.origin("Hq").first + h) / group(); }
};

Sample sample_at(const Sequence& sequence, int64_t b, int64_t h, int64_t row) {
  const int64_t first = row / fast::kPanelWidth * fast::kPanelWidth;
  return {sequence, b, h, {first, std::min(first + fast::kPanelWidth, sequence.queries.size())}};
}

// `row` counts through all sequences.
Sample sample_at(const Solver& solver, int64_t b, int64_t h, int64_t row) {
  const auto holds_row = [&](const Sequence& sequence) { return row < sequence.queries.end; };
  const Sequence& sequence = *std::ranges::find_if(solver.sequences(), holds_row);
  return sample_at(sequence, b, h, row - sequence.queries.begin);
}

// With tensors that the host can read.
Problem problem_of(const Sample& sample, const Mirrors& mirrors) {
  const Origin rows = sample.sequence.problem.origin("Lq");
  Problem cut = slice_problem(sample.sequence.problem, "Lq", sample.rows);
  cut = slice_problem(cut, "B", {sample.b, sample.b + 1});
  cut = slice_problem(cut, "Hq", {sample.h, sample.h + 1});
  cut = slice_problem(cut, "Hkv", {sample.key_head(), sample.key_head() + 1});
  cut.origins = {{"Lq", {rows.first + sample.rows.begin, rows.whole}}};
  for (TensorSpec& spec : cut.output_specs) {
    if (is_gradient(spec.name)) {
      spec.shape = cut.input(differentiated_by(spec.name)).shape();
    }
  }
  for (auto& [name, tensor] : cut.inputs) {
    tensor = mirrors.readable(tensor);
  }
  return cut;
}

[[noreturn]] void disagree(const std::string& what, const Sample& sample, double on_device,
                           double on_cpu) {
  throw std::runtime_error(fmt::format(
      "it disagrees with the CPU oracle on {} in head {}, near row {}: {:.9g} in place of {:.9g}",
      what, sample.h, sample.sequence.queries.begin + sample.rows.begin, on_device, on_cpu));
}

bool is_within(double a, double b, double tolerance) {
  return same_value(a, b) || (std::isfinite(a - b) && std::abs(a - b) <= tolerance);
}

class SampleCheck {
 public:
  SampleCheck(const Solver& solver, const Answers& answers, const Contract& contract,
              const Sample& sample)
      : solver_(solver), answers_(answers), contract_(contract), sample_(sample) {}

  void run(bool ties_keys_to_queries) {
    for (const char* output : {"out", "lse", "grad.q"}) {
      if (answers_.outputs.contains(output)) {
        const int64_t rows = sample_.rows.size();
        compare(output, fetch_rows(output, sample_.h, sample_.rows.begin, rows), answers_);
      }
    }
    if (!cpu_.problem().has_gradients() || cpu_.problem().dim("Lk") == 0) {
      return;
    }
    // The other gradients of the sample are its own sums, so the device works it out by itself.
    const Answers own =
        Solver(cpu_.problem(), venue_on(solver_.venue().device)).solve(answers_.precision);
    for (const auto& [output, span] : own.outputs) {
      compare(output, own.fetch(output, 0, span.size), own);
    }
    if (ties_keys_to_queries) {
      compare_sums("k", "grad.k", "q", "grad.q");
      compare_sums("v", "grad.v", kGradOut, "out");
    }
  }

 private:
  std::vector<ElementAnswer> fetch_rows(const std::string& output, int64_t head, int64_t first,
                                        int64_t count) const {
    const Output share = solver_.share_of(answers_, output, sample_.sequence);
    if (output == "lse") {
      return answers_.fetch(output, share.first + share.axes.offset(0, sample_.b, head, first),
                            count);
    }
    return answers_.fetch(output, share.first + share.axes.offset(sample_.b, head, first, 0),
                          count * share.axes.width());
  }

  double largest_value() const {
    double largest = 0;
    for (const double value : cpu_.problem().input("v").slice(2, 0, keys_).values()) {
      largest = std::max(largest, std::abs(value));
    }
    return largest;
  }

  void compare(const std::string& output, const std::vector<ElementAnswer>& on_device,
               const Answers& source) {
    const Allowance& allowance = cpu_.allowances(contract_).outputs.at(output);
    const std::vector<double> values = cpu_.outputs().at(output).values();
    const DType dtype = cpu_.problem().output_spec(output).dtype;
    const double share = source.has_tied_tops ? kToleranceWithTies : kBoundTolerance;
    const double faint = output == "out" ? kFaintShare * largest_value() : 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const ElementAnswer& own = on_device.at(i);
      const double budget = allowance.budget[i];
      const double noise = std::isnan(budget) ? INFINITY : kValueTolerance * budget;
      const auto require = [&](const char* what, double a, double b, double tolerance) {
        if (!is_within(a, b, tolerance)) {
          disagree(what + output, sample_, a, b);
        }
      };
      require("", own.value, values[i], noise);
      require("the budget of ", own.budget, budget, share * std::max(own.budget, budget) + faint);
      const double magnitude = allowance.magnitude[i];
      require("the size of ", own.magnitude, magnitude, share * magnitude + noise + faint);
      // A value at a power of two has either step, and one near its budget may go ungraded.
      const bool has_one_step = ulp_of(dtype, own.value) == ulp_of(dtype, values[i]);
      if (has_one_step && budget + faint < (1 - share) * magnitude) {
        const double sigma = allowance.sigma[i];
        require("the expected error of ", own.sigma, sigma,
                share * std::max(own.sigma, sigma) + faint);
      }
    }
  }

  struct ChannelTotals {
    std::vector<double> sums;
    std::vector<double> budgets;
  };

  void add_products(const std::string& input, const std::string& output, int64_t head, int64_t rows,
                    ChannelTotals& totals) const {
    const Tensor& whole = sample_.sequence.problem.input(input);
    const Tensor part = whole.select(0, sample_.b).select(0, head).slice(0, 0, rows);
    const std::vector<double> factors = solver_.venue().mirrors.readable(part).values();
    const std::vector<ElementAnswer> answers = fetch_rows(output, head, 0, rows);
    totals.sums.resize(whole.dim(3));
    totals.budgets.resize(whole.dim(3));
    for (size_t i = 0; i < factors.size(); ++i) {
      // An empty row may have a huge budget, but adds nothing.
      const double budget = answers[i].magnitude > 0 ? answers[i].budget : 0;
      totals.sums[i % totals.sums.size()] += factors[i] * answers[i].value;
      totals.budgets[i % totals.sums.size()] += std::abs(factors[i]) * budget;
    }
  }

  // In each channel, Σ k·grad.k = Σ q·grad.q and Σ v·grad.v = Σ grad_out·out.
  void compare_sums(const char* key_input, const char* key_output, const char* query_input,
                    const char* query_output) const {
    // Budgets are at least 2^-24 of their terms, and f64 rounds at 2^-53.
    constexpr double kShareOfBudgets = 0x1p-20;
    ChannelTotals by_key;
    ChannelTotals by_query;
    add_products(key_input, key_output, sample_.key_head(), keys_, by_key);
    for (int64_t member = 0; member < sample_.group(); ++member) {
      add_products(query_input, query_output, sample_.key_head() * sample_.group() + member,
                   sample_.sequence.queries.size(), by_query);
    }
    for (size_t c = 0; c < by_key.sums.size(); ++c) {
      const double tolerance = kShareOfBudgets * (by_key.budgets[c] + by_query.budgets[c]);
      if (!std::isnan(tolerance) && !is_within(by_key.sums[c], by_query.sums[c], tolerance)) {
        disagree(fmt::format("Σ {}·{}", key_input, key_output), sample_, by_key.sums[c],
                 by_query.sums[c]);
      }
    }
  }

  const Solver& solver_;
  const Answers& answers_;
  const Contract& contract_;
  const Sample& sample_;
  Expectation cpu_{problem_of(sample_, solver_.venue().mirrors), /*digits50_work=*/0};
  const Tensor* kv_len_ = cpu_.problem().find("kv_len");
  int64_t keys_ = kv_len_ ? static_cast<int64_t>(kv_len_->at({0})) : cpu_.problem().dim("Lk");
};

}  // namespace

void check_samples(const Solver& solver, const Answers& answers, const Contract& contract) {
  const Problem& problem = solver.problem();
  const int64_t heads = problem.dim("Hq");
  const int64_t length = problem.dim("Lq");
  const auto rows = static_cast<uint64_t>(problem.dim("B") * heads * length);
  const Sample last = sample_at(solver, problem.dim("B") - 1, heads - 1, length - 1);
  const Shape index = unravel(static_cast<int64_t>(mix(problem.dim("Lk"), rows) % rows),
                              {problem.dim("B"), heads, length});
  const Sample drawn = sample_at(solver, index[0], index[1], index[2]);
  SampleCheck(solver, answers, contract, last).run(/*ties_keys_to_queries=*/false);
  SampleCheck(solver, answers, contract, drawn).run(/*ties_keys_to_queries=*/true);
}

void check_around(const Solver& solver, const Answers& answers, const Contract& contract,
                  const std::string& output, const Shape& index) {
  const Problem& problem = solver.problem();
  const TensorSpec& spec = problem.output_spec(output);
  const auto along = [&](const char* dim, int64_t otherwise) {
    const auto axis = spec.axis_of(dim);
    return axis ? index[*axis] : otherwise;
  };
  const int64_t b = along("B", 0);
  const int64_t h = along("Hq", along("Hkv", 0) * (problem.dim("Hq") / problem.dim("Hkv")));
  int64_t row = along("Lq", problem.dim("Lq") - 1);
  for (const Sequence& sequence : solver.sequences()) {
    const int64_t key = spec.axis_of("Hkv") ? along("Lk", 0) : -1;
    if (key >= sequence.keys.begin && key < sequence.keys.end && sequence.queries.size() > 0) {
      row = sequence.queries.end - 1;
    }
  }
  SampleCheck(solver, answers, contract, sample_at(solver, b, h, row))
      .run(/*ties_keys_to_queries=*/is_gradient(output));
}

}  // namespace attncheck::reference::gpu
