// Softmax on a paged cache: each sequence's rows are loaded slot by slot for the plain kernel.
#include <algorithm>
#include <cstring>

#include "selftest/faults/kernels.h"
#include "selftest/faults/page_walk.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// The strides with which the kernel addresses a pool.
Shape believed_strides(const Problem& paged, const Tensor& pool, const Quirks& quirks) {
  Shape strides = pool.strides();
  if (quirks.has(pool_strides_ignored)) {
    return row_major_strides(pool.shape());
  }
  if (quirks.has(pool_slots_before_heads)) {
    return {strides[0], pool.dim(3) * strides[3], pool.dim(1) * pool.dim(3) * strides[3],
            strides[3]};
  }
  if (quirks.has(pages_taken_as_adjacent)) {
    strides[0] = pool.dim(1) * pool.dim(2) * pool.dim(3);
  } else if (quirks.has(value_pages_use_key_stride)) {
    strides[0] = paged.input("k").strides()[0];
  }
  return strides;
}

// [1,Hkv,slots,·]. Where a real kernel would leave the pool's memory, this one wraps around in it.
Tensor load_slots(const Problem& paged, const char* name, const std::vector<Slot>& slots,
                  const Quirks& quirks) {
  const Tensor& pool = paged.input(name);
  const Shape strides = believed_strides(paged, pool, quirks);
  const Tensor rows = Tensor::zeros(pool.dtype(), {1, pool.dim(1), std::ssize(slots), pool.dim(3)});
  int64_t lowest = 0;
  int64_t span = 1;
  for (int axis = 0; axis < pool.rank(); ++axis) {
    const int64_t reach = (pool.dim(axis) - 1) * pool.strides()[axis];
    lowest += std::min<int64_t>(reach, 0);
    span += std::abs(reach);
  }
  const int64_t bytes = byte_size(pool.dtype());
  const int64_t run = strides[3] == 1 ? pool.dim(3) : 1;
  std::byte* to = rows.data();
  for (int64_t head = 0; head < pool.dim(1) && pool.size() > 0; ++head) {
    for (const Slot& slot : slots) {
      const int64_t row = slot.page * strides[0] + head * strides[1] + slot.offset * strides[2];
      for (int64_t channel = 0; channel < pool.dim(3); channel += run, to += run * bytes) {
        const int64_t place = std::abs(row + channel * strides[3] - lowest) % (span - run + 1);
        std::memcpy(to, pool.data() + (lowest + place) * bytes, run * bytes);
      }
    }
  }
  return rows;
}

// Adds 0 times each of the `unused` rows to the last of `rows`, so that only NaN and Inf matter.
void add_times_zero(const Tensor& unused, const Tensor& rows) {
  const auto spoiled = find_element(unused, [](double x) { return !std::isfinite(x); });
  if (spoiled && rows.dim(2) > 0) {
    rows.set({0, (*spoiled)[1], rows.dim(2) - 1, (*spoiled)[3]}, NAN);
  }
}

// One batch item's part of a mask or a bias, for so many keys. Past its end, its last key repeats.
Tensor scores_of(const Tensor& tensor, int64_t item, int64_t keys) {
  Tensor own = tensor.rank() == 4 && tensor.dim(0) > 1 ? tensor.select(0, item) : tensor;
  if (own.rank() == 0 || own.dim(-1) == 1) {
    return own;
  }
  const int last = own.rank() - 1;
  if (keys <= own.dim(last)) {
    return own.slice(last, 0, keys);
  }
  Shape extra = own.shape();
  extra[last] = keys - own.dim(last);
  if (own.dim(last) == 0) {
    return Tensor::zeros(own.dtype(), extra);
  }
  return concatenate({own, own.slice(last, own.dim(last) - 1, own.dim(last)).broadcast_to(extra)},
                     last);
}

