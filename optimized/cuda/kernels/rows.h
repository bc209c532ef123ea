// Kernels that reduce along rows: the norms, pooling and the axial gate. Up to a warp shares each
// row.
#pragma once

#include "optimized/cuda/kernels/memory.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// A thread's share of a row. Threads past the last row get an empty share, and still shuffle.
struct RowShare {
  int lanes;
  int lane;
  int64_t row;
  int64_t width;

  // About two octets per lane.
  ATTNCHECK_ANYWHERE static int lanes_for(int64_t width) {
    int lanes = 1;
    while (lanes < kWarp && int64_t{2} * kOctet * lanes < width) {
      lanes *= 2;
    }
    return lanes;
  }

  static int64_t blocks(int64_t rows, int64_t width) {
    return ceil_div(rows, kThreads / lanes_for(width));
  }

  ATTNCHECK_DEVICE RowShare(int64_t block, int64_t rows, int64_t row_width)
      : lanes(lanes_for(row_width)),
        lane(thread_index() % lanes),
        row(block * (kThreads / lanes) + thread_index() / lanes),
        width(row < rows ? row_width : 0) {}
};

struct NormRows {
  static constexpr int kResidentBlocks = 8;
  static constexpr int kSharedBytes = 0;

  static int64_t blocks(const Norm& p) { return RowShare::blocks(p.rows, p.channels); }

  // Calls visit(column, count, octet).
  template <class Visit>
  ATTNCHECK_DEVICE static void each_octet(const Norm& p, const RowShare& share, Visit visit) {
    const int first = share.lane * kOctet;
    const int step = share.lanes * kOctet;
    ATTNCHECK_KEEP_LOOP
    for (int64_t column = first; column < share.width; column += step) {
      const int count = clip(share.width - column, kOctet);
      visit(column, count, load_octet(p.x, share.row * p.channels + column, count));
    }
  }

  template <class Term>
  ATTNCHECK_DEVICE static float mean_of(const Norm& p, const RowShare& share, Term term) {
    float sum = 0;
    each_octet(p, share, [&](int64_t, int count, const Octet& x) {
      ATTNCHECK_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        sum += i < count ? term(x.at[i]) : 0;
      }
    });
    return sum_across(share.lanes, sum) / static_cast<float>(p.channels);
  }

  ATTNCHECK_DEVICE static void run(const Norm& p, int64_t block) {
    const RowShare share(block, p.rows, p.channels);
    const float mean = p.centered ? mean_of(p, share, [](float x) { return x; }) : 0;
    const float variance = mean_of(p, share, [&](float x) { return (x - mean) * (x - mean); });
    const float factor = 1 / sqrtf(variance + p.epsilon);
    each_octet(p, share, [&](int64_t column, int count, Octet x) {
      update(x, [&](int, float value) { return (value - mean) * factor; });
      if (exists(p.weight)) {
        const Octet weight = load_octet(p.weight, column, count);
        update(x, [&](int i, float value) { return value * weight.at[i]; });
      }
      add_from(x, p.bias, column, count);
      store_octet(p.out, share.row * p.channels + column, count, x);
    });
  }
};

// A row here is the cells that go into one octet of the result.
struct PoolRows {
  static constexpr int kResidentBlocks = 8;
  static constexpr int kSharedBytes = 0;

  ATTNCHECK_ANYWHERE static int64_t rows(const Pool& p) {
    return p.items * p.presence.length * ceil_div(p.channels, kOctet);
  }

  static int64_t blocks(const Pool& p) {
    return RowShare::blocks(rows(p), p.presence.outer * p.presence.inner);
  }

