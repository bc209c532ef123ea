#include "selftest/faults/cache_append.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "selftest/faults/append_codes.h"
#include "selftest/faults/kernels.h"

namespace attncheck::faults {
namespace {

// Elements in one vector store, and tokens in one tile.
constexpr int64_t kAppendVector = 8;
constexpr int64_t kAppendTile = 16;
// CUDA's limits on the threads of a block, and on the second axis of a grid.
constexpr int64_t kThreadsInBlock = 1024;
constexpr int64_t kBlocksInGrid = 65535;

// Writes one element at a time. A wrong address wraps around inside the pool.
class PoolWriter {
 public:
  PoolWriter(Slip slip, const Problem& problem, const Tensor& pool)
      : slip_(slip),
        problem_(problem),
        pool_(pool),
        slots_(problem.input("slot_mapping").values()),
        heads_(pool.dim(1)),
        page_size_(pool.dim(2)),
        width_(pool.dim(3)) {}

  void write(const Tensor& given) const {
    const Tensor tokens = as_loaded(given);
    for (int64_t token = 0; token < std::ssize(slots_); ++token) {
      if ((slip_ == Slip::stops_at_padding && slots_[token] < 0) ||
          (slip_ == Slip::one_grid_of_tokens && token == kBlocksInGrid)) {
        return;
      }
      for (int64_t head = 0; head < heads_ && !skips(token); ++head) {
        write_row(tokens, token, head);
      }
    }
  }

 private:
  Tensor as_loaded(const Tensor& given) const {
    if (slip_ == Slip::token_strides_ignored) {
      return {given.dtype(), given.shape(), row_major_strides(given.shape()), given.data(),
              std::make_shared<Tensor>(given)};
    }
    if (slip_ == Slip::zero_added) {
      std::vector<double> values = given.values();
      for (double& value : values) {
        value += 0.0;
      }
      return Tensor::from_values(given.dtype(), given.shape(), values);
    }
    return (slip_ == Slip::through_f16 ? given.cast(DType::f16) : given)
        .cast(given.dtype())
        .contiguous();
  }

  bool skips(int64_t token) const {
    switch (slip_) {
      case Slip::negative_wraps:
      case Slip::negative_clamped:
        return false;
      case Slip::only_minus_one_skipped:
        return slots_[token] == -1;
      case Slip::slot_zero_skipped:
        return slots_[token] <= 0;
      default:
        return slots_[token] < 0;
    }
  }

  int64_t slot_of(int64_t token) const {
    const auto slot = static_cast<int64_t>(slots_[token]);
    const int64_t count = pool_.dim(0) * page_size_;
    if (slot < 0) {
      return slip_ == Slip::negative_clamped ? 0 : (slot % count + count) % count;
    }
    return slip_ == Slip::slot_in_16_bits ? static_cast<uint16_t>(slot) : slot;
  }

  // Of the row's first element.
  int64_t address_of(int64_t token, int64_t head) const {
    const int64_t slot = slot_of(token);
    const int64_t divisor = slip_ == Slip::page_size_assumed ? kAppendTile : page_size_;
    const int64_t offset = slip_ == Slip::offset_masked ? slot & (page_size_ - 1) : slot % divisor;
    int64_t page = slot / divisor;
    if (slip_ == Slip::page_in_16_bits) {
      page = static_cast<uint16_t>(page);
    } else if (slip_ == Slip::page_kept_for_tile) {
      page = slot_of(token / kAppendTile * kAppendTile) / page_size_;
    }
    const int64_t row =
        slip_ == Slip::slots_before_heads ? offset * heads_ + head : head * page_size_ + offset;
    return (page * heads_ * page_size_ + row) * width_;
  }

  int64_t channels_written(int64_t head) const {
    switch (slip_) {
      case Slip::values_as_wide_as_keys:
        return std::min(width_, problem_.dim("D"));
      case Slip::channel_tail_dropped:
        return width_ > kAppendVector ? width_ / kAppendVector * kAppendVector : width_;
      case Slip::one_block_of_threads:
        return std::clamp<int64_t>(kThreadsInBlock - head * width_, 0, width_);
      default:
        return width_;
    }
  }

  // Elements after the row that become 0.
  int64_t channels_cleared(int64_t token) const {
    if (slip_ == Slip::new_page_cleared && slot_of(token) % page_size_ == 0) {
      return (page_size_ - 1) * width_;
    }
    const bool spills = slip_ == Slip::store_spills && width_ > kAppendVector;
    return spills ? (kAppendVector - width_ % kAppendVector) % kAppendVector : 0;
  }

  void write_row(const Tensor& tokens, int64_t token, int64_t head) const {
    const int64_t bytes = byte_size(pool_.dtype());
    const int64_t size = pool_.size();
    const int64_t first = address_of(token, head);
    const std::byte* row = tokens.data() + (token * heads_ + head) * width_ * bytes;
    for (int64_t c = 0; c < channels_written(head); ++c) {
      const int64_t address = (first + c) % size;
      if (slip_ != Slip::blended || std::isfinite(pool_.at(unravel(address, pool_.shape())))) {
        std::memcpy(pool_.data() + address * bytes, row + c * bytes, bytes);
      } else {
        pool_.set(unravel(address, pool_.shape()), NAN);
      }
    }
    for (int64_t c = 0; c < channels_cleared(token); ++c) {
      std::memset(pool_.data() + (first + width_ + c) % size * bytes, 0, bytes);
    }
  }

  Slip slip_;
  const Problem& problem_;
  const Tensor& pool_;
  std::vector<double> slots_;
  int64_t heads_;
  int64_t page_size_;
  int64_t width_;
};

}  // namespace

void append_with(Slip slip, const Problem& problem, const TensorMap& outputs) {
  for (const std::string tokens : {"k", "v"}) {
    const Tensor& pool = outputs.at(tokens + "_cache");
    pool.copy_from(problem.input(tokens + "_cache"));
    if (slip == Slip::stale_nan_rewritten) {
      std::vector<double> values = pool.values();
      std::ranges::replace_if(
          values, [](double value) { return std::isnan(value); }, NAN);
      pool.assign(values);
    }
    if (pool.size() > 0 && (slip != Slip::values_skipped || tokens == "k")) {
      PoolWriter(slip, problem, pool).write(tokens_for_pool(problem, tokens));
    }
  }
}

void run_cache_append(const Problem& problem, const TensorMap& outputs, const Quirks& /*quirks*/) {
  append_with(Slip::none, problem, outputs);
}

}  // namespace attncheck::faults
