// The softmax variant: from a problem's tensors to heads, and from the results to its outputs.
#include <algorithm>
#include <atomic>
#include <bit>
#include <numbers>
#include <utility>

#include "selftest/faults/kernels.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// The same memory under other strides, unless that would read outside the tensor's own span.
Tensor restrided(const Tensor& tensor, const Shape& strides) {
  int64_t slack = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.strides()[axis] < 0) {
      return tensor;
    }
    slack += (tensor.dim(axis) - 1) * (tensor.strides()[axis] - strides[axis]);
  }
  return slack < 0 ? tensor : Tensor(tensor.dtype(), tensor.shape(), strides, tensor.data(), {});
}

Tensor queries(const Problem& problem, const Quirks& quirks) {
  const Tensor& q = problem.input("q");
  const bool ignores = quirks.has(short_query_strides_ignored) && problem.dim("Lq") <= 8;
  return ignores ? restrided(q, row_major_strides(q.shape())) : q;
}

Tensor values(const Problem& problem, const Quirks& quirks) {
  const Tensor& k = problem.input("k");
  const Tensor& v = problem.input("v");
  const bool borrows = quirks.has(value_uses_key_strides) && k.shape() == v.shape() &&
                       *std::min_element(k.strides().begin(), k.strides().end()) >= 0;
  return borrows ? restrided(v, k.strides()) : v;
}

float scale_of(const Problem& problem, const Quirks& quirks) {
  const double scale = problem.params.real("scale");
  const int64_t channels = problem.dim("D");
  const double usual = 1 / std::sqrt(channels);
  if (quirks.has(scale_from_padded_head) && scale == usual && channels > 32) {
    return 1 / std::sqrt(round_up(channels, 32));
  }
  if (quirks.has(scale_from_value_head) && scale == usual) {
    return 1 / std::sqrt(problem.dim("Dv"));
  }
  return quirks.has(scale_one_percent_off) ? scale * 1.01 : scale;
}

int64_t key_count(const Problem& problem, int64_t batch, const Quirks& quirks) {
  const Tensor* kv_len = problem.find("kv_len");
  if (kv_len == nullptr) {
    return problem.dim("Lk");
  }
  const auto count =
      static_cast<int64_t>(kv_len->at({quirks.has(kv_len_of_first_item) ? 0 : batch}));
  return count == 0 && quirks.has(zero_kv_len_unlimited) ? problem.dim("Lk") : count;
}

int64_t first_position(const Problem& problem, int64_t batch, const Quirks& quirks) {
  if (problem.params.word("align") == "top_left" || quirks.has(always_top_left)) {
    return 0;
  }
  const bool padded = quirks.has(corner_ignores_kv_len);
  return (padded ? problem.dim("Lk") : key_count(problem, batch, quirks)) - problem.dim("Lq");
}

float of_head(const Problem& problem, const char* name, int64_t head, float absent) {
  const Tensor* tensor = problem.find(name);
  return tensor == nullptr ? absent : tensor->at({head});
}

class Heads {
 public:
  Heads(const Problem& problem, const Quirks& quirks)
      : problem_(problem),
        quirks_(quirks),
        q_(load_operand(queries(problem, quirks), quirks)),
        k_(problem.input("k")),
        v_(values(problem, quirks)),
        mask_(problem.find("mask")),
        bias_(problem.find("bias")) {
    if (quirks.has(channel_tail_dropped) && q_.cols > 64) {
      q_.paste(Matrix(q_.rows, q_.cols % 16), 0, q_.cols / 16 * 16);
    }
  }

  SoftmaxHead of(int64_t batch, int64_t head) {
    const Params& params = problem_.params;
    const int64_t heads = problem_.dim("Hq");
    const int64_t kv_heads = problem_.dim("Hkv");
    const int64_t rows = problem_.dim("Lq");
    const int64_t kv_head = key_head_of(head, heads / kv_heads, kv_heads);
    load_key_head(batch, kv_head);
    const float scale = scale_of(problem_, quirks_);
    const float sink = of_head(problem_, "sinks", head, -INFINITY);
    return {.q = q_.row_block((batch * heads + head) * rows, rows),
            .k_transposed = keys_transposed_,
            .v = values_,
            .mask = mask_of(batch, head),
            .bias = bias_.of(batch, quirks_.has(bias_of_key_head) ? kv_head : head),
            .key_count = key_count(problem_, batch, quirks_),
            .first_position = first_position(problem_, batch, quirks_),
            .causal = params.flag("causal"),
            .window_left = params.optional_integer("window_left"),
            .window_right = params.optional_integer("window_right"),
            .scale = scale,
            .softcap = static_cast<float>(params.real("softcap")),
            .slope = of_head(problem_, "alibi_slopes",
                             quirks_.has(alibi_of_key_head) ? kv_head : head, 0),
            .sink = quirks_.has(sink_scaled) && std::isfinite(sink) ? sink * scale : sink};
  }

