// A result in the host's memory, against the CPU oracle.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "core/element_runs.h"
#include "core/vector_loops.h"
#include "judge/impossible.h"
#include "judge/measurer.h"
#include "judge/part.h"

namespace attncheck {

class HostMeasurer final : public Measurer {
 public:
  HostMeasurer(Expectation& expectation, const TensorMap& got, const std::optional<Range>& rows)
      : expectation_(expectation), rows_(rows) {
    for (const auto& [name, tensor] : got) {
      got_[name] = tensor.values();
    }
  }

  const Problem& problem() const override { return expectation_.problem(); }
  bool has(const std::string& output) const override { return got_.contains(output); }

  std::optional<std::string> out_of_range(const Contract& contract) override {
    return expectation_.allowances(contract).out_of_range;
  }

  ScoredOutput score(const TensorSpec& output, const Contract& contract) override {
    const Tensor& expected = expectation_.outputs().at(output.name);
    return score_output(
        output, got_.at(output.name),
        {reinterpret_cast<const double*>(expected.data()), static_cast<size_t>(expected.size())},
        expectation_.allowances(contract).outputs.at(output.name),
        contract.for_storage(problem().storage), row_filter(problem(), output, rows_));
  }

  Independence independence(const TensorSpec& output, const Contract& contract) override {
    return independence_of(expectation_, output, contract);
  }

  bool fails_as_impossible(const Contract& contract, Judgement& judgement) override {
    return attncheck::fails_as_impossible(expectation_, contract, got_.at("out"), rows_, judgement);
  }

  std::vector<ScaleDrift> scale_drifts(const Contract& contract) override {
    return find_scale_drifts(expectation_, got_.at("out"), contract);
  }

  std::optional<CommonFactor> common_factor(const TensorSpec& output,
                                            const Contract& contract) override {
    return find_common_factor(expectation_, output, got_.at(output.name), contract, rows_);
  }

  std::optional<DeltaDrift> delta_drift(const Contract& contract) override {
    return find_delta_drift(expectation_, got_.at("grad.q"), got_.at("grad.v"), contract);
  }

  std::vector<bool> repeated_queries() override { return attncheck::repeated_queries(problem()); }

  std::optional<Repeats> repeats(const TensorSpec& output, const Contract& contract) override {
    return find_repeats(problem(), output, contract.for_storage(problem().storage));
  }

  double largest_in(const std::string& tensor) override {
    return has(tensor) ? largest_finite(got_.at(tensor)) : largest_finite(problem().input(tensor));
  }

  bool is_all_nan(const std::string& output) override {
    const std::vector<double>& values = got_.at(output);
    return !values.empty() && std::ranges::all_of(values, [](double x) { return std::isnan(x); });
  }

 private:
  Expectation& expectation_;
  std::optional<Range> rows_;
  std::map<std::string, std::vector<double>> got_;
};

}  // namespace attncheck
