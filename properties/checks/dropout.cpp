#include "properties/checks/dropout.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/expressions/expression.h"
#include "core/presentations/presentation.h"
#include "core/stored/names.h"
#include "core/stored/stored.h"
#include "core/weighting.h"
#include "reference/sequences.h"
#include "reference/visibility.h"

namespace attncheck {
namespace {

// Of all calls together. Copying this much to a kernel takes some ten seconds.
constexpr double kMostReadoutBytes = 0x1p33;
// A program that starts anew for each of them takes minutes.
constexpr int64_t kMostReadoutCalls = 2048;
// A pattern is held three times over, at a byte for each weight.
constexpr double kMostPatternWeights = 0x1p29;

// A neighbour, as the next step of training has, and one that differs only past 16 bits. PyTorch's
// generator on the CPU keeps 32 bits of a seed, so no higher one is tried.
constexpr int64_t kSeedBitsToFlip[] = {1, int64_t{1} << 20};

// Thrown by a call that gave no result.
struct ReadoutMishap {
  RunResult result;
};

[[noreturn]] void decline_readout(const std::string& reason) {
  throw ReadoutMishap{
      {.status = RunResult::Status::unsupported, .message = reason, .declared = true}};
}

Tensor only_what_hides(const Tensor& bias) {
  std::vector<double> values = bias.values();
  std::ranges::replace_if(
      values, [](double value) { return value != -INFINITY; }, 0);
  return Tensor::from_values(bias.dtype(), bias.shape(), values);
}

// In a latent cache, the values are the first channels of the keys.
std::string holder_of_values(const Problem& problem) {
  return problem.given.is_set(kValueDim) ? "k" : "v";
}

// The same shapes, types and visible keys, with every score 0, and scales that can store a 1.
Problem with_equal_scores(const Problem& problem) {
  Problem flat = without_pattern(problem.forward());
  Case unscaled = flat.to_case();
  use_unit_scales(unscaled, holder_of_values(flat));
  flat.inputs = unscaled.inputs;
  for (const char* name : {"q", "sinks", "alibi_slopes"}) {
    if (const Tensor* tensor = flat.find(name)) {
      flat.inputs[name] = Tensor::zeros(tensor->dtype(), tensor->shape());
    }
  }
  if (const Tensor* bias = flat.find("bias")) {
    flat.inputs["bias"] = only_what_hides(*bias);
  }
  return flat;
}

class PatternReader {
 public:
  PatternReader(const Implementation& implementation, const Contract& contract,
                const Problem& problem)
      : implementation_(implementation),
        flat_(with_equal_scores(problem)),
        shape_{problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")},
        width_(problem.dim("Dv")) {
    if (reference::is_packed(flat_)) {
      for (const reference::Sequence& sequence : reference::sequences_of(flat_)) {
        blocks_.push_back({sequence.queries, sequence.keys});
      }
    } else {
      blocks_.push_back({{0, shape_[2]}, {0, shape_[3]}});
    }
    for (const Block& block : blocks_) {
      longest_ = std::max(longest_, block.keys.size());
    }
    require_readable(contract);
    visible_ = reference::visible_pairs(flat_);
  }

  int64_t calls() const { return (longest_ + width_ - 1) / width_; }

  // What the first so many calls show.
  DropoutPattern read(int64_t count, std::optional<int64_t> seed = {}) const {
    Problem marked = flat_;
    if (seed) {
      marked.given = marked.given.with_integer(kDropoutSeed, seed);
      marked.params = marked.params.with_integer(kDropoutSeed, seed);
    }
    DropoutPattern pattern{shape_, std::vector<Fate>(visible_.size())};
    for (int64_t call = 0; call < count && !pattern.fates.empty(); ++call) {
      mark_keys_from(call * width_, marked);
      const Execution execution = execute(implementation_, marked);
      if (!execution.done()) {
        throw ReadoutMishap{execution.result};
      }
      record(execution.outputs.at("out").values<float>(), call * width_, pattern);
    }
    return pattern;
  }

 private:
  // The queries of one packed sequence and its keys, or all of both.
  struct Block {
    Range queries;
    Range keys;
  };

  void require_readable(const Contract& contract) const {
    const Traits& traits = implementation_.traits();
    if (contains(traits.asks_for, kKeep) && !takes_dropout_seed(traits)) {
      decline_readout("it draws no dropout pattern, so the case needs the tensor 'keep'");
    }
    double bytes = 0;
    for (const auto& [name, tensor] : flat_.inputs) {
      bytes += static_cast<double>(tensor.byte_count());
    }
    const double weights = static_cast<double>(shape_[0] * shape_[1] * shape_[2]) * shape_[3];
    if (calls() > kMostReadoutCalls || bytes * static_cast<double>(calls()) > kMostReadoutBytes ||
        weights > kMostPatternWeights) {
      decline_readout("its dropout pattern is too large to read out");
    }
    const auto& score_mod = flat_.mods.score;
    if (score_mod && (score_mod->reads(expressions::kKey) || has_sigmoid_weights(flat_.params))) {
      decline_readout("a weight that score_mod makes underflow would look dropped");
    }
    const Format operand = contract.for_storage(flat_.storage)[Role::operand];
    if (!has_sigmoid_weights(flat_.params) && static_cast<double>(longest_) * operand.tiny >= 1) {
      decline_readout(fmt::format(
          "among so many keys, a weight that underflows in {} would look dropped", operand.name));
    }
  }

  // Channel c marks key first + c of each sequence.
  void mark_keys_from(int64_t first, Problem& marked) const {
    const std::string holder = holder_of_values(flat_);
    const Tensor& model = flat_.input(holder);
    const Tensor marks = Tensor::zeros(model.dtype(), {shape_[3], model.dim(3)});
    for (const Block& block : blocks_) {
      for (int64_t c = 0; c < std::min(width_, block.keys.size() - first); ++c) {
        marks.set({block.keys.begin + first + c, c}, 1);
      }
    }
    marked.inputs[holder] = marks.broadcast_to(model.shape());
    marked.inputs["v"] = marked.input(holder).slice(3, 0, width_);
  }

  void record(const std::vector<float>& out, int64_t first, DropoutPattern& pattern) const {
    for (int64_t head = 0; head < shape_[0] * shape_[1]; ++head) {
      for (const Block& block : blocks_) {
        for (int64_t query = block.queries.begin; query < block.queries.end; ++query) {
          const int64_t row = head * shape_[2] + query;
          for (int64_t c = 0; c < std::min(width_, block.keys.size() - first); ++c) {
            const int64_t at = row * shape_[3] + block.keys.begin + first + c;
            const float weight = out[row * width_ + c];
            // A result that is no number is for the judge to report.
            if (visible_.data()[at] != std::byte{0} && std::isfinite(weight)) {
              pattern.fates[at] = weight == 0 ? Fate::dropped : Fate::kept;
            }
          }
        }
      }
    }
  }

  const Implementation& implementation_;
  Problem flat_;
  Shape shape_;
  int64_t width_;
  std::vector<Block> blocks_;
  int64_t longest_ = 0;
  Tensor visible_;
};

PatternReading reading_of(const Problem& problem, const DropoutPattern& pattern) {
  const Tensor keep = Tensor::zeros(DType::boolean, pattern.shape);
  std::ranges::transform(pattern.fates, keep.data(), [](Fate fate) {
    return fate == Fate::dropped ? std::byte{0} : std::byte{1};
  });
  const auto is_known = [](Fate fate) { return fate != Fate::unknown; };
  return {.problem = with_pattern(problem, keep),
          .tested = std::ranges::any_of(pattern.fates, is_known)};
}

std::optional<PatternFault> find_change(const DropoutPattern& pattern, const DropoutPattern& again,
                                        bool takes_seed) {
  for (int64_t i = 0; i < std::ssize(pattern.fates); ++i) {
    const Fate before = pattern.fates[i];
    const Fate now = again.fates[i];
    if (before != Fate::unknown && now != Fate::unknown && before != now) {
      return PatternFault{
          "seed", fmt::format("two equal calls drew two dropout patterns: the weight at {} was "
                              "dropped in one only. {}",
                              to_string(unravel(i, pattern.shape)),
                              takes_seed ? "One dropout_seed has to give one pattern"
                                         : "Take dropout_seed, and seed the generator with it")};
    }
  }
  return std::nullopt;
}

std::optional<PatternFault> find_seed_fault(const PatternReader& reader, const Problem& problem,
                                            const DropoutPattern& pattern) try {
  const int64_t seed = problem.params.integer(kDropoutSeed);
  for (const int64_t bit : kSeedBitsToFlip) {
    const std::string seeds = fmt::format("dropout_seed={} and dropout_seed={}", seed, seed ^ bit);
    if (auto fault = find_shared_draws(pattern, reader.read(1, seed ^ bit),
                                       dropout_rate(problem.params), seeds)) {
      return fault;
    }
  }
  return std::nullopt;
} catch (const ReadoutMishap& mishap) {
  // --param may have fixed the seed.
  if (mishap.result.status == RunResult::Status::unsupported) {
    return std::nullopt;
  }
  throw;
}

bool hides_alike(const Tensor& a, const Tensor& b) {
  return is_float(a.dtype()) ? same_bits(only_what_hides(a), only_what_hides(b)) : same_bits(a, b);
}

}  // namespace

PatternReading read_pattern(const Implementation& implementation, const Contract& contract,
                            const Problem& problem) try {
  const PatternReader reader(implementation, contract, problem);
  return reading_of(problem, reader.read(reader.calls()));
} catch (const ReadoutMishap& mishap) {
  return {mishap.result, problem};
}

PatternReading test_pattern(const Implementation& implementation, const Contract& contract,
                            const Problem& problem) try {
  const PatternReader reader(implementation, contract, problem);
  const DropoutPattern pattern = reader.read(reader.calls());
  PatternReading reading = reading_of(problem, pattern);
  if (!reading.tested) {
    return reading;
  }
  const bool takes_seed = takes_dropout_seed(implementation.traits());
  reading.fault = find_change(pattern, reader.read(1), takes_seed);
  if (!reading.fault) {
    reading.fault = find_pattern_fault(pattern, dropout_rate(problem.params));
  }
  if (!reading.fault && takes_seed) {
    reading.fault = find_seed_fault(reader, problem, pattern);
  }
  return reading;
} catch (const ReadoutMishap& mishap) {
  return {mishap.result, problem};
}

Problem under_own_pattern(const Implementation& implementation, const Contract& contract,
                          const Problem& problem) {
  return draws_own_pattern(implementation.traits(), problem)
             ? read_pattern(implementation, contract, problem).problem
             : problem;
}

bool shares_pattern(const Problem& derived, const Problem& read) {
  if (derived.dims != read.dims ||
      !derived.params.without("scale").conflicts(read.params).empty() ||
      (derived.example && as_read(derived).dims != as_read(read).dims)) {
    return false;
  }
  return std::ranges::all_of(read.input_specs, [&](const TensorSpec& spec) {
    const Tensor* other = derived.find(spec.name);
    const bool may_hide = !is_float(spec.dtype) || spec.broadcasts;
    return other != nullptr && (!may_hide || hides_alike(*other, read.input(spec.name)));
  });
}

}  // namespace attncheck
