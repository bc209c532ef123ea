#include "properties/variants/cache_append_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>

#include "core/stored/names.h"
#include "judge/bits.h"
#include "judge/score.h"
#include "reference/appended_codes.h"
#include "reference/evaluate.h"

namespace attncheck::suites {
namespace {

// One of the two pools, before and after the call.
class PoolInspector {
 public:
  PoolInspector(const Problem& problem, const TensorMap& got, const TensorMap& answers,
                const std::string& tokens)
      : problem_(problem),
        tokens_(tokens),
        name_(tokens + "_cache"),
        before_(problem.input(name_)),
        after_(got.at(name_)),
        answer_(answers.at(name_)),
        slots_(problem.input("slot_mapping").values()) {}

  Names findings() const {
    Names lines;
    const auto lost = first_lost_token();
    if (lost && !compare_bits(after_, before_)) {
      return {*lost,
              fmt::format("{} is unchanged throughout. If the kernel wrote to a copy, return that",
                          name_)};
    }
    if (lost) {
      lines.push_back(*lost);
    }
    if (const auto stray = first_stray_write()) {
      lines.push_back(*stray);
    }
    return lines;
  }

 private:
  int64_t page_size() const { return before_.dim(2); }

  // All heads of a slot.
  Tensor slot_in(const Tensor& pool, int64_t slot) const {
    return pool.select(0, slot / page_size()).select(1, slot % page_size());
  }

  std::string describe(int64_t slot, int64_t head) const {
    return fmt::format("head {} of slot {} (page {}, offset {}) of {}",
                       problem_.first_along("Hkv") + head, slot, slot / page_size(),
                       slot % page_size(), name_);
  }

  std::optional<std::string> first_lost_token() const {
    for (int64_t token = 0; token < std::ssize(slots_); ++token) {
      if (slots_[token] < 0) {
        continue;
      }
      const auto slot = static_cast<int64_t>(slots_[token]);
      const Tensor wanted = slot_in(answer_, slot);
      if (const auto difference = compare_bits(slot_in(after_, slot), wanted)) {
        const int64_t head = difference->first[0];
        return fmt::format("{} should hold token {}, and {}{}", describe(slot, head), token,
                           contents(slot, head, wanted.select(0, head)),
                           quotient_note(token, slot, difference->first));
      }
    }
    return std::nullopt;
  }

  // `place` is a head and a channel.
  std::string quotient_note(int64_t token, int64_t slot, const Shape& place) const {
    if (!is_quantized(before_.dtype())) {
      return "";
    }
    const Tensor* given = problem_.find(descale_of(tokens_));
    const double descale = given != nullptr ? given->values()[0] : 1;
    const double value = problem_.input(tokens_).select(0, token).at(place);
    return fmt::format(
        ". In channel {}, {:.9g} / {:.9g} is {:.9g}, which saturating {} holds as {:g}, not {:g}",
        place[1], value, descale, value / descale, stored_name_of(before_.dtype()),
        slot_in(answer_, slot).at(place), slot_in(after_, slot).at(place));
  }

  std::optional<std::string> first_stray_write() const {
    const Tensor others = after_.clone();
    for (const double entry : slots_) {
      if (entry >= 0) {
        const auto slot = static_cast<int64_t>(entry);
        slot_in(others, slot).copy_from(slot_in(before_, slot));
      }
    }
    const auto difference = compare_bits(others, before_);
    if (!difference) {
      return std::nullopt;
    }
    const int64_t slot = difference->first[0] * page_size() + difference->first[2];
    const int64_t head = difference->first[1];
    return fmt::format("{} is in no entry of slot_mapping, but {}", describe(slot, head),
                       contents(slot, head, slot_in(before_, slot).select(0, head)));
  }

