#include "judge/common_factor.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "judge/repeats.h"
#include "reference/budgets/error_model.h"

namespace attncheck {
namespace {

using reference::square;

// Independent errors of so many rows line up as closely as is asked below with a chance of 10⁻⁹.
constexpr double kLeastRowsForFactor = 32;
constexpr double kLeastShareOfFactor = 0.75;

// Values that are this many expected errors in size do not underflow.
constexpr double kLeastSignal = 8;

// A weight, an operand and the output may each be rounded alike in all rows.
constexpr double kRoundingsOfFactor = 3;

// Rows may share their roundings in ways that no count foresees, but then they do so in every
// channel. So a channel must lie this many times further out than seven in eight of its peers.
constexpr double kLeadOverChannels = 10;
constexpr size_t kLeastChannels = 16;

// Sums over a group, of right values and of errors, both in units of the expected error.
struct FactorFit {
  double count = 0;
  double values = 0;  // squared
  double errors = 0;  // squared
  double along = 0;   // their products

  double slope() const { return along / values; }
  // The size of the fitted error.
  double effect() const { return along / std::sqrt(values * count); }
  bool has_signal() const { return count > 0 && values > square(kLeastSignal) * count; }
  void add(const FactorFit& other) {
    count += other.count;
    values += other.values;
    errors += other.errors;
    along += other.along;
  }
};

// Of one channel in one head. An error that all its rows share, such as a rounded value's, says
// nothing of a factor, so the fit is to how the rows differ.
FactorFit centered_fit(const reference::ChannelSums& sums) {
  const reference::RowFit& raw = sums.fit;
  if (raw.count < 2 || !std::isnormal(sums.weights)) {
    return {};
  }
  const double mean_value = sums.values / sums.weights;
  return {raw.count - 1, raw.slopes - mean_value * sums.values,
          raw.errors - sums.errors / sums.weights * sums.errors,
          raw.along - mean_value * sums.errors};
}

double quantile_of(std::vector<double> values, double share) {
  const auto rank = static_cast<int64_t>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, values.begin() + rank);
  return values[rank];
}

// The channels of one head, or of several together.
struct HeadFits {
  Place place;
  std::vector<FactorFit> channels;

  void add(const HeadFits& other) {
    for (size_t c = 0; c < channels.size(); ++c) {
      channels[c].add(other.channels[c]);
    }
  }
};

// The output is [B, heads, rows, channels].
class FactorFinder {
 public:
  FactorFinder(const TensorSpec& output, const Precision& precision,
               const ChannelsOfHead& channels_of)
      : spec_(output),
        channels_of_(channels_of),
        allowed_(kRoundingsOfFactor * precision[Role::operand].unit) {}

  // The widest place comes first: all heads, then one head, then one head of one batch item.
  std::optional<CommonFactor> run(bool fits_heads) const {
    const int64_t heads = spec_.shape[1];
    const HeadFits empty = {whole_of(spec_), std::vector<FactorFit>(spec_.shape[3])};
    HeadFits all = empty;
    std::optional<CommonFactor> in_a_head;
    std::optional<CommonFactor> in_an_item;
    for (int64_t h = 0; h < heads; ++h) {
      HeadFits head = empty;
      head.place[1] = {{h, h + 1}};
      for (int64_t b = 0; b < spec_.shape[0]; ++b) {
        HeadFits item = {head.place, fit_channels(b * heads + h)};
        item.place[0] = {{b, b + 1}};
        in_an_item = in_an_item ? in_an_item : factor_in(item, fits_heads);
        head.add(item);
      }
      in_a_head = in_a_head ? in_a_head : factor_in(head, fits_heads);
      all.add(head);
    }
    if (const auto everywhere = factor_in(all, fits_heads)) {
      return everywhere;
    }
    return in_a_head ? in_a_head : in_an_item;
  }

 private:
  std::vector<FactorFit> fit_channels(int64_t head) const {
    std::vector<FactorFit> fits(spec_.shape[3]);
    std::ranges::transform(channels_of_(head), fits.begin(), centered_fit);
    return fits;
  }

