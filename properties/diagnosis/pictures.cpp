#include "properties/diagnosis/pictures.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/parallel.h"
#include "judge/score.h"
#include "properties/checks/execution.h"
#include "properties/diagnosis/diagnosis.h"
#include "properties/presentations/presentation_suite.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

// So many elements are worth a thread.
constexpr int64_t kRun = 1 << 16;

// Cells on a side: large enough to see, and a failure adds under 50 kB to a report.
constexpr int64_t kMapSide = 44;
constexpr int64_t kPatternSide = 24;

// Four digits keep the report short. Rounding must not bring an error inside its budget.
double shortened(double value) {
  const double rounded = std::strtod(fmt::format("{:.4g}", value).c_str(), nullptr);
  return value > 1 && rounded == 1 ? 1.001 : rounded;
}

// Error over budget for each element of an output, on the rows that are judged.
struct Shares {
  Tensor values;
  Shape first;  // the index of its first element in the whole output
};

Shares shares_of(Expectation& judged, const std::string& output, const Tensor& got,
                 const Contract& contract, const std::optional<Range>& rows) {
  const Problem& problem = judged.problem();
  const TensorSpec& spec = problem.output_spec(output);
  const reference::Allowance& allowance = judged.allowances(contract).outputs.at(output);
  const auto* expected = reinterpret_cast<const double*>(judged.outputs().at(output).data());
  Shares shares{Tensor::zeros(DType::f64, spec.shape)};
  auto* values = reinterpret_cast<double*>(shares.values.data());
  got.read_into(values);
  parallel_for(got.size() / kRun + 1, [&](int64_t run) {
    for (int64_t i = run * kRun, end = std::min(i + kRun, got.size()); i < end; ++i) {
      const double value = values[i];
      values[i] = error_share(value, expected[i], allowance.budget[i]);
      const auto other = allowance.other_branches.find(i);
      if (other != allowance.other_branches.end()) {
        values[i] =
            std::min(values[i], error_share(value, other->second.value, other->second.budget));
      }
    }
  });
  for (const std::string& axis : spec.axes) {
    shares.first.push_back(problem.first_along(axis));
  }
  if (const auto filter = row_filter(problem, spec, rows)) {
    shares.values = shares.values.slice(filter->axis, filter->range.begin, filter->range.end);
    shares.first[filter->axis] = filter->range.begin;
  }
  return shares;
}

PictureAxis pooled_axis(const std::string& name, int64_t first, int64_t size) {
  const int64_t step = (size + kMapSide - 1) / kMapSide;
  return {name, first, step, (size + step - 1) / step};
}

// The worst error at each place on two axes, over all the others. An axis of -1 stands for none.
Picture error_map(const TensorSpec& spec, const Shares& shares, int down, int across) {
  const auto axis_for = [&](int axis) {
    return axis < 0 ? PictureAxis{"row", 0, 1, 1}
                    : pooled_axis(spec.axes[axis], shares.first[axis], shares.values.dim(axis));
  };
  Picture picture{"Error in " + spec.name, "share", axis_for(down), axis_for(across)};
  picture.values.assign(picture.rows.count, std::vector<double>(picture.columns.count));
  const Shape& shape = shares.values.shape();
  const Shape strides = row_major_strides(shape);
  const std::vector<double> values = shares.values.values();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t row = down < 0 ? 0 : i / strides[down] % shape[down] / picture.rows.step;
    double& cell = picture.values[row][i / strides[across] % shape[across] / picture.columns.step];
    cell = std::max(cell, values[i]);
  }
  for (std::vector<double>& row : picture.values) {
    std::ranges::transform(row, row.begin(), shortened);
  }
  return picture;
}

// Positions against channels, and against the longest of the earlier axes, such as heads.
std::vector<Picture> error_maps(const TensorSpec& spec, const Shares& shares) {
  const int last = shares.values.rank() - 1;
  std::vector<Picture> maps = {error_map(spec, shares, last - 1, last)};
  const Shape& shape = shares.values.shape();
  const auto longest = std::max_element(shape.begin(), shape.begin() + std::max(last - 1, 0));
  if (last >= 2 && *longest > 1) {
    maps.push_back(error_map(spec, shares, last - 1, static_cast<int>(longest - shape.begin())));
  }
  return maps;
}

Range window_around(int64_t centre, int64_t size) {
  const int64_t first =
      std::clamp<int64_t>(centre - kPatternSide / 2, 0, std::max<int64_t>(size - kPatternSide, 0));
  return {first, std::min(first + kPatternSide, size)};
}

// The weights of one head, around a query and a key, read out with one-hot values.
class Patterns {
 public:
  // `place` is a batch item, a head, a query and a key.
  Patterns(const Problem& problem, const Contract& contract, const Shape& place)
      : problem_(problem),
        contract_(contract),
        place_(place),
        queries_(window_around(place[2], problem.input("q").dim(-2))),
        keys_(window_around(place[3], problem.input("v").dim(-2))) {}

