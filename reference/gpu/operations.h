// The arguments of each kernel of the GPU oracle. The kernels are in kernels/.
#pragma once

#include <cstdint>
#include <variant>

#include "reference/budgets/softmax_pair.h"
#include "reference/budgets/softmax_row.h"
#include "reference/gpu/tally.h"
#include "reference/gpu/views.h"

namespace attncheck::reference::gpu {

inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 256;

inline int64_t blocks_for_threads(int64_t threads) {
  return parts_of(threads, kBlockThreads);
}

inline int64_t blocks_for_warps(int64_t warps) {
  return blocks_for_threads(warps * kWarp);
}

// `out`, `lse`, and the gradients of q, k, v, bias, sinks and slopes.
inline constexpr int kMostOutputs = 8;

// What a sweep has come across. Each is a maximum, and starts at 0.
struct Findings {
  // The sizes that these roles, and the outputs, have to hold.
  double score;
  double accumulator;
  double values;
  double operand;
  double intermediate;
  double outputs[kMostOutputs];
  // Flags.
  double nan_bias;
  double free_row_sends_gradient;
  double tied_top;  // so that another order of summing may choose another top key
};

// Under empty_rows=any.
struct EmptyRows {
  bool are_free;
  bool sink_fills;  // a row with a sink is not empty
  double budget;

  ATTNCHECK_HOST_DEVICE bool frees(double keys, const RowLevels& row) const {
    return are_free && keys == 0 && !(sink_fills && row.has_sink());
  }
};

struct Extent {
  double largest;   // or NaN
  double faintest;  // 1 over the least size that is not 0
};

// The extent of each head of a tensor.
struct Survey {
  static constexpr int kRowsPerWarp = 32;

  Elements tensor;
  Span<int64_t> rows;  // that count in each batch item. Absent for all.
  Span<Extent> extents;

  ATTNCHECK_HOST_DEVICE int64_t runs() const { return parts_of(tensor.axes.rows(), kRowsPerWarp); }
  int64_t blocks() const { return blocks_for_warps(tensor.axes.heads() * runs()); }
};

// Equal rows get equal hashes.
struct HashRows {
  Elements tensor;
  Span<uint64_t> hashes;

  int64_t blocks() const { return blocks_for_threads(hashes.size); }
};

enum class By { query, key };

// Converts a pass's rows of an input.
struct Pack {
  Pass pass;
  By by;
  Elements from;
  double factor;
  Moments to;
  Span<double> row_sizes;  // may be absent

  ATTNCHECK_HOST_DEVICE int64_t rows() const {
    return by == By::key ? pass.all_keys() : pass.all_rows();
  }
  int64_t blocks() const { return blocks_for_warps(rows()); }
};

// One bit for each pair.
struct MarkVisible {
  Pass pass;
  Masking masking;
  Span<uint32_t> visible;
  Span<Findings> findings;

  int64_t blocks() const { return blocks_for_threads(pass.all_rows() * pass.words()); }
};

// The largest size in each channel, among the values of each word's keys.
struct FindPeaks {
  Pass pass;
  int64_t channels;
  Span<double> values;
  Span<double> peaks;

  ATTNCHECK_HOST_DEVICE int64_t words() const { return parts_of(pass.keys, kKeysPerWord); }
  int64_t blocks() const { return blocks_for_threads(pass.heads.size * words() * channels); }
};

enum class SumOver {
  channels,  // pairs = by query · by key
  keys,      // by query = pairs · by key
  queries,   // by key += pairs · by query
};

// Several matrix products of one shape, for each head of a pass.
template <class T>
struct Multiply {
  static constexpr int kMostTerms = 6;

  struct Term {
    Span<T> left;
    Span<T> right;
    Span<T> sums;
  };

  Pass pass;
  SumOver over;
  int64_t channels;
  int term_count = 0;
  Term terms[kMostTerms] = {};

  // Of the sums of one head.
  ATTNCHECK_HOST_DEVICE int64_t tiles_down() const {
    return parts_of(over == SumOver::queries ? pass.keys : pass.rows, kTile);
  }
  ATTNCHECK_HOST_DEVICE int64_t tiles_across() const {
    return parts_of(over == SumOver::channels ? pass.pitch : channels, kTile);
  }
  int64_t blocks() const { return term_count * pass.heads.size * tiles_down() * tiles_across(); }
};

// The products of a pass's queries and keys, and all else that makes scores of them.
struct Scores {
  Pass pass;
  Masking masking;
  Span<uint32_t> visible;
  Span<double> key_sizes;
  Moments raw;
};

// In f32, the factors of |v| and v² are multiplied by this, so that their products stay normal.
inline constexpr double kNarrowLift = 0x1p40;

// Replaces the raw scores by the weights, their errors and their variances, and works out `lse`.
struct Weigh {
  Scores scores;
  ForwardModel model;
  EmptyRows empty_rows;
  Numbers weights;       // the same weights again, as a bound
  Span<OutTerms> terms;  // absent if `out` is not wanted
  Output lse;            // may be absent
  Span<Findings> findings;

