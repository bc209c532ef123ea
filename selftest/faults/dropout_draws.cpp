// The patterns of the kernels with dropout.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <random>

#include "core/hash.h"
#include "core/weighting.h"
#include "selftest/faults/weighting.h"

namespace attncheck::faults {
namespace {

struct WeightPlace {
  int64_t item;
  int64_t head;
  int64_t query;
  int64_t key;
};

// For each token, where its packed sequence starts.
Shape sequence_starts(const Tensor* offsets, int64_t tokens) {
  Shape starts(tokens);
  for (const double offset : offsets != nullptr ? offsets->values() : std::vector<double>()) {
    std::fill(starts.begin() + static_cast<int64_t>(offset), starts.end(), offset);
  }
  return starts;
}

Shape key_starts_of(const Problem& plain) {
  const Tensor* own = plain.find("cu_seqlens_k");
  return sequence_starts(own != nullptr ? own : plain.find("cu_seqlens"), plain.dim("Lk"));
}

class DropoutDraws {
 public:
  DropoutDraws(const Problem& plain, const Weighting& weighting, int64_t page_size)
      : plain_(plain), weighting_(weighting), page_size_(page_size) {}

  // To be asked in row-major order.
  bool keeps(const WeightPlace& at) {
    if (is_spared(at)) {
      return true;
    }
    if (misstep_ == Misstep::diagonal_always_dropped && at.query == at.key) {
      return false;
    }
    const uint64_t bits =
        weighting_.generator == Generator::stream ? twister_() : mix(stream_, counter_of(at));
    if (weighting_.generator == Generator::byte_threshold) {
      return static_cast<double>(bits >> 56) <= std::floor(255 * (1 - rate_));
    }
    return static_cast<double>(bits >> 11) * 0x1p-53 >= rate_;
  }

 private:
  uint64_t choose_stream() const {
    static std::atomic<uint64_t> calls = 0;
    switch (misstep_) {
      case Misstep::seed_ignored:
      case Misstep::seed_added_to_counter:
        return 0;
      case Misstep::seed_in_16_bits:
        return mix(1, seed_ % 65536);
      case Misstep::zero_seed_is_none:
        return seed_ == 0 ? mix(2, calls++) : mix(1, seed_);
      case Misstep::generator_advances:
        return mix(mix(1, seed_), calls++);
      case Misstep::seed_mixed_with_data: {
        const Tensor& q = plain_.input("q");
        return mix(mix(1, seed_), q.size() > 0 && q.at({0, 0, 0, 0}) > 0 ? 1 : 0);
      }
      default:
        return mix(1, seed_ + (misstep_ == Misstep::backward_other_seed ? 1 : 0));
    }
  }

  double choose_rate() const {
    const double rate = plain_.params.real(kDropoutP);
    switch (misstep_) {
      case Misstep::rate_is_share_to_keep:
        return 1 - rate;
      case Misstep::rate_a_tenth_too_high:
        return 1.1 * rate;
      case Misstep::rate_in_4_bits:
        return std::round(16 * rate) / 16;
      case Misstep::dropped_twice:
        return rate * (2 - rate);
      default:
        return rate;
    }
  }

  bool is_spared(const WeightPlace& at) const {
    return (misstep_ == Misstep::partial_tile_undropped && keys_ > 64 &&
            at.key >= keys_ / 64 * 64) ||
           (misstep_ == Misstep::one_query_undropped && queries_ == 1) ||
           (misstep_ == Misstep::first_lane_undropped && at.key % 8 == 0) ||
           misstep_ == Misstep::backward_without_dropout;
  }

