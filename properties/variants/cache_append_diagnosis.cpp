#include "properties/variants/cache_append_diagnosis.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>

#include "judge/bits.h"
#include "judge/score.h"
#include "reference/evaluate.h"

namespace attncheck::suites {
namespace {

// One of the two pools, before and after the call.
class PoolInspector {
 public:
  PoolInspector(const Problem& problem, const TensorMap& got, const std::string& tokens)
      : problem_(problem),
        tokens_(tokens),
        name_(tokens + "_cache"),
        before_(problem.input(name_)),
        after_(got.at(name_)),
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
      const Tensor wanted = problem_.input(tokens_).select(0, token);
      if (const auto difference = compare_bits(slot_in(after_, slot), wanted)) {
        const int64_t head = difference->first[0];
        return fmt::format("{} should hold token {}, and {}", describe(slot, head), token,
                           contents(slot, head, wanted.select(0, head)));
      }
    }
    return std::nullopt;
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
      const Tensor rows = problem_.input(name).select(1, head);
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
  std::vector<double> slots_;
};

// Whether the result is right for a kernel that takes the pools' memory for [P,S,Hkv,·].
bool has_slots_before_heads(const Problem& problem, const TensorMap& got) {
  const auto as_it_reads = [](const Tensor& pool) {
    return pool.reshape({pool.dim(0), pool.dim(2), pool.dim(1), pool.dim(3)}).swap_axes(1, 2);
  };
  Problem misread = problem;
  for (const TensorSpec& spec : problem.output_specs) {
    misread.inputs[spec.name] = as_it_reads(problem.input(spec.name));
  }
  return std::ranges::none_of(reference::evaluate_exact(misread), [&](const auto& answer) {
    return compare_bits(as_it_reads(got.at(answer.first)), answer.second).has_value();
  });
}

}  // namespace

Names explain_cache_append(const Problem& problem, const TensorMap& got) {
  Names lines = PoolInspector(problem, got, "k").findings();
  if (lines.empty()) {
    lines = PoolInspector(problem, got, "v").findings();
  }
  if (has_slots_before_heads(problem, got)) {
    lines.emplace_back("it takes a page to hold its slots before its heads: try --layout bshd");
  }
  return lines;
}

}  // namespace attncheck::suites