  int64_t blocks() const { return blocks_for_warps(scores.pass.all_rows()); }
};

// Arrays of one shape, for the four parts of an ElementAnswer.
struct Sums {
  Numbers values;
  Numbers errors;
  Numbers variances;
  Numbers sizes;
};

struct FinishOut {
  Pass pass;
  ForwardModel model;
  EmptyRows empty_rows;
  Span<OutTerms> terms;
  Span<uint32_t> visible;
  Span<double> values;
  Span<double> peaks;
  Sums sums;
  Output out;
  Span<Findings> findings;

  int64_t blocks() const { return blocks_for_threads(pass.all_rows() * out.axes.width()); }
};

// By pair, what the last products of the backward pass take. See PairGradient.
struct GradientFactors {
  Sums p;  // its sizes are its values
  Sums dt;
  Numbers by_delta;
  Numbers errors_beside_delta;
  Numbers variances_beside_delta;
};

// The factors may lie where the raw scores and dp do. Also sums the gradients of the options.
struct Differentiate {
  Scores scores;
  PairModel model;
  EmptyRows empty_rows;
  double queries;  // that read one key head
  Moments dp;
  Span<double> grad_out;
  Output out;
  GradientFactors factors;
  Span<Spread> deltas;
  // Each may be absent.
  Output grad_bias;
  Output grad_slopes;
  Output grad_sinks;
  Span<Findings> findings;

  int64_t blocks() const { return blocks_for_warps(scores.pass.all_rows()); }
};

// The gradient of q, k or v.
struct FinishGradient {
  Pass pass;
  By by;
  Sums sums;
  LastSum last_sum;
  Output gradient;
  Span<Findings> findings;
  // For q.
  double scale = 0;
  Span<double> mean_keys = {};
  Span<Spread> deltas = {};

  ATTNCHECK_HOST_DEVICE int64_t elements() const {
    return (by == By::key ? pass.all_keys() : pass.all_rows()) * gradient.axes.width();
  }
  int64_t blocks() const { return blocks_for_threads(elements()); }
};

// The gradient of an option, whose sums are in its answers.
struct FinishOption {
  LastSum last_sum;
  Output gradient;
  Span<Findings> findings;

  int64_t blocks() const { return blocks_for_threads(gradient.answers.size); }
};

// One output of a kernel, and its answers in row-major order.
struct Judged {
  Elements got;
  Span<ElementAnswer> answers;
};

// A tally for each row, and one for each run of rows in a head.
struct TallyRows {
  Judged judged;
  ValueSteps steps;
  ShareEdges edges;
  int64_t rows_per_run;
  Span<RowTally> rows;
  Span<Tally> runs;

  int64_t blocks() const { return blocks_for_warps(runs.size); }
};

// [heads, runs of rows, channels]
struct SumChannels {
  static constexpr int kRowsPerRun = 1024;

  Judged judged;
  Span<ChannelSums> sums;

  int64_t blocks() const { return blocks_for_threads(sums.size); }
};

// The errors of the last rows of each head of `out`, against their slopes by the scale.
struct FitScale {
  Judged judged;
  ValueSteps steps;
  int64_t rows;
  Span<ElementAnswer> nudged;  // of those rows. Absent for slopes of 0.
  double nudge;
  Span<RowFit> fits;

  int64_t blocks() const { return blocks_for_warps(fits.size); }
};

// The errors of each row of grad.q, against their slopes by a factor on δ.
struct FitDelta {
  Judged judged;
  Elements grad_out;
  Span<ElementAnswer> out;
  Span<ElementAnswer> mean_keys;  // absent for slopes of 0
  double scale;
  Span<RowFit> fits;

  int64_t blocks() const { return blocks_for_warps(fits.size); }
};

// Looks for an element of `out` past the range of its values, as reference/possible.h does.
struct FindImpossible {
  Pass pass;
  Masking masking;
  SoftmaxUnits units;
  bool may_overflow;
  Elements values;
  Elements got;
  Output out;
  Output lse;
  Span<double> from_end;  // of the first one, counting from 1

  int64_t blocks() const { return blocks_for_threads(pass.all_rows() * out.axes.width()); }
};

struct WidestGap {
  double share;
  double difference;
};

struct MeasureGap {
  Judged first;
  Judged second;
  Span<WidestGap> gap;

  int64_t blocks() const { return blocks_for_threads(first.answers.size); }
};

using Operation =
    std::variant<Survey, HashRows, Pack, MarkVisible, FindPeaks, Multiply<double>, Multiply<float>,
                 Weigh, FinishOut, Differentiate, FinishGradient, FinishOption, TallyRows,
                 SumChannels, FitScale, FitDelta, FindImpossible, MeasureGap>;

}  // namespace attncheck::reference::gpu
