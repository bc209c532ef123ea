// How much a chunkwise kernel of the delta rule rounds at each token, and when it rounds alike.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "reference/budgets/error_model.h"

namespace attncheck::reference::delta {

// A chunk ends at each token with probability 1/64, which stands for chunks of 16 to 128 tokens.
inline constexpr double kMeanChunk = 64;
// Also the longest run of log-decays that a kernel may sum before it takes differences.
inline constexpr int64_t kLongestChunk = 128;
// What a sum over the longest chunk keeps of itself at each token.
inline constexpr double kKeptInChunk = 1 - 1.0 / kLongestChunk;
// A truncation loses a third of a unit on average, and about six operands lie in a row between a
// value and an output.
inline constexpr double kUnitsOfLean = 2;

// Variances of relative errors, by where they arise.
struct Noise {
  Noise(const Problem& problem, const ErrorModel& model) {
    const double terms =
        static_cast<double>(problem.dim("D")) + std::min<double>(problem.dim("L"), kMeanChunk);
    const double step = rounding_variance(model.unit(Role::intermediate));
    const double plain = summation_variance(terms + kFew, model.u) + step;
    operand_unit = model.format(Role::operand).unit;
    operand = rounding_variance(model.unit(Role::operand)) + plain;
    summand = rounding_variance(model.unit(Role::summand)) + plain;
    query = rounding_variance(model.unit(Role::query));
    lean = model.format(Role::operand).truncates ? square(kUnitsOfLean * model.unit(Role::operand))
                                                 : 0;
    per_step = model.a + model.unit(Role::state) + model.unit(Role::intermediate);
  }

  // A row of q or k that was normalized is a computed operand. Its factor has the error of a sum of
  // `width` squares, halved by the root, and of about two more steps. Squares that underflow count
  // against the least sum of any row.
  void add_normalization(const ErrorModel& model, int64_t width, double least_sum) {
    const auto terms = static_cast<double>(width);
    const double underflow = one_underflow(model.format(Role::intermediate)) / least_sum;
    const double factor =
        (summation_variance(terms + kFew, model.u) + terms * square(underflow)) / 4 +
        2 * rounding_variance(model.unit(Role::intermediate));
    const double normalized = rounding_variance(model.unit(Role::operand)) + factor;
    operand += normalized;
    summand += normalized;
    // Two more operands lie in a row with the six.
    lean *= square(8.0 / 6);
  }

  double operand;
  double summand;
  double query;
  double lean;          // of a whole result, from operands that are truncated
  double operand_unit;  // not a variance
  double per_step;      // not a variance: the largest relative error of the state in one step
};

// How many earlier tokens had a token's key and beta. They round as it does, in the entries of a
// chunk's inverse and in the state, so their errors add up in step.
struct Repeats {
  double recent = 0;  // within about a chunk
  double ever = 0;
  int64_t last = 0;  // the token that was counted last
};

class RepeatCounter {
 public:
  // Tokens have to come in order.
  const Repeats& count(int64_t t, std::vector<double> key, double beta) {
    key.push_back(beta);
    const auto [entry, is_new] = seen_.try_emplace(std::move(key));
    Repeats& repeats = entry->second;
    if (!is_new) {
      const double kept = std::pow(kKeptInChunk, t - repeats.last);
      repeats.recent = std::min((repeats.recent + 1) * kept, kMeanChunk);
      repeats.ever += 1;
    }
    repeats.last = t;
    return repeats;
  }

 private:
  std::map<std::vector<double>, Repeats> seen_;  // by key and beta
};

}  // namespace attncheck::reference::delta
