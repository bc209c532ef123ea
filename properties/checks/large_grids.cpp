#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <mutex>

#include "core/weighting.h"
#include "properties/checks/derived_cases.h"
#include "properties/checks/large.h"
#include "properties/checks/repetition.h"
#include "properties/checks/sparse.h"
#include "properties/variants/suite.h"
#include "reference/sequences.h"

namespace attncheck {
namespace {

// A gibibyte of tensors, on which a kernel on a CPU takes some ten seconds.
constexpr double kMostLargeBytes = 0x1p33;
// Four copies on the way to a worker and back, and two in f32 for a kernel's temporaries.
constexpr double kCopiesOfTensors = 8;
// A whole-matrix kernel holds scores, weights and their gradient in f32.
constexpr double kBytesPerScore = 12;
// A packed call is cut into one Problem for each sequence.
constexpr double kBytesPerSequence = 8192;

double read_memory_limit() {
  double limit = kMostLargeBytes;
  std::ifstream info("/proc/meminfo");
  double kibibytes = 0;
  for (std::string word; info >> word;) {
    if (word == "MemAvailable:" && info >> kibibytes) {
      limit = std::min(limit, kibibytes * 1024 / 2);
    }
  }
  // A container's limit is not in /proc/meminfo.
  if (double bytes = 0; std::ifstream("/sys/fs/cgroup/memory.max") >> bytes) {
    limit = std::min(limit, bytes / 2);
  }
  return limit;
}

double memory_limit() {
  static const double limit = read_memory_limit();
  return limit;
}

// One way to pass the limit of a grid.
struct Grid {
  std::string what;
  Repetition repetition;
  double bytes;
};

// Of one kind, from the most telling to the cheapest. The first that fits in memory runs.
using LargeGrids = std::vector<Grid>;

int64_t size_or(const Dims& dims, const std::string& name, int64_t fallback) {
  return dims.contains(name) ? dims.at(name) : fallback;
}

class GridPlanner {
 public:
  explicit GridPlanner(const Subject& subject)
      : limits_(subject.limits),
        heads_(subject.problem().variant->dims_counting({Counts::heads, Counts::query_heads})) {}

  std::vector<LargeGrids> plan(const Problem& subject) const {
    const auto block = smallest_block(subject);
    if (!block) {
      return {};
    }
    std::vector<LargeGrids> kinds = {
        past("batch items", *block, {"B", "M"}, size_of(*block, {"B"})), sequences(*block),
        rows(*block)};
    if (block->variant->has_layout()) {
      kinds.push_back(past("heads", *block, heads_, size_of(*block, heads_)));
      kinds.push_back(batch_times_heads(*block));
    }
    std::erase_if(kinds, [](const LargeGrids& grids) { return grids.empty(); });
    return kinds;
  }

 private:
  // Of the first of `dims` that it has, or 0.
  static int64_t size_of(const Problem& problem, const Names& dims) {
    const auto found = std::ranges::find_if(
        dims, [&](const std::string& dim) { return problem.dims.contains(dim); });
    return found == dims.end() ? 0 : problem.dim(*found);
  }

  std::optional<Problem> smallest_block(const Problem& subject) const {
    std::optional<Problem> block = subject;
    if (reference::is_packed(subject)) {
      const auto parts = reference::sequences_of(subject);
      const auto work = [](const reference::Sequence& one) {
        return one.queries.size() * one.keys.size();
      };
      block = if_allowed(std::ranges::max(parts, {}, work).problem.to_case(), limits_);
    }
    if (!block || element_count(block->output_specs[0].shape) == 0) {
      return std::nullopt;
    }
    // Two of each keep the axes apart, and RoPE needs an even number of channels.
    const std::pair<Names, int64_t> cuts[] = {{{"B"}, 1},  {heads_, 1}, {{"Lq", "Lk", "L", "T"}, 2},
                                              {{"Lq"}, 2}, {{"Lk"}, 2}, {{"D", "Dv"}, 4},
                                              {{"D"}, 4},  {{"Dv"}, 4}, {{"C"}, 4}};
    for (const auto& [dims, size] : cuts) {
      block = cut_to(*block, dims, size, limits_).value_or(*block);
    }
    return block;
  }

  std::optional<int64_t> allowed_repeats(const Problem& block, const Names& dims,
                                         int64_t least) const {
    // Far enough for any step in --dim that is in use.
    constexpr int64_t kReach = 1024;
    for (int64_t repeats = least; repeats < least + kReach; ++repeats) {
      if (limits_.dims.allows_all(Repetition::dims_after(block, dims, repeats))) {
        return repeats;
      }
    }
    return std::nullopt;
  }

  // Enough repeats of a block that counts `each` to pass 65,535 times `tile`.
  LargeGrids past(const std::string& what, const Problem& block, const Names& dims, int64_t each,
                  int64_t tile = 1) const {
    // Some to spare, so that several blocks lie on the far side.
    constexpr int64_t kSpare = 8;
    const auto repeats =
        each == 0 ? std::nullopt
                  : allowed_repeats(block, dims, (kLargestGrid + 1) * tile / each + kSpare);
    const auto tells_repeats_apart = [&](const std::string& dim) {
      return block.mods.vary_along(dim);
    };
    if (!repeats || std::ranges::any_of(dims, tells_repeats_apart)) {
      return {};
    }
    const Repetition repetition(block, dims, *repeats, limits_);
    const int64_t keys = size_or(block.dims, "Lk", size_or(block.dims, "P+L", 0));
    const int64_t queries =
        element_count(block.output_specs[0].shape) / block.output_specs[0].row_width();
    const double extra = kBytesPerScore * static_cast<double>(queries * keys) +
                         (contains(dims, "N") ? kBytesPerSequence : 0);
    return {{what, repetition,
             kCopiesOfTensors * repetition.bytes() + extra * static_cast<double>(*repeats)}};
  }