class PagedRun {
 public:
  PagedRun(const Problem& paged, const Quirks& quirks)
      : paged_(paged), quirks_(quirks), walker_(paged, quirks_) {
    quirks_.storage = paged.storage;
    const int64_t page_size = paged.dim("S");
    quirks_.tile_keys = quirks.tiles_are_pages ? page_size : quirks.tile_keys;
    quirks_.split_keys = quirks.split_pages * page_size;
  }

  void fill(const TensorMap& outputs) {
    for (int64_t n = 0; n < walker_.sequences(); ++n) {
      const SequenceWalk walk = walker_.walk(n);
      const TensorMap own = {{"out", queries_of(outputs.at("out"), n)},
                             {"lse", queries_of(outputs.at("lse"), n)}};
      run_adjusted_softmax(load(n, walk), own, quirks_,
                           [&](SoftmaxHead& head) { place_queries(n, walk.length, head); });
    }
  }

 private:
  bool is_packed() const { return paged_.find("cu_seqlens") != nullptr; }

  Tensor queries_of(const Tensor& tensor, int64_t n) const {
    const int64_t item = is_packed() ? 0 : n;
    const int64_t first = walker_.first_query(n);
    return tensor.slice(0, item, item + 1).slice(2, first, first + walker_.query_counts()[n]);
  }

  Problem load(int64_t n, const SequenceWalk& walk) const {
    Case alone{"softmax",
               paged_.params,
               {{"q", queries_of(paged_.input("q"), n)},
                {"k", load_slots(paged_, "k", walk.keys, quirks_)},
                {"v", load_slots(paged_, "v", walk.values, quirks_)}}};
    if (quirks_.has(unused_keys_masked_by_adding)) {
      add_times_zero(load_slots(paged_, "k", walk.loaded_in_vain, quirks_), alone.inputs["k"]);
    } else if (quirks_.has(unused_values_times_zero) || quirks_.has(unused_pages_times_zero)) {
      add_times_zero(load_slots(paged_, "v", walk.loaded_in_vain, quirks_), alone.inputs["v"]);
    }
    for (const char* name : {"mask", "bias"}) {
      if (const Tensor* tensor = paged_.find(name)) {
        alone.inputs[name] = scores_of(*tensor, n, std::ssize(walk.keys));
      }
    }
    for (const char* name : {"sinks", "alibi_slopes"}) {
      if (const Tensor* tensor = paged_.find(name)) {
        alone.inputs[name] = *tensor;
      }
    }
    return validate(alone);
  }

  void place_queries(int64_t n, int64_t length, SoftmaxHead& head) const {
    const std::vector<int64_t>& counts = walker_.query_counts();
    const int64_t queries =
        quirks_.has(positions_from_longest_query) ? std::ranges::max(counts) : counts[n];
    const bool starts_anew =
        quirks_.has(prefill_ignores_context) && queries > 1 && std::ranges::count(counts, 1) > 0;
    const bool at_end = paged_.params.word("align") == "bottom_right" && !starts_anew;
    head.first_position = at_end ? length - queries : 0;
    if (quirks_.has(decode_chosen_by_first_sequence) && counts[0] == 1 && queries > 1) {
      head.causal = false;
    }
    if (quirks_.has(window_starts_at_page) && head.window_left && queries == 1) {
      const int64_t first_key = std::max<int64_t>(head.first_position - *head.window_left, 0);
      *head.window_left += first_key % paged_.dim("S");
    }
  }

  const Problem& paged_;
  Quirks quirks_;
  PageWalker walker_;
};

}  // namespace

ImplementationPtr paged_with_quirks(Traits traits, const Quirks& quirks) {
  const Kernel kernel = [quirks](const Problem& problem, const TensorMap& outputs) {
    if (problem.storage == DType::f64) {
      throw Unsupported("it computes in f32");
    }
    if (problem.find("block_table") == nullptr && problem.find("kv_indptr") == nullptr) {
      throw Unsupported("it takes only a paged cache");
    }
    PagedRun(problem, quirks).fill(outputs);
  };
  traits.asks_for = {"block_table", "kv_indptr"};
  return make_implementation(std::move(traits), {{"softmax", kernel}});
}

}  // namespace attncheck::faults
