#include "properties/diagnosis/quantizing_habits.h"

#include <algorithm>
#include <cmath>

#include "properties/diagnosis/quantizing_emulation.h"

namespace attncheck {
namespace {

// A pattern that has nothing to do with N errors takes their sum of squares down by a factor of
// exp(36/N) about once in 10^9 times, which is six deviations.
constexpr double kHabitSurprise = 36;
// Errors are far from independent, since all rows read the same keys, so large samples need more.
constexpr double kLeastHabitGain = 1.11;
// Of the squared error, what all habits together may leave.
constexpr double kMostLeftByHabits = 0.5;
// With as many, a habit shows that is only one of four.
constexpr double kConclusiveErrors = 256;

// The usual heights of a block of rows and of a tile of keys.
constexpr int64_t kBlockHeights[] = {128, 64, 32, 16};

std::vector<InputHabit> fp8_habits(const std::string& input) {
  using enum InputHabit::Group;
  using enum InputHabit::Scale;
  std::vector<InputHabit> habits;
  for (const DType grid : {DType::e4m3, DType::e5m2}) {
    habits.push_back({grid, tensor, power_of_two});
    habits.push_back({grid, tensor, none});
    for (const auto scale : {exact, in_storage_type}) {
      habits.push_back({grid, tensor, scale});
      habits.push_back({grid, head, scale});
    }
  }
  for (const auto scale : {exact, in_storage_type}) {
    for (const int64_t height : {128, 64, 1}) {
      habits.push_back({DType::e4m3, rows, scale, height});
    }
    if (input == "v") {
      habits.push_back({DType::e4m3, channel, scale});
    }
  }
  return habits;
}

std::vector<InputHabit> int8_habits(bool smoothed) {
  using enum InputHabit::Group;
  std::vector<InputHabit> habits = {{.grid = DType::i8, .group = rows, .smoothed = smoothed},
                                    {.grid = DType::i8, .group = head, .smoothed = smoothed}};
  for (const int64_t height : kBlockHeights) {
    habits.push_back({.grid = DType::i8, .group = rows, .rows = height, .smoothed = smoothed});
  }
  if (!smoothed) {
    habits.push_back({DType::i8, tensor});
  }
  return habits;
}

std::vector<InputHabit> habits_for(const Problem& problem, const std::string& input) {
  if (is_quantized(problem.stored_type(input))) {
    return {};
  }
  std::vector<InputHabit> habits = fp8_habits(input);
  if (input != "v") {
    std::ranges::copy(int8_habits(/*smoothed=*/false), std::back_inserter(habits));
  }
  if (input == "k") {
    std::ranges::copy(int8_habits(/*smoothed=*/true), std::back_inserter(habits));
  }
  if (input == "q") {
    Grids grids = ggml_query_grids(problem.stored_type("k"));
    grids.insert(DType::q8_0);
    for (const DType grid : grids) {
      habits.push_back({grid, InputHabit::Group::q8_block});
    }
  }
  return habits;
}

// With the details of `known`.
std::vector<WeightHabit> weight_grids(const WeightHabit& known) {
  using enum WeightHabit::Order;
  std::vector<WeightHabit> habits;
  for (const auto& [grid, prescale] : {std::pair(DType::e4m3, std::min(known.prescale, 256.0)),
                                       {DType::e4m3, 448},
                                       {DType::e5m2, 256}}) {
    const WeightHabit whole = {
        .grid = grid, .prescale = prescale, .rounded_sum = known.rounded_sum, .sums = known.sums};
    habits.insert(habits.end(), 2, whole);
    habits.back().normalized = true;
    for (const int64_t tile : kBlockHeights) {
      for (const auto order : {forward, backward, apart}) {
        habits.push_back(whole);
        habits.back().tile = tile;
        habits.back().order = order;
      }
    }
  }
  return habits;
}

// Where all weights are on the grid or far below it, only these show.
std::vector<WeightHabit> weight_details(const WeightHabit& known) {
  std::vector<WeightHabit> habits;
  for (const WeightHabit& habit :
       {known, WeightHabit{.tile = 128},
        WeightHabit{.tile = 128, .order = WeightHabit::Order::backward}}) {
    for (const double prescale : {std::max(habit.prescale, 256.0), 1.0}) {
      for (const bool rounded_sum : {false, true}) {
        habits.push_back(habit);
        habits.back().prescale = prescale;
        habits.back().rounded_sum = rounded_sum;
      }
    }
    habits.push_back(habit);
    habits.back().sums = Fp8Sums::unflushed;
  }
  return habits;
}

Quantization allowing(const Problem& problem, const std::string& input, const InputHabit& habit) {
  if (input == "q" && ggml_query_grids(problem.stored_type("k")).contains(habit.grid)) {
    return {.q_follows_k = true};
  }
  Quantization allowed;
  (input == "q" ? allowed.q : input == "k" ? allowed.k : allowed.v).insert(habit.grid);
  allowed.unscaled = habit.scale == InputHabit::Scale::none;
  allowed.unsmoothed = input == "k" && habit.grid == DType::i8 && !habit.smoothed;
  if (habit.grid == DType::i8 && habit.group != InputHabit::Group::rows) {
    allowed.block_rows = Quantization::kWholeTensor;
  }
  return allowed;
}

Quantization allowing(const WeightHabit& habit) {
  return {.weights = {habit.grid},
          .sums = habit.sums,
          .prescale = std::min(habit.prescale, Quantization().prescale),
          .normalized = habit.normalized,
          .rounded_sum = habit.rounded_sum};
}

// Changes one habit at a time, for as long as that explains more.
class HabitSearch {
 public:
  HabitSearch(const EmulatedRows& rows, Deadline deadline) : rows_(rows), deadline_(deadline) {
    for (const char* input : {"q", "k", "v"}) {
      inputs_[input] = rows.input(input, {});
    }
    scores_ = rows.scores(inputs_["q"], inputs_["k"]);
    left_ = rows.residual(scores_, inputs_["v"], {});
  }

