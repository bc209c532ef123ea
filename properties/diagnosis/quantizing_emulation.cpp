#include "properties/diagnosis/quantizing_emulation.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/stored/codes.h"
#include "properties/variants/softmax_specialties.h"
#include "reference/quantized/extents.h"

namespace attncheck {
namespace {

// Each of about a hundred habits is tried on the rows, and should take well under a millisecond.
constexpr int64_t kMostEmulatedRows = 32;
constexpr int64_t kEmulatedWork = 500'000;

constexpr int64_t kQ8Channels = 32;

const CodeGrid& codes_of(DType grid) {
  return is_fp8(grid) ? fp8_codes(grid) : kInt8Codes;
}

double scale_for(const InputHabit& habit, double largest, DType storage) {
  const double exact = largest / codes_of(habit.grid).largest;
  switch (habit.scale) {
    case InputHabit::Scale::in_storage_type:
      return round_to(storage, exact);
    case InputHabit::Scale::power_of_two:
      return std::exp2(std::ceil(std::log2(exact)));
    case InputHabit::Scale::none:
      return 1;
    default:
      return exact;
  }
}

int64_t group_of(const InputHabit& habit, int64_t row, int64_t channel, int64_t width) {
  switch (habit.group) {
    case InputHabit::Group::rows:
      return row / habit.rows;
    case InputHabit::Group::channel:
      return channel;
    case InputHabit::Group::q8_block:
      return row * width + channel / kQ8Channels;
    default:
      return 0;
  }
}

void round_in_groups(Values& matrix, int64_t width, const InputHabit& habit, double largest_of_all,
                     DType storage) {
  const int64_t rows = std::ssize(matrix) / width;
  const Values means =
      habit.smoothed ? reference::column_means(matrix, rows, width) : Values(width);
  const auto for_each_element = [&](const auto& visit) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < width; ++c) {
        visit(matrix[row * width + c], means[c], group_of(habit, row, c, width));
      }
    }
  };
  Values scales(group_of(habit, rows, width, width) + 1,
                habit.group == InputHabit::Group::tensor ? largest_of_all : 0);
  for_each_element([&](double x, double mean, int64_t group) {
    scales[group] = std::max(scales[group], std::abs(x - mean));
  });
  for (double& scale : scales) {
    scale = scale_for(habit, scale, storage);
  }
  const CodeGrid& codes = codes_of(habit.grid);
  for_each_element([&](double& x, double mean, int64_t group) {
    const double scale = scales[group];
    const double kept = habit.grid == DType::q8_0 ? round_to(DType::f16, scale) : scale;
    x = scale > 0 ? mean + kept * codes.nearest((x - mean) / scale) : mean;
  });
}

// One step of Hopper's accumulator. `values` has a row for each weight.
void add_short_step(std::span<double> sums, std::span<const double> weights, const double* values) {
  for (size_t c = 0; c < sums.size(); ++c) {
    double largest = std::abs(sums[c]);
    for (size_t j = 0; j < weights.size(); ++j) {
      largest = std::max(largest, std::abs(weights[j] * values[j * sums.size() + c]));
    }
    if (!std::isnormal(largest)) {
      continue;
    }
    const double step = std::ldexp(kShortUnit, std::ilogb(largest));
    double steps = std::trunc(sums[c] / step);
    for (size_t j = 0; j < weights.size(); ++j) {
      steps += std::trunc(weights[j] * values[j * sums.size() + c] / step);
    }
    sums[c] = steps * step;
  }
}

// The online softmax of one query.
class EmulatedRow {
 public:
  EmulatedRow(std::span<const double> scores, double sink, const double* v, std::span<double> out,
              const std::optional<WeightHabit>& habit)
      : scores_(scores), v_(v), out_(out), rounds_(habit), habit_(habit.value_or(WeightHabit())) {
    top_ = std::max(sink, std::ranges::max(scores));
    sink_weight_ = total_ = std::exp(sink - top_);
    for (const double score : scores) {
      total_ += std::exp(score - top_);
    }
  }