  std::optional<CommonFactor> factor_in(const HeadFits& fits, bool fits_heads) const {
    if (const auto found = odd_channel(fits.channels, fits.place)) {
      return found;
    }
    FactorFit all;
    for (const FactorFit& channel : fits.channels) {
      all.add(channel);
    }
    // All errors of a row may come from one rounding, so each row counts once.
    if (fits_heads && is_a_factor(all, all.count / static_cast<double>(spec_.shape[3]))) {
      return CommonFactor{fits.place, 1 + all.slope(), allowed_};
    }
    return std::nullopt;
  }

  bool is_a_factor(const FactorFit& fit, double rows) const {
    return rows >= kLeastRowsForFactor && fit.has_signal() && std::abs(fit.slope()) > allowed_ &&
           std::abs(fit.effect()) > 1 && fit.slope() * fit.along > kLeastShareOfFactor * fit.errors;
  }

  std::optional<CommonFactor> odd_channel(const std::vector<FactorFit>& channels,
                                          Place place) const {
    std::vector<double> effects;
    for (const FactorFit& channel : channels) {
      if (channel.has_signal()) {
        effects.push_back(channel.effect());
      }
    }
    if (effects.size() < kLeastChannels) {
      return std::nullopt;
    }
    // Truncation shrinks all channels alike.
    const double usual = quantile_of(effects, 0.5);
    std::ranges::transform(effects, effects.begin(), [&](double x) { return std::abs(x - usual); });
    const double reach = kLeadOverChannels * quantile_of(effects, 0.875);
    for (int64_t c = 0; c < std::ssize(channels); ++c) {
      const FactorFit& fit = channels[c];
      if (is_a_factor(fit, fit.count) && std::abs(fit.effect() - usual) > reach) {
        place[3] = {{c, c + 1}};
        return CommonFactor{place, 1 + fit.slope(), allowed_};
      }
    }
    return std::nullopt;
  }

  const TensorSpec& spec_;
  const ChannelsOfHead& channels_of_;
  double allowed_;
};

}  // namespace

bool rounding_may_scale(const Precision& precision) {
  const auto is_narrow = [&](Role role) {
    return precision[role].unit > precision[Role::accumulator].unit;
  };
  return precision.flushes_f16 || precision.quantization.may_scale() || is_narrow(Role::state) ||
         is_narrow(Role::values) || is_narrow(Role::score) || is_narrow(Role::intermediate);
}

std::optional<CommonFactor> fit_common_factor(const Problem& problem, const TensorSpec& output,
                                              const Contract& contract,
                                              const ChannelsOfHead& channels_of) {
  if (!problem.variant->has_layout() || output.shape.size() != 4 ||
      static_cast<double>(output.shape[2]) < kLeastRowsForFactor) {
    return std::nullopt;
  }
  const FactorFinder finder(output, contract.for_storage(problem.storage), channels_of);
  // In a softmax, one rounding of the top key's score can scale a whole head.
  return finder.run(/*fits_heads=*/output.name == "out" && row_dim(problem) == "L");
}

std::optional<CommonFactor> find_common_factor(reference::Expectation& expectation,
                                               const TensorSpec& output,
                                               std::span<const double> got,
                                               const Contract& contract,
                                               const std::optional<Range>& rows) {
  const Problem& problem = expectation.problem();
  if (got.empty() || expectation.budget_kind() == "ensemble") {
    return std::nullopt;
  }
  const auto channels_of = [&](int64_t head) {
    const auto& sigma = expectation.allowances(contract).outputs.at(output.name).sigma;
    const Tensor& answers = expectation.outputs().at(output.name);
    const auto* expected = reinterpret_cast<const double*>(answers.data());
    const auto filter = row_filter(problem, output, rows);
    const Range judged = filter ? filter->range : Range{0, output.shape[2]};
    const int64_t width = output.shape[3];
    std::vector<reference::ChannelSums> sums(width);
    for (int64_t row = judged.begin; row < judged.end; ++row) {
      const int64_t first = (head * output.shape[2] + row) * width;
      for (int64_t i = first; i < first + width; ++i) {
        sums[i - first].add(got[i], expected[i], sigma[i]);
      }
    }
    return sums;
  };
  const auto found = fit_common_factor(problem, output, contract, channels_of);
  const bool may_round_alike =
      found && find_repeats(problem, output, contract.for_storage(problem.storage));
  return may_round_alike ? std::nullopt : found;
}

}  // namespace attncheck