  Quantization run() {
    // The weights' pattern shows only once the scores are right, and may hide a finer one.
    constexpr int kMostRounds = 3;
    const double at_first = left_;
    double before = INFINITY;
    for (int round = 0; round < kMostRounds && left_ < before; ++round) {
      before = left_;
      for (const char* input : {"v", "q", "k"}) {
        try_input(input);
      }
      try_weights(weight_grids(weights_.value_or(WeightHabit())));
      try_weights(weight_details(weights_.value_or(WeightHabit())));
    }
    Quantization all;
    for (const auto& [tensor, allowed] : found_) {
      all = all.joined(allowed);
    }
    return left_ < kMostLeftByHabits * at_first ? all : Quantization();
  }

 private:
  // A habit has to explain clearly more than the present one, or than any that asks for less.
  template <class Habit>
  std::optional<Habit> best_of(const std::string& tensor, const std::vector<Habit>& habits,
                               const auto& allowed_by, const auto& residual_of) {
    const auto cost_of = [&](double left, const Quantization& allowed) {
      return left * std::pow(gain_, static_cast<double>(allowed.items().size()));
    };
    const Quantization present = found_.contains(tensor) ? found_.at(tensor) : Quantization();
    // Rounding off may lift a cost a little.
    double least = 0.99 * cost_of(left_, present);
    std::optional<Habit> best;
    for (size_t i = 0; i < habits.size() && !is_past(deadline_); ++i) {
      const double left = residual_of(habits[i]);
      const Quantization allowed = allowed_by(habits[i]);
      if (cost_of(left, allowed) < least) {
        least = cost_of(left, allowed);
        best = habits[i];
        left_ = left;
        found_[tensor] = allowed;
      }
    }
    return best;
  }

  void try_input(const std::string& input) {
    const auto take = [&](const InputHabit& habit) {
      inputs_[input] = rows_.input(input, habit);
      scores_ = input == "v" ? scores_ : rows_.scores(inputs_["q"], inputs_["k"]);
    };
    const auto allowed_by = [&](const InputHabit& habit) {
      return allowing(rows_.problem(), input, habit);
    };
    const auto residual_of = [&](const InputHabit& habit) {
      take(habit);
      return rows_.residual(scores_, inputs_["v"], weights_);
    };
    const auto before = std::pair(inputs_[input], scores_);
    if (const auto best =
            best_of(input, habits_for(rows_.problem(), input), allowed_by, residual_of)) {
      take(*best);
    } else {
      std::tie(inputs_[input], scores_) = before;
    }
  }

  void try_weights(const std::vector<WeightHabit>& habits) {
    const auto allowed_by = [](const WeightHabit& habit) { return allowing(habit); };
    const auto residual_of = [&](const WeightHabit& habit) {
      return rows_.residual(scores_, inputs_["v"], habit);
    };
    if (const auto best = best_of("weights", habits, allowed_by, residual_of)) {
      weights_ = best;
    }
  }

  const EmulatedRows& rows_;
  Deadline deadline_;
  double gain_ = std::max(kLeastHabitGain, std::exp(kHabitSurprise / rows_.distinct_errors()));
  std::map<std::string, Values> inputs_;
  Values scores_;
  std::optional<WeightHabit> weights_;
  std::map<std::string, Quantization> found_;
  double left_ = 0;
};

}  // namespace

FoundHabits find_quantizing_habits(const Evidence& evidence, const Contract& contract,
                                   Deadline deadline) {
  const EmulatedRows rows(evidence, contract);
  return {HabitSearch(rows, deadline).run(), rows.distinct_errors() >= kConclusiveErrors};
}

}  // namespace attncheck