  void run() {
    if (top_ == -INFINITY) {
      return;
    }
    const int64_t keys = std::ssize(scores_);
    const int64_t tiles = (keys + habit_.tile - 1) / habit_.tile;
    for (int64_t turn = 0; turn < tiles; ++turn) {
      const int64_t tile = habit_.order == WeightHabit::Order::backward ? tiles - 1 - turn : turn;
      add_tile(tile * habit_.tile, std::min(habit_.tile, keys - tile * habit_.tile));
    }
    flush();
    for (double& sum : out_) {
      sum /= habit_.rounded_sum ? rounded_total_ + sink_weight_ : total_;
    }
  }

 private:
  // What a code of 1 weighs, relative to the top key.
  double worth() const {
    return (habit_.normalized ? total_ : std::exp(maximum_ - top_)) / habit_.prescale;
  }

  void flush() {
    for (size_t c = 0; c < out_.size(); ++c) {
      out_[c] += std::exchange(sums_[c], 0) * worth();
    }
  }

  void add_tile(int64_t first, int64_t count) {
    const double own = std::ranges::max(scores_.subspan(first, count));
    // Below this a tile adds nothing, and its weights would leave f64.
    constexpr double kFaintestTile = -100;
    if (own - top_ < kFaintestTile) {
      return;
    }
    if (habit_.order == WeightHabit::Order::apart || habit_.sums != Fp8Sums::unflushed) {
      flush();
    }
    const double maximum =
        habit_.order == WeightHabit::Order::apart ? own : std::max(maximum_, own);
    std::ranges::transform(sums_, sums_.begin(),
                           [factor = std::exp(std::min(maximum_ - maximum, 0.0))](double sum) {
                             return sum * factor;
                           });
    maximum_ = maximum;
    const double unit = worth();
    Values codes(count);
    for (int64_t j = 0; j < count; ++j) {
      const double exact = std::exp(scores_[first + j] - top_) / unit;
      codes[j] = rounds_ ? fp8_codes(habit_.grid).nearest(exact) : exact;
      rounded_total_ += codes[j] * unit;
    }
    add_products(codes, v_ + first * std::ssize(out_));
  }

  void add_products(std::span<const double> codes, const double* values) {
    const int64_t count = std::ssize(codes);
    const int64_t width = std::ssize(out_);
    for (int64_t j = 0; j < count && habit_.sums == Fp8Sums::f32; ++j) {
      for (int64_t c = 0; c < width && codes[j] != 0; ++c) {
        sums_[c] += codes[j] * values[j * width + c];
      }
    }
    for (int64_t j = 0; j < count && habit_.sums != Fp8Sums::f32; j += kProductsPerStep) {
      add_short_step(sums_, codes.subspan(j, std::min(kProductsPerStep, count - j)),
                     values + j * width);
    }
  }

  std::span<const double> scores_;
  const double* v_;
  std::span<double> out_;
  bool rounds_;
  WeightHabit habit_;
  double top_ = 0;
  double sink_weight_ = 0;
  double total_ = 0;
  double rounded_total_ = 0;
  double maximum_ = -INFINITY;
  Values sums_ = Values(out_.size());
};

}  // namespace

EmulatedRows::EmulatedRows(const Evidence& evidence, const Contract& contract)
    : problem_(evidence.witness.problem), b_(evidence.worst[0]), head_(evidence.worst[1]) {
  const int64_t key_head = head_ / (problem_.dim("Hq") / problem_.dim("Hkv"));
  for (const std::string name : {"q", "k", "v"}) {
    const Tensor& tensor = problem_.input(name);
    heads_[name] =
        reference::tame_values(tensor.select(0, b_).select(0, name == "q" ? head_ : key_head));
    largest_[name] = reference::extent_of(tensor).largest;
  }
  const Problem& part = evidence.judged_result.expectation().problem();
  const int64_t dv = problem_.dim("Dv");
  const int64_t row_work = std::max<int64_t>(problem_.dim("Lk"), 1) * (problem_.dim("D") + dv);
  const int64_t count =
      std::min(std::clamp<int64_t>(kEmulatedWork / row_work, 1, kMostEmulatedRows), part.dim("Lq"));
  const int64_t least = part.origin("Lq").first;
  rows_.begin = std::min(evidence.worst[2], least + part.dim("Lq") - count);
  rows_.end = rows_.begin + count;
  for (int64_t query = rows_.begin; query < rows_.end; ++query) {
    std::ranges::copy(offsets_of(query), std::back_inserter(offsets_));
  }

  const Errors errors = evidence.judged_result.errors("out", contract);
  const std::vector<double>& magnitudes =
      evidence.judged_result.expectation().allowances(contract).outputs.at("out").magnitude;
  const std::vector<int64_t> positions =
      errors.positions({{{b_, b_ + 1}}, {{head_, head_ + 1}}, {rows_}, {{0, dv}}});
  wanted_ = out(scores(input("q", {}), heads_.at("k")), heads_.at("v"), {});
  Values sizes(count);
  std::set<float> distinct;
  for (int64_t i = 0; i < std::ssize(positions); ++i) {
    const double error = errors.got()[positions[i]] - errors.expected()[positions[i]];
    wanted_[i] += error;
    sizes[i / dv] += magnitudes[positions[i]];
    distinct.insert(std::isfinite(error) ? static_cast<float>(std::abs(error)) : 0);
  }
  distinct_errors_ = static_cast<double>(distinct.size());
  for (const double size : sizes) {
    per_size_.push_back(size > 0 ? 1 / size : 0);
  }
}