  // Neither factor alone passes the limit.
  LargeGrids batch_times_heads(const Problem& block) const {
    for (int64_t factor = 128; factor >= 1; factor /= 2) {
      if (!limits_.dims.allows_all(Repetition::dims_after(block, heads_, factor))) {
        continue;
      }
      const Problem wide = Repetition(block, heads_, factor, limits_).build();
      for (const int64_t heads : {size_of(wide, heads_), size_of(wide, {"Hq"})}) {
        LargeGrids grids = past("batch items times heads", wide, {"B"}, wide.dim("B") * heads);
        if (heads > 1 && !grids.empty()) {
          return grids;
        }
      }
    }
    return {};
  }

  LargeGrids sequences(const Problem& block) const {
    // A pack's dropout pattern would have a row and a column for each of 65,536 sequences.
    if (!contains(block.absent, "cu_seqlens") || block.find(kKeep) != nullptr) {
      return {};
    }
    Case pack = without_inputs(block, {"mask", "bias", "kv_len"});
    const auto offsets = [&](const Names& dims) {
      return Tensor::from_values(DType::i64, {2}, {{0, static_cast<double>(size_of(block, dims))}});
    };
    pack.inputs["cu_seqlens"] = offsets({"Lq", "L"});
    if (size_of(block, {"Lq"}) != size_of(block, {"Lk"})) {
      pack.inputs["cu_seqlens_k"] = offsets({"Lk"});
    }
    const auto packed = if_allowed(pack, limits_);
    return packed ? past("packed sequences", *packed, {"N", "L", "Lq", "Lk"}, 1) : LargeGrids();
  }

  // Only rows that do not depend on where they stand can be repeated.
  std::optional<Problem> with_free_rows(const Problem& block) const {
    if (contains(block.variant->dims_that_are(DimTrait::independent), "L") ||
        block.find("positions") != nullptr) {
      return block;
    }
    Case free = without_inputs(block, {"alibi_slopes", "block_mask"});
    if (contains(block.absent, "positions")) {
      free.inputs["positions"] = Tensor::zeros(DType::i64, {block.dim("B"), block.dim("L")});
      free.inputs["positions"].fill(static_cast<double>(block.dim("L")));
      return if_allowed(free, limits_);
    }
    if (!block.dims.contains("Lq")) {
      return std::nullopt;
    }
    free.params = free.params.without("attention_chunk")
                      .with_flag("causal", false)
                      .with_integer("window_left", std::nullopt)
                      .with_integer("window_right", std::nullopt);
    return if_allowed(free, limits_);
  }

  LargeGrids rows(const Problem& block) const {
    const auto free = with_free_rows(block);
    const Names dims = {"Lq", "L"};
    LargeGrids grids;
    // The usual heights of a tile, and a row at a time.
    for (const int64_t tile : free ? Shape{128, 64, 32, 16, 1} : Shape()) {
      const std::string what = tile == 1 ? "rows" : fmt::format("tiles of {} rows", tile);
      std::ranges::copy(past(what, *free, dims, size_of(*free, dims), tile),
                        std::back_inserter(grids));
    }
    return grids;
  }

  const Limits& limits_;
  Names heads_;
};

void check_first_that_fits(Trial& trial, const LargeGrids& grids) {
  const auto fits =
      std::ranges::find_if(grids, [](const Grid& grid) { return grid.bytes <= memory_limit(); });
  if (fits != grids.begin()) {
    const Grid& nearest = *std::prev(fits);
    trial.leave_out(fmt::format("more than 65,535 {} would take {:.1f} GiB, and --large has {:.1f}",
                                nearest.what, in_gibibytes(nearest.bytes),
                                in_gibibytes(memory_limit())));
  }
  if (fits == grids.end()) {
    return;
  }
  // One at a time, so that the stated memory holds on any number of threads.
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Problem big = fits->repetition.build();
  const std::string when =
      fmt::format("with more than 65,535 {} ({})", fits->what, big.describe_dims());
  if (const auto got = trial.run(big, when)) {
    fits->repetition.expect_right(trial, *got, when);
  } else {
    trial.leave_out(fmt::format("with more than 65,535 {}: {}", fits->what, trial.skip_reason()));
  }
}

}  // namespace

Check large_grids(Subject& subject) {
  return [kinds = GridPlanner(subject).plan(subject.problem())](Trial& trial) {
    for (const LargeGrids& grids : kinds) {
      check_first_that_fits(trial, grids);
    }
  };
}

std::string describe_large_memory() {
  return fmt::format(
      "--large: grids past 65,535 take up to {:.1f} GiB, one at a time. Offsets past 2^32 take "
      "address space only, but on a GPU up to 11 GiB for a 16-bit tensor and 22 for f32. What does "
      "not fit is skipped.",
      in_gibibytes(memory_limit()));
}

}  // namespace attncheck
