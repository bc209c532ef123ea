// The sums over keys that the budgets of a quantizing softmax kernel are made of.
#pragma once

#include <array>
#include <vector>

#include "reference/budgets/softmax_model.h"
#include "reference/quantized/operands.h"

namespace attncheck::reference {

// A sum of independent roundings passes this many deviations less than once in 10^11 times.
inline constexpr double kDeviations = 7;

// The samples of quantizing, and then the short accumulator's pull toward 0.
inline constexpr int kScorePatterns = kSamples + 1;

// One query of a panel, which may hold those of several heads.
struct PanelQuery {
  const QueryRows* rows;
  int64_t index;    // among `rows`
  int64_t out_row;  // among all rows of `out`
  std::vector<double> q;
  std::vector<Rounding> roundings;
};

// Over the visible keys. p is a weight, δ bounds what quantizing does to its score, σ is the
// deviation of that, and e = p·expm1(δ). The top key is the first with the highest score.
struct RowSums {
  double keys = 0;
  double top = -INFINITY;   // with the sink
  double total = 0;         // Σ exp(s − top)
  int64_t top_key = -1;     // none if the sink is the highest
  double top_error = 0;     // its e
  double top_spread = 0;    // its p·σ, raised for the curve of exp
  bool top_is_sure = true;  // no rounding can put another score above it
  double sink_weight = 0;
  double of_mean = 0;  // the error of q·mean, which a kernel that smooths k adds back

  double errors = 0;         // Σ e, without the top key
  double likely_errors = 0;  // the same, with δ held to kDeviations·σ
  double rest = 0;           // the most weight that all but the top key can get
  double largest_delta = 0;
  double mean_delta = 0;      // Σ p·δ
  double mean_sigma = 0;      // Σ p·σ
  double mean_variance = 0;   // Σ p·σ²
  double linear_squares = 0;  // Σ (p·σ)²
  double spread_squares = 0;  // the same raised for the curve of exp, without the top key
  std::array<double, kScorePatterns> patterns = {};  // Σ p·η, for each pattern η of score errors

  double weight_errors = 0;   // Σ of the bounds on the weights' own roundings
  double rounded_share = 0;   // the part of that which is no underflow
  double underflow_bias = 0;  // Σ of the underflows to expect
};

// Each has the shape [Dv, width], and is 0 where nothing is rounded that way.
struct ChannelSums {
  std::vector<double> out;                                   // Σ p·v
  std::vector<double> moved;                                 // Σ e·|v|, without the top key
  std::vector<double> spread_values;                         // Σ spread²·v, without the top key
  std::vector<double> spread_squares;                        // Σ spread²·v², likewise
  std::array<std::vector<double>, kScorePatterns> patterns;  // Σ p·η·v
  std::vector<double> weight_errors;
  std::vector<double> weight_variance;
  std::vector<double> value_errors;
  std::vector<double> value_variance;
};

class QuantizedSweep {
 public:
  QuantizedSweep(const QuantizedModel& model, const QuantizedKeys& keys,
                 const std::vector<PanelQuery>& queries);

  int64_t width() const { return width_; }
  int64_t span() const { return end_key_ - first_key_; }
  const RowSums& row(int64_t lane) const { return rows_[lane]; }
  const ChannelSums& channels() const { return channels_; }

  // [Dv, width]: the largest size that a sum of p·v reaches over any run of keys.
  std::vector<double> longest_runs() const;
  // The larger of Σ min(p·|v|, cut) over the positive values and over the negative ones.
  std::vector<double> truncated_products(const std::vector<double>& cuts) const;

 private:
  // What quantizing does to one score.
  struct ScoreError {
    float bound;
    float sigma;
    float slope;  // of the softcap
    float pull;   // of the short accumulator
    float reach;  // the bound, with the rest of the contract's roundings
  };
  // The two highest that rounding can make a row's scores.
  struct Rivals {
    double first = -INFINITY;
    double second = -INFINITY;
    int64_t first_key = -1;
    double top_reach = 0;
    double top_bound = 0;
  };
  struct Tiles;

  void load_queries();
  void score_tile(int64_t first, int64_t count, Tiles& tiles);
  ScoreError error_of(int64_t lane, double raw, double score, const Tiles& tiles, int64_t at) const;
  void note_score(int64_t lane, int64_t key, double score, const ScoreError& error);
  void finish_scores(int64_t lane);
  void weigh_tile(int64_t first, int64_t count, Tiles& tiles);
  void move_weight(int64_t lane, int64_t key, Tiles& tiles, int64_t at);
  void round_weight(int64_t lane, int64_t key, Tiles& tiles, int64_t at);
  void add_patterns(int64_t first, int64_t count, Tiles& tiles);
  int64_t place_of(int64_t key, int64_t lane) const { return (key - first_key_) * width_ + lane; }

  const QuantizedModel& model_;
  const QuantizedKeys& keys_;
  const std::vector<PanelQuery>& queries_;
  int64_t lanes_;
  int64_t width_;
  int64_t d_;
  int64_t dv_;
  int64_t first_key_;
  int64_t end_key_;
  double softcap_;
  fast::ScoreErrors plain_;
  // Panels [D, width] of the scaled queries.
  std::vector<double> q_;
  std::vector<double> q_sizes_;
  std::vector<double> q_squares_;
  std::vector<double> q_bounds_;
  std::vector<double> q_variances_;
  // The channels c with c mod kSamples = i, each off by its deviation.
  std::array<std::vector<double>, kSamples> q_samples_;
  std::vector<double> nonzero_channels_;
  // Panels over all keys.
  std::vector<double> scores_;
  std::vector<double> weights_;
  std::vector<ScoreError> errors_;
  std::vector<Rivals> rivals_;
  std::vector<RowSums> rows_;
  ChannelSums channels_;
};

}  // namespace attncheck::reference