Values EmulatedRows::offsets_of(int64_t query) const {
  const Shape row = {b_, head_, query};
  const Shape all = {problem_.dim("B"), problem_.dim("Hq"), problem_.dim("Lq"), problem_.dim("Lk")};
  const Tensor* bias = problem_.find("bias");
  Values offsets =
      bias != nullptr
          ? bias->broadcast_to(all).select(0, b_).select(0, head_).select(0, query).values()
          : Values(all[3]);
  const auto hidden_by = suite_for(problem_.variant->name).hidden_by;
  const double slope = suites::slope_of(problem_, row);
  const int64_t position = query_position(problem_, b_, query);
  for (int64_t key = 0; key < all[3]; ++key) {
    const auto distance = static_cast<double>(std::abs(position - key));
    offsets[key] = hidden_by(problem_, row, key) ? -INFINITY : offsets[key] - slope * distance;
  }
  return offsets;
}

Values EmulatedRows::input(const std::string& name, const std::optional<InputHabit>& habit) const {
  const int64_t width = problem_.input(name).dim(-1);
  Values values = heads_.at(name);
  if (habit && !is_quantized(habit->grid)) {
    std::ranges::transform(values, values.begin(),
                           [&](double x) { return round_to(habit->grid, x); });
  } else if (habit) {
    round_in_groups(values, width, *habit, largest_.at(name), problem_.storage);
  }
  return name == "q"
             ? Values(values.begin() + rows_.begin * width, values.begin() + rows_.end * width)
             : values;
}

Values EmulatedRows::scores(const Values& q, const Values& k) const {
  const int64_t d = problem_.dim("D");
  const int64_t keys = problem_.dim("Lk");
  const double scale = problem_.params.real("scale");
  const double cap = problem_.params.real("softcap");
  Values all = offsets_;
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    if (all[i] != -INFINITY) {
      const double* query = &q[i / keys * d];
      const double dot = scale * std::transform_reduce(query, query + d, &k[i % keys * d], 0.0);
      all[i] += cap > 0 ? cap * std::tanh(dot / cap) : dot;
    }
  }
  return all;
}

Values EmulatedRows::out(const Values& scores, const Values& v,
                         const std::optional<WeightHabit>& habit) const {
  const int64_t keys = problem_.dim("Lk");
  const int64_t dv = problem_.dim("Dv");
  const Tensor* sinks = problem_.find("sinks");
  const double sink = sinks != nullptr ? sinks->at({head_}) : -INFINITY;
  Values all(rows_.size() * dv);
  for (int64_t row = 0; row < rows_.size() && keys > 0; ++row) {
    EmulatedRow(std::span(scores).subspan(row * keys, keys), sink, v.data(),
                std::span(all).subspan(row * dv, dv), habit)
        .run();
  }
  return all;
}

double EmulatedRows::residual(const Values& scores, const Values& v,
                              const std::optional<WeightHabit>& habit) const {
  const Values emulated = out(scores, v, habit);
  const int64_t dv = problem_.dim("Dv");
  double sum = 0;
  for (int64_t i = 0; i < std::ssize(emulated); ++i) {
    sum += std::pow((wanted_[i] - emulated[i]) * per_size_[i / dv], 2);
  }
  return sum;
}

}  // namespace attncheck