  std::string contents(int64_t slot, int64_t head, const Tensor& wanted) const {
    const Tensor row = slot_in(after_, slot).select(0, head);
    if (!compare_bits(row, slot_in(before_, slot).select(0, head))) {
      return "still has its old contents";
    }
    if (std::ranges::equal(row.values(), wanted.values(), same_value)) {
      return "has lost the sign of a zero or the payload of a NaN, as arithmetic or a cast may";
    }
    if (!find_element(row, [](double value) { return value != 0; })) {
      return "holds zeros";
    }
    if (const auto source = token_that_holds(row, head)) {
      return *source;
    }
    const BitDifference difference = compare_bits(row, wanted).value();
    return fmt::format("is wrong in {} of its {} channels, from channel {} on", difference.count,
                       row.size(), difference.first[0]);
  }

  std::optional<std::string> token_that_holds(const Tensor& row, int64_t head) const {
    for (const char* name : {"k", "v"}) {
      const Tensor rows = reference::tokens_as_stored(problem_, name).select(1, head);
      for (int64_t token = 0; rows.dim(1) == row.size() && token < rows.dim(0); ++token) {
        if (!compare_bits(row, rows.select(0, token))) {
          return fmt::format("holds the {} of token {}, whose entry is {:.0f}", name, token,
                             slots_[token]);
        }
      }
    }
    return std::nullopt;
  }

  const Problem& problem_;
  std::string tokens_;
  std::string name_;
  const Tensor& before_;
  const Tensor& after_;
  const Tensor& answer_;
  std::vector<double> slots_;
};

bool is_right_for(const Problem& reading, const TensorMap& got) {
  return judge_bits(reading, got, reference::evaluate_exact(reading)).outcome == Outcome::pass;
}

// The first of the usual ways to misread the descales under which the result is right.
std::optional<std::string> misread_descales(const Problem& problem, const TensorMap& got) {
  const auto value_of = [&](const char* name) {
    return problem.find(name) != nullptr ? problem.input(name).values()[0] : 1;
  };
  const double k = value_of("k_descale");
  const double v = value_of("v_descale");
  const std::vector<std::tuple<const char*, double, double>> readings = {
      {"no descale", 1, 1},
      {"tokens multiplied by their descale, where they should be divided by it", 1 / k, 1 / v},
      {"k_descale for the values too", k, k},
      {"v_descale for the keys too", v, v},
      {"k_descale and v_descale exchanged", v, k}};
  for (const auto& [description, of_keys, of_values] : readings) {
    Problem reading = problem;
    reading.inputs["k_descale"] = Tensor::from_values(DType::f64, {1}, std::vector{of_keys});
    reading.inputs["v_descale"] = Tensor::from_values(DType::f64, {1}, std::vector{of_values});
    if ((of_keys != k || of_values != v) && is_right_for(reading, got)) {
      return std::string("the pools match ") + description;
    }
  }
  return std::nullopt;
}

// Whether the result is right for a kernel that takes the pools' memory for [P,S,Hkv,·].
bool has_slots_before_heads(const Problem& problem, const TensorMap& got) {
  const auto as_it_reads = [](const Tensor& pool) {
    return pool.reshape({pool.dim(0), pool.dim(2), pool.dim(1), pool.dim(3)}).swap_axes(1, 2);
  };
  Problem misread = problem;
  TensorMap pools;
  for (const TensorSpec& spec : problem.output_specs) {
    pools[spec.name] = as_it_reads(got.at(spec.name));
    misread.inputs[spec.name] = as_it_reads(problem.input(spec.name));
  }
  return is_right_for(misread, pools);
}

}  // namespace

Names explain_cache_append(const Problem& problem, const TensorMap& got) {
  const TensorMap answers =
      reference::answers_nearest_to(got, problem, reference::evaluate_exact(problem));
  Names lines = PoolInspector(problem, got, answers, "k").findings();
  if (lines.empty()) {
    lines = PoolInspector(problem, got, answers, "v").findings();
  }
  if (const auto misreading = misread_descales(problem, got)) {
    lines.push_back(*misreading);
  }
  if (has_slots_before_heads(problem, got)) {
    lines.emplace_back("it takes a page to hold its slots before its heads: try --layout bshd");
  }
  return lines;
}

}  // namespace attncheck::suites
