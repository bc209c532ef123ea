// A result on a device, against the GPU oracle.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "judge/measurer.h"
#include "reference/gpu/measurement.h"

namespace attncheck {

// Its methods throw as the oracle's do.
class GpuMeasurer final : public Measurer {
 public:
  GpuMeasurer(reference::gpu::Oracle& oracle, const TensorMap& got)
      : oracle_(oracle), got_(got), measurement_(oracle, got) {}

  const Problem& problem() const override { return oracle_.problem(); }
  bool has(const std::string& output) const override { return got_.contains(output); }

  std::optional<std::string> out_of_range(const Contract& contract) override;
  ScoredOutput score(const TensorSpec& output, const Contract& contract) override;
  Independence independence(const TensorSpec& output, const Contract& contract) override;
  bool fails_as_impossible(const Contract& contract, Judgement& judgement) override;
  std::vector<ScaleDrift> scale_drifts(const Contract& contract) override;
  std::optional<CommonFactor> common_factor(const TensorSpec& output,
                                            const Contract& contract) override;
  std::optional<DeltaDrift> delta_drift(const Contract& contract) override;
  std::vector<bool> repeated_queries() override { return known_repeats(); }
  std::optional<Repeats> repeats(const TensorSpec& output, const Contract& contract) override;
  double largest_in(const std::string& tensor) override;
  // The oracle takes only finite inputs, and then a NaN is past its budget.
  bool is_all_nan(const std::string& /*output*/) override { return false; }

  // Samples of them have been checked against the host's own scoring.
  const reference::gpu::Tallies& tallies(const std::string& output, const Contract& contract);

 private:
  struct Known {
    Precision precision;
    std::string output;
    reference::gpu::Tallies tallies;
  };

  const std::vector<bool>& known_repeats();
  Precision precision_of(const Contract& contract) const;
  void check_row(const TensorSpec& output, const Contract& contract,
                 const reference::gpu::Tallies& tallies, int64_t position);

  reference::gpu::Oracle& oracle_;
  const TensorMap& got_;
  reference::gpu::Measurement measurement_;
  std::list<Known> known_;
  std::vector<bool> repeated_queries_;
};

}  // namespace attncheck