  std::vector<Picture> draw(const Implementation* implementation) {
    Picture expected = blank("Expected attention", "weight");
    Picture observed = blank("Observed attention", "weight");
    Picture errors = blank("Error in the weights", "share");
    const Part part{queries_, Range{place_[1], place_[1] + 1}};
    for (int64_t first = keys_.begin; first < keys_.end; first += problem_.dim("Dv")) {
      const Problem marked = with_marked_keys(problem_, first);
      Expectation judged(oracle_part(marked, part), /*digits50_work=*/0);
      const Tensor& right = judged.outputs().at("out");
      append(expected, right.dim(2) == queries_.size() ? right : rows_of(right), first);
      const Execution execution = implementation ? execute(*implementation, marked) : Execution();
      if (!execution.done() || execution.outputs.empty()) {
        implementation = nullptr;
        continue;
      }
      const Tensor& out = execution.outputs.at("out");
      append(observed, rows_of(out.slice(1, place_[1], place_[1] + 1)), first);
      const Tensor got = result_part(judged.problem(), execution.outputs).at("out");
      append(errors, shares_of(judged, "out", got, contract_, queries_).values, first);
    }
    if (implementation == nullptr) {
      expected.title += ". The observed one needs a kernel to run";
      return {expected};
    }
    return {expected, observed, errors};
  }

 private:
  Picture blank(const std::string& title, const std::string& kind) const {
    const Shape& shape = problem_.output_specs[0].shape;
    const std::string where = shape[0] * shape[1] > 1
                                  ? fmt::format(" (batch item {}, head {})", place_[0], place_[1])
                                  : "";
    return {title + where,
            kind,
            {"query", queries_.begin, 1, queries_.size()},
            {"key", keys_.begin, 1, keys_.size()},
            std::vector<std::vector<double>>(queries_.size())};
  }

  Tensor rows_of(const Tensor& head) const { return head.slice(2, queries_.begin, queries_.end); }

  // `head` is [B, 1, queries, Dv], and its channels stand for the keys from `first` on.
  void append(Picture& picture, const Tensor& head, int64_t first) const {
    for (int64_t row = 0; row < queries_.size(); ++row) {
      for (int64_t key = first; key < std::min(first + head.dim(-1), keys_.end); ++key) {
        picture.values[row].push_back(shortened(head.at({place_[0], 0, row, key - first})));
      }
    }
  }

  const Problem& problem_;
  const Contract& contract_;
  Shape place_;
  Range queries_;
  Range keys_;
};

std::vector<Picture> attention_patterns(const Problem& whole, const Contract& contract,
                                        const Source& source, const Shape& worst) {
  if (!can_mark_keys(whole) || whole.input("v").dim(-2) == 0 || source.limits.objection(whole)) {
    return {};
  }
  const int64_t keys = whole.input("v").dim(-2);
  const bool from_end = whole.params.has("align") && whole.params.text("align") == "bottom_right";
  const int64_t own_key = worst[2] + (from_end ? keys - whole.input("q").dim(-2) : 0);
  Shape place = {worst[0], worst[1], worst[2], own_key};
  const bool shows_all = keys <= kPatternSide && whole.input("q").dim(-2) <= kPatternSide;
  if (source.implementation != nullptr && !shows_all) {
    place =
        locate_wrong_weight(whole, *source.implementation, contract, source.limits).value_or(place);
  }
  return Patterns(whole, contract, place).draw(source.implementation);
}

}  // namespace

std::vector<Picture> picture_result(const Problem& whole, Expectation& judged,
                                    const TensorMap& outputs, const Contract& contract,
                                    const Source& source) {
  const Judgement judgement =
      judge(judged, outputs, contract, {Grading::off, /*find_tightest=*/false, source.rows});
  auto score = std::ranges::find_if(judgement.scores,
                                    [](const OutputScore& one) { return one.over_budget > 0; });
  if (score == judgement.scores.end()) {
    score = whole.has_gradients()
                ? std::ranges::max_element(judgement.scores, {}, &OutputScore::grade)
                : judgement.scores.begin();
  }
  if (score->elements == 0 || score->worst_index.empty()) {
    return {};
  }
  const std::string& name = score->output;
  std::vector<Picture> pictures = error_maps(
      whole.output_spec(name), shares_of(judged, name, outputs.at(name), contract, source.rows));
  if (name == "out") {
    // A kernel would have to run the whole of a case that is too big to judge whole.
    Source runnable = source;
    runnable.implementation = judged.problem().origins.empty() ? source.implementation : nullptr;
    const auto patterns = attention_patterns(whole, contract, runnable, score->worst_index);
    pictures.insert(pictures.begin(), patterns.begin(), patterns.end());
    if (const PresentationSuite* presentation = presentation_suite_of(whole)) {
      pictures.insert(pictures.begin(), presentation->picture(whole, score->worst_index));
    }
  }
  return pictures;
}

std::vector<Picture> picture_failure(const Problem& problem, const Implementation& implementation,
                                     const Contract& contract, const Limits& limits) {
  const Execution execution = execute(implementation, problem);
  if (!execution.done()) {
    return {};
  }
  Expectation judged(problem, reference::kDigits50WorkInVerdict);
  return picture_result(problem, judged, execution.outputs, contract,
                        {std::nullopt, &implementation, limits});
}

Histogram count_shares(Expectation& judged, const Tensor& out, const Contract& contract,
                       const std::optional<Range>& rows) {
  const std::vector<double> shares = shares_of(judged, "out", out, contract, rows).values.values();
  std::vector<Histogram> of_runs(shares.size() / kRun + 1);
  parallel_for(std::ssize(of_runs), [&](int64_t run) {
    Histogram histogram;
    for (int64_t i = run * kRun; i < std::min((run + 1) * kRun, std::ssize(shares)); ++i) {
      add_share(histogram, shares[i]);
    }
    of_runs[run] = std::move(histogram);
  });
  Histogram& total = of_runs[0];
  for (size_t run = 1; run < of_runs.size(); ++run) {
    std::ranges::transform(total, of_runs[run], total.begin(), std::plus());
  }
  return total;
}

}  // namespace attncheck
