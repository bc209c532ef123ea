// A kernel's result on the device, and the sums over its elements that the judge needs. What comes
// back has an entry for each row, channel or head at most.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "reference/gpu/oracle.h"

namespace attncheck::reference::gpu {

// An output is a list of heads, each a matrix of its last two axes.
struct Tallies {
  std::vector<Tally> heads;
  std::vector<RowTally> rows;
  std::vector<ChannelSums> channels;  // [heads, channels]

  Tally whole() const;
};

class Measurement {
 public:
  // Uploads those of the outputs that are not on the device.
  Measurement(Oracle& oracle, const TensorMap& outputs);

  // For the host.
  std::vector<double> fetch_row(const std::string& output, int64_t head, int64_t row) const;

  Tallies tally(const std::string& output, const Contract& contract, const ShareEdges& edges) const;

  // The first element of `out` that seems to be past the range of its values.
  std::optional<Shape> find_impossible(const Contract& contract) const;

  // [B, Hq, rows], for the last rows of `out`. `nudged` has just those, with a scale that is larger
  // by a share of `nudge`. Without it, the slopes are 0.
  std::vector<RowFit> fit_scale(const Contract& contract, int64_t rows,
                                const std::optional<Problem>& nudged, double nudge) const;
  // For each row of grad.q. The `out` of `on_keys` is the mean key. Without it, the slopes are 0.
  std::vector<RowFit> fit_delta(const Contract& contract,
                                const std::optional<Problem>& on_keys) const;

  // From another result of the same oracle's problem, as a share of both budgets.
  WidestGap gap(const std::string& output, const Contract& contract, const Measurement& other,
                const Contract& other_contract) const;

  // For each row of q, whether an earlier row of its head is the same.
  std::vector<bool> repeated_queries() const;

 private:
  Device& device() const { return *oracle_.solver().venue().device; }
  Judged judged(const std::string& output, const Answers& answers) const;

  Oracle& oracle_;
  Mirrors mirrors_;
  TensorMap outputs_;
};

}  // namespace attncheck::reference::gpu