  ATTNCHECK_DEVICE static void run(const Pool& p, int64_t block) {
    const Presence& lattice = p.presence;
    const RowShare share(block, rows(p), lattice.outer * lattice.inner);
    int64_t item = share.row;
    const int64_t channel = peel(item, ceil_div(p.channels, kOctet)) * kOctet;
    const int64_t place = peel(item, lattice.length);
    const int count = clip(p.channels - channel, kOctet);

    Octet sums{};
    int64_t present_cells = 0;
    for (int64_t line = share.lane; line < share.width; line += share.lanes) {
      int64_t outer = line;
      const int64_t inner = peel(outer, lattice.inner);
      const bool present = is_present(lattice, outer, inner, place);
      present_cells += present ? 1 : 0;
      if (present || p.reads_absent) {
        const int64_t slice = (item * lattice.outer + outer) * lattice.length + place;
        add_from(sums, p.x, (slice * lattice.inner + inner) * p.channels + channel, count);
      }
    }
    const float divisor = fmaxf(1, sum_across(share.lanes, static_cast<float>(present_cells)));
    update(sums, [&](int, float sum) { return sum_across(share.lanes, sum) / divisor; });
    if (share.lane == 0 && share.width > 0) {
      store_octet(p.out, (item * lattice.length + place) * p.channels + channel, count, sums);
    }
  }
};

class GateRows {
 public:
  static constexpr int kResidentBlocks = 8;
  static constexpr int kSharedBytes = 0;

  static int64_t blocks(const Gate& p) {
    return RowShare::blocks(p.outer * p.inner * p.length, p.length);
  }

  ATTNCHECK_DEVICE static void run(const Gate& p, int64_t block) { GateRows(p, block).gate(); }

 private:
  // Both are the variant's own: leaky_relu's slope, and the share of Σ|K| at which ΣK has
  // cancelled.
  static constexpr float kLeak = 0.01F;
  static constexpr float kCancelled = 1e-3F;

  ATTNCHECK_DEVICE GateRows(const Gate& p, int64_t block)
      : p_(p), share_(block, p.outer * p.inner * p.length, p.length), outer_(share_.row) {
    query_ = peel(outer_, p.length);
    inner_ = peel(outer_, p.inner);
    scores_ = offset_of(p.scores, outer_ / p.scores_repeat, inner_, query_);
  }

  // Calls visit(key, logit) for the present keys.
  template <class Visit>
  ATTNCHECK_DEVICE void each_logit(Visit visit) const {
    ATTNCHECK_KEEP_LOOP
    for (int64_t key = share_.lane; key < share_.width; key += share_.lanes) {
      if (!is_present(p_.presence, outer_, inner_, key)) {
        continue;
      }
      float logit = exists(p_.scores.array) ? p_.scale * load(p_.scores.array, scores_ + key) : 0;
      if (exists(p_.bias)) {
        logit += load(p_.bias, query_ * p_.length + key);
      }
      if (exists(p_.gamma) && key == query_) {
        logit += load(p_.gamma, 0);
      }
      visit(key, logit);
    }
  }

  ATTNCHECK_DEVICE void gate() const {
    float top = -INFINITY;
    float total = 0;
    if (p_.kind == Gate::Kind::softmax) {
      each_logit([&](int64_t, float logit) { top = fmaxf(top, logit); });
      top = max_across(share_.lanes, top);
      each_logit([&](int64_t, float logit) { total += expf(logit - top); });
      total = sum_across(share_.lanes, total);
    }
    float sum = 0;
    float magnitude = 0;
    each_logit([&](int64_t key, float weight) {
      if (p_.kind == Gate::Kind::softmax) {
        weight = expf(weight - top) / total;
      } else if (p_.kind == Gate::Kind::leaky_relu && weight < 0) {
        weight *= kLeak;
      }
      sum += weight;
      magnitude += fabsf(weight);
      if (exists(p_.kernel)) {
        store(p_.kernel, share_.row * p_.length + key, weight);
      }
    });
    if (exists(p_.divisors)) {
      sum = sum_across(share_.lanes, sum);
      magnitude = sum_across(share_.lanes, magnitude);
      if (share_.lane == 0 && share_.width > 0) {
        *address<float>(p_.divisors, share_.row) = fabsf(sum) <= kCancelled * magnitude ? 1 : sum;
      }
    }
  }

  const Gate& p_;
  const RowShare share_;
  int64_t outer_;
  int64_t inner_;
  int64_t query_;
  int64_t scores_;
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