  // The place whose number a weight gets.
  WeightPlace source_of(WeightPlace at) const {
    switch (misstep_) {
      case Misstep::heads_share_draws:
        return {at.item, 0, at.query, at.key};
      case Misstep::group_shares_draws:
      case Misstep::backward_draws_of_group:
        return {at.item, at.head / group_ * group_, at.query, at.key};
      case Misstep::items_share_draws:
        return {0, at.head, at.query, at.key};
      case Misstep::queries_share_draws:
        return {at.item, at.head, 0, at.key};
      case Misstep::query_tiles_share_draws:
        return {at.item, at.head, at.query % 64, at.key};
      case Misstep::late_queries_wrap:
        return {at.item, at.head, at.query % 2048, at.key};
      case Misstep::key_tiles_share_draws:
        return {at.item, at.head, at.query, at.key % 128};
      case Misstep::late_keys_wrap:
        return {at.item, at.head, at.query, at.key % 2048};
      case Misstep::key_pairs_share_draws:
        return {at.item, at.head, at.query, at.key / 2};
      case Misstep::sequences_share_draws:
        return {at.item, at.head, at.query - query_starts_[at.query], at.key - key_starts_[at.key]};
      case Misstep::pages_share_draws:
        return {at.item, at.head, at.query, (at.key - key_starts_[at.key]) % page_size_};
      case Misstep::counter_symmetric:
        return {at.item, at.head, std::min(at.query, at.key), std::max(at.query, at.key)};
      case Misstep::backward_counter_transposed:
        return {at.item, at.head, at.key, at.query};
      default:
        return at;
    }
  }

  uint64_t counter_of(const WeightPlace& place) const {
    const WeightPlace at = source_of(place);
    const int64_t head = at.item * heads_ + at.head;
    const int64_t row_stride = misstep_ == Misstep::row_stride_from_queries ? queries_ : keys_;
    const int64_t head_stride = misstep_ == Misstep::head_stride_missing ? 1 : queries_ * keys_;
    const auto counter = static_cast<uint64_t>(head * head_stride + at.query * row_stride + at.key);
    if (misstep_ == Misstep::seed_added_to_counter) {
      return counter + seed_;
    }
    return misstep_ == Misstep::counter_in_16_bits ? counter % 65536 : counter;
  }

  const Problem& plain_;
  const Weighting& weighting_;
  int64_t page_size_;
  Misstep misstep_ = weighting_.misstep;
  int64_t heads_ = plain_.dim("Hq");
  int64_t group_ = heads_ / plain_.dim("Hkv");
  int64_t queries_ = plain_.dim("Lq");
  int64_t keys_ = plain_.dim("Lk");
  Shape query_starts_ = sequence_starts(plain_.find("cu_seqlens"), queries_);
  Shape key_starts_ = key_starts_of(plain_);
  uint64_t seed_ = plain_.params.integer(kDropoutSeed);
  uint64_t stream_ = choose_stream();
  double rate_ = choose_rate();
  std::mt19937_64 twister_{seed_};
};

template <class Keeps>
Tensor pattern_where(const Problem& plain, Keeps keeps) {
  const Shape n = {plain.dim("B"), plain.dim("Hq"), plain.dim("Lq"), plain.dim("Lk")};
  Tensor pattern = Tensor::zeros(DType::boolean, n);
  std::byte* flag = pattern.data();
  for (int64_t row = 0; row < n[0] * n[1] * n[2]; ++row) {
    WeightPlace at = {row / n[2] / n[1], row / n[2] % n[1], row % n[2], 0};
    for (; at.key < n[3]; ++at.key) {
      *flag++ = keeps(at) ? std::byte{1} : std::byte{0};
    }
  }
  return pattern;
}

Tensor pattern_as_read(const Problem& plain, Misstep misstep) {
  const Tensor keep = plain.input(kKeep).contiguous();
  const Shape strides = row_major_strides(keep.shape());
  const Shape key_starts = key_starts_of(plain);
  return pattern_where(plain, [&](WeightPlace at) {
    at.item = misstep == Misstep::keep_of_first_item ? 0 : at.item;
    at.head = misstep == Misstep::keep_of_first_head ? 0 : at.head;
    at.key -= misstep == Misstep::keep_without_key_offset ? key_starts[at.key] : 0;
    const int64_t row = at.item * strides[0] + at.head * strides[1] + at.query * strides[2];
    return (keep.data()[row + at.key] != std::byte{0}) != (misstep == Misstep::keep_inverted);
  });
}

}  // namespace

Tensor pattern_for(const Problem& plain, const Weighting& weighting, int64_t page_size) {
  if (plain.find(kKeep) != nullptr) {
    return pattern_as_read(plain, weighting.misstep);
  }
  DropoutDraws draws(plain, weighting, page_size);
  return pattern_where(plain, [&](const WeightPlace& at) { return draws.keeps(at); });
}

}  // namespace attncheck::faults
