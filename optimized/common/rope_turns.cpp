#include "optimized/common/rope_turns.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/common/operands.h"

namespace attncheck {
namespace {

constexpr double kFullTurn = 2 * std::numbers::pi;
constexpr const char* kOriginalLength = "original_max_position_embeddings";

// Each function gives, for every pair, the share of its frequency that is divided by the factor.
std::vector<double> llama3_shares(const Params& scaling, const std::vector<double>& frequencies) {
  const double low = scaling.real("low_freq_factor");
  const double high = scaling.real("high_freq_factor");
  std::vector<double> shares;
  for (const double frequency : frequencies) {
    const double waves = scaling.real(kOriginalLength) / (kFullTurn / frequency);
    shares.push_back(waves < low ? 1 : waves >= high ? 0 : (high - waves) / (high - low));
  }
  return shares;
}

std::vector<double> yarn_shares(const Params& scaling, const RopeOptions& options) {
  const auto width = static_cast<double>(options.rotary_dim);
  const auto index_of = [&](const char* beta) {
    const double slowdown = scaling.real(kOriginalLength) / (scaling.real(beta) * kFullTurn);
    return width * std::log(slowdown) / (2 * std::log(options.base));
  };
  const bool whole = scaling.flag("truncate");
  const double low =
      std::max(whole ? std::floor(index_of("beta_fast")) : index_of("beta_fast"), 0.0);
  const double high =
      std::min(whole ? std::ceil(index_of("beta_slow")) : index_of("beta_slow"), width - 1);
  constexpr double kShortestRamp = 0.001;
  const double ramp = high == low ? kShortestRamp : high - low;
  std::vector<double> shares(options.rotary_dim / 2);
  for (size_t pair = 0; pair < shares.size(); ++pair) {
    shares[pair] = std::clamp((static_cast<double>(pair) - low) / ramp, 0.0, 1.0);
  }
  return shares;
}

void scale_frequencies(const Problem& problem, std::vector<double>& frequencies) {
  const Params scaling = problem.params.nested("scaling");
  const std::string type = scaling.word("rope_type");
  if (type == "longrope") {
    const bool fits = problem.dim("span") <= scaling.integer(kOriginalLength);
    const std::vector<double> factors = scaling.reals(fits ? "short_factor" : "long_factor");
    for (size_t pair = 0; pair < frequencies.size(); ++pair) {
      frequencies[pair] /= factors.at(pair);
    }
  } else if (type != "default") {
    const auto shares = type == "llama3" ? llama3_shares(scaling, frequencies)
                        : type == "yarn" ? yarn_shares(scaling, RopeOptions::from(problem.params))
                                         : std::vector<double>(frequencies.size(), 1);
    for (size_t pair = 0; pair < frequencies.size(); ++pair) {
      frequencies[pair] *= 1 - shares[pair] + shares[pair] / scaling.real("factor");
    }
  }
}

std::vector<double> frequencies_in(const Problem& problem) {
  if (const Tensor* given = problem.find("inv_freq")) {
    return given->values();
  }
  const Params& params = problem.params;
  const Shape counts = params.word("section_layout") == "separate"
                           ? params.integers("sections")
                           : Shape{params.integer("rotary_dim") / 2};
  const double base = params.real("base");
  std::vector<double> frequencies;
  for (const int64_t count : counts) {
    for (int64_t pair = 0; pair < count; ++pair) {
      frequencies.push_back(std::pow(base, -static_cast<double>(pair) / count));
    }
  }
  if (params.is_set("scaling")) {
    scale_frequencies(problem, frequencies);
  }
  return frequencies;
}

std::vector<int64_t> axes_in(const Problem& problem) {
  std::vector<int64_t> axes(problem.params.integer("rotary_dim") / 2);
  const Tensor* positions = problem.find("positions");
  if (positions == nullptr || positions->rank() == 2) {
    return axes;
  }
  const Shape sections = problem.params.integers("sections");
  const bool takes_turns = problem.params.word("section_layout") == "interleaved";
  int64_t start = 0;
  for (int64_t axis = 0; axis < std::ssize(sections); start += sections[axis++]) {
    for (int64_t i = 0; i < sections[axis]; ++i) {
      const int64_t pair = takes_turns ? axis + i * std::ssize(sections) : start + i;
      if (pair < std::ssize(axes)) {
        axes[pair] = axis;
      }
    }
  }
  return axes;
}

}  // namespace

RopeTurns::RopeTurns(const Problem& problem)
    : problem_(problem),
      options_(RopeOptions::from(problem.params)),
      gain_(problem.params.real("attention_factor")),
      batch_(problem.dim("B")),
      length_(problem.dim("L")),
      positions_(values_or<double>(problem.find("positions"), 0, 0)),
      frequencies_(problem.find("cos") ? std::vector<double>() : frequencies_in(problem)),
      axes_(axes_in(problem)) {}

double RopeTurns::position(int64_t axis, int64_t b, int64_t token) const {
  const double own = positions_.empty() ? token : positions_[(axis * batch_ + b) * length_ + token];
  return own + options_.position_offset;
}

void RopeTurns::read_tables(int64_t b, int64_t token, double* cosines, double* sines) const {
  for (const auto& [name, entries] : {std::pair("cos", cosines), std::pair("sin", sines)}) {
    const Tensor& table = problem_.input(name);
    const Tensor row = table.rank() == 2
                           ? table.select(0, static_cast<int64_t>(position(0, b, token)))
                           : head_of(table, b % table.dim(0), token);
    const std::vector<double> values = row.values();
    const bool is_full = std::ssize(values) == options_.rotary_dim;
    for (int64_t pair = 0; pair < options_.rotary_dim / 2; ++pair) {
      const auto [first, second] = options_.channels_of(pair);
      entries[first] = (entries == sines ? -1 : 1) * values[is_full ? first : pair];
      entries[second] = values[is_full ? second : pair];
    }
  }
}

void RopeTurns::fill(int64_t b, int64_t token, double* cosines, double* sines) const {
  if (frequencies_.empty()) {
    return read_tables(b, token, cosines, sines);
  }
  for (int64_t pair = 0; pair < std::ssize(frequencies_); ++pair) {
    const double angle = position(axes_[pair], b, token) * frequencies_[pair];
    const auto [first, second] = options_.channels_of(pair);
    cosines[first] = cosines[second] = gain_ * std::cos(angle);
    sines[second] = gain_ * std::sin(angle);
    sines[first] = -sines[second];
  }
}

}  // namespace attncheck