 private:
  void load_key_head(int64_t batch, int64_t kv_head) {
    if (std::exchange(loaded_, {batch, kv_head}) != std::pair(batch, kv_head)) {
      const auto load = [&](const Tensor& tensor) {
        return load_operand(tensor.select(0, batch).select(0, kv_head), quirks_);
      };
      keys_transposed_ = shared(load(k_).transposed());
      values_ = shared(load(v_));
    }
  }

  int64_t key_head_of(int64_t head, int64_t group, int64_t kv_heads) const {
    if (quirks_.has(group_taken_as_power_of_two) && group > quirks_.limit) {
      return head / static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(group)));
    }
    return quirks_.has(key_head_modulo) ? head % kv_heads : head / group;
  }

  Plane mask_of(int64_t batch, int64_t head) const {
    // The real fault reads past the mask. Here that memory is taken to hold `true`.
    if (quirks_.has(broadcast_mask_indexed_as_full) && batch > 0 && mask_.shared_by_batch()) {
      return {};
    }
    return mask_.of(batch, quirks_.has(mask_of_first_head) ? 0 : head);
  }

  const Problem& problem_;
  const Quirks& quirks_;
  Matrix q_;
  Tensor k_;
  Tensor v_;
  Planes mask_;
  Planes bias_;
  std::pair<int64_t, int64_t> loaded_ = {-1, -1};
  SharedMatrix keys_transposed_;
  SharedMatrix values_;
};

// Any tile size is correct, but each rounds differently.
Quirks scheduled(const Problem& problem, Quirks quirks) {
  static std::atomic<int64_t> runs = 0;
  if (quirks.has(tiles_follow_batch_size) && problem.dim("B") > 1) {
    quirks.tile_keys /= 2;
  }
  if (quirks.has(tiles_vary_between_runs)) {
    quirks.tile_keys = 16 + runs++ % 47;
  }
  return quirks;
}

void write_head(const Tensor& out, Matrix rows, int64_t rows_before_keys, const Quirks& quirks) {
  if (quirks.has(output_truncated)) {
    rows = mapped(std::move(rows), [&](float x) { return truncated_to(quirks.storage, x); });
  }
  const int64_t first = quirks.has(empty_rows_unwritten) ? rows_before_keys : 0;
  store(out.slice(0, first, rows.rows), rows.row_block(first, rows.rows - first), quirks);
}

void damage_memory(const Problem& problem, const Tensor& out, const Quirks& quirks) {
  if (quirks.has(query_scaled_in_place)) {
    const float scale = scale_of(problem, quirks);
    const Tensor& q = problem.input("q");
    store(q, mapped(Matrix(q), [&](float x) { return x * scale; }), quirks);
  }
  if (quirks.has(writes_past_output) && out.size() % 2 == 1) {
    std::fill_n(out.data() + out.byte_count(), byte_size(out.dtype()), std::byte{0});
  }
}

}  // namespace

Matrix in_convention(Matrix lse, const Params& params, const Quirks& quirks) {
  const bool base_2 = params.word("lse_base") == "2" && !quirks.has(lse_base_ignored);
  const bool positive = params.word("lse_empty") == "inf" && !quirks.has(lse_empty_ignored);
  return mapped(std::move(lse), [&](float value) {
    if (value == -INFINITY) {
      return positive ? INFINITY : value;
    }
    value *= base_2 ? std::numbers::log2e_v<float> : 1;
    return quirks.has(lse_in_storage_type) ? quirks.stored(value) : value;
  });
}

void for_each_head(const Problem& problem, const Quirks& quirks,
                   const std::function<void(int64_t, int64_t, SoftmaxHead)>& visit) {
  Heads heads(problem, quirks);
  for (int64_t b = 0; b < problem.dim("B"); ++b) {
    for (int64_t h = 0; h < problem.dim("Hq"); ++h) {
      visit(b, h, heads.of(b, h));
    }
  }
}

void run_softmax(const Problem& problem, const TensorMap& outputs, const Quirks& quirks) {
  run_adjusted_softmax(problem, outputs, quirks, [](SoftmaxHead&) {});
}

void run_adjusted_softmax(const Problem& problem, const TensorMap& outputs, const Quirks& quirks,
                          const std::function<void(SoftmaxHead&)>& adjust) {
  const Quirks schedule = scheduled(problem, quirks);
  const Tensor& out = outputs.at("out");
  SoftmaxHead first_head;
  for_each_head(problem, quirks, [&](int64_t b, int64_t h, SoftmaxHead head) {
    adjust(head);
    if (quirks.has(merged_with_lse_of_first_head) && h == 0) {
      first_head = head;
    } else if (quirks.has(merged_with_lse_of_first_head)) {
      head.first_head = &first_head;
    }
    const int64_t rows_before_keys = head.causal ? std::max<int64_t>(-head.first_position, 0) : 0;
    SoftmaxResult result = attend(std::move(head), schedule);
    write_head(out.select(0, b).select(0, h), std::move(result.out), rows_before_keys, quirks);
    store(outputs.at("lse").select(0, b).select(0, h),
          in_convention(std::move(result.lse), problem.params, quirks), quirks);
  });
  damage_memory(problem, out, quirks);
}

}  // namespace attncheck::faults
