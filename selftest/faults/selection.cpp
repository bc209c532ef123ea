#include "selftest/faults/selection.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/key_selection.h"
#include "selftest/faults/kernels.h"

namespace attncheck::faults {
namespace {

// A batch item or a packed sequence.
struct OneSequence {
  int64_t number;
  int64_t item;
  Range queries;
  Range keys;
  int64_t used_keys;

  Tensor part(const TensorSpec& spec, const Tensor& whole) const {
    Tensor view = slice_along(spec, whole, "B", {item, item + 1});
    view = slice_along(spec, view, "N", {number, number + 1});
    return slice_along(spec, slice_along(spec, view, "Lq", queries), "Lk", keys);
  }
};

std::vector<OneSequence> split_into_sequences(const Problem& problem) {
  const auto read = [&](const char* name, int64_t n) {
    return static_cast<int64_t>(problem.input(name).at({n}));
  };
  std::vector<OneSequence> sequences;
  if (problem.find("cu_seqlens") == nullptr) {
    const int64_t keys = problem.dim("Lk");
    for (int64_t b = 0; b < problem.dim("B"); ++b) {
      const int64_t used = problem.find("kv_len") != nullptr ? read("kv_len", b) : keys;
      sequences.push_back({b, b, {0, problem.dim("Lq")}, {0, keys}, used});
    }
    return sequences;
  }
  const char* of_keys = problem.find("cu_seqlens_k") != nullptr ? "cu_seqlens_k" : "cu_seqlens";
  for (int64_t n = 0; n < problem.dim("N"); ++n) {
    const Range keys = {read(of_keys, n), read(of_keys, n + 1)};
    sequences.push_back(
        {n, 0, {read("cu_seqlens", n), read("cu_seqlens", n + 1)}, keys, keys.size()});
  }
  return sequences;
}

// How often each query of one sequence visits each key.
class Visits {
 public:
  Visits(const Problem& problem, const OneSequence& sequence, Lapse lapse)
      : problem_(problem),
        sequence_(sequence),
        lapse_(lapse),
        heads_(problem.find("block_mask") != nullptr ? problem.dim("Hq") : 1),
        counts_(heads_ * rows_ * columns_, 1) {
    if (problem.find("indices") != nullptr && lapse != Lapse::backward_ignores_lists) {
      follow_lists();
    }
    if (problem.find("block_mask") != nullptr && lapse != Lapse::backward_ignores_blocks) {
      follow_blocks();
    }
    if (problem.params.is_set("attention_chunk") && lapse != Lapse::backward_ignores_chunks) {
      follow_chunks(problem.params.integer("attention_chunk"));
    }
  }

  // As a mask, and as a bias of ln(count) where a faulty kernel visits a key twice.
  void add_to(TensorMap& inputs) const {
    const int64_t heads = problem_.dim("Hq");
    const Shape full = {1, heads, rows_, columns_};
    const auto combine = [&](const char* name, DType dtype, float absent, const auto& with_count) {
      const bool is_given = inputs.contains(name);
      const Shape shape = {1, is_given ? heads : heads_, rows_, columns_};
      std::vector<float> values = is_given ? inputs.at(name).broadcast_to(full).values<float>()
                                           : std::vector<float>(counts_.size(), absent);
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = with_count(values[i], counts_[i % counts_.size()]);
      }
      (inputs[name] = Tensor::zeros(dtype, shape)).assign(values);
    };
    combine("mask", DType::boolean, 1,
            [](float flag, float count) { return count > 0 ? flag : 0; });
    if (std::ranges::any_of(counts_, [](float count) { return count > 1; })) {
      combine("bias", DType::f32, 0,
              [](float bias, float count) { return bias + std::log(count); });
    }
  }

 private:
  void multiply(int64_t query, int64_t key, float factor) {
    for (int64_t head = 0; head < heads_; ++head) {
      counts_[(head * rows_ + query) * columns_ + key] *= factor;
    }
  }

  int64_t position_of(int64_t query) const {
    return query + (from_the_end_ ? sequence_.used_keys - rows_ : 0);
  }

  std::vector<double> list_of(int64_t query) const {
    constexpr int64_t kTile = 64;
    const int64_t item = lapse_ == Lapse::lists_of_first_item ? 0 : sequence_.item;
    const int64_t row = lapse_ == Lapse::list_of_first_query_in_tile ? query / 2 * 2 : query;
    std::vector<double> list =
        problem_.input("indices").select(0, item).select(0, sequence_.queries.begin + row).values();
    const int64_t width = std::ssize(list);
    if (lapse_ == Lapse::list_ends_at_negative) {
      list.erase(std::ranges::find_if(list, [](double key) { return key < 0; }), list.end());
    } else if (lapse_ == Lapse::lists_taken_as_sorted && problem_.params.flag("causal")) {
      const auto is_ahead = [&](double key) {
        return key > static_cast<double>(position_of(query));
      };
      list.erase(std::ranges::find_if(list, is_ahead), list.end());
    } else if (lapse_ == Lapse::list_tail_dropped && width > kTile) {
      list.resize(width / kTile * kTile);
    } else if (lapse_ == Lapse::last_entry_dropped && width >= 2048) {
      list.pop_back();
    } else if (lapse_ == Lapse::long_list_cut) {
      list.resize(std::min<int64_t>(width, 1024));
    }
    return list;
  }

  // Negative where the entry is passed over.
  int64_t key_for(int64_t entry) const {
    switch (lapse_) {
      case Lapse::negative_read_as_first_key:
        return std::max<int64_t>(entry, 0);
      case Lapse::negative_read_from_the_end:
        return entry < 0 ? entry + columns_ : entry;
      case Lapse::only_minus_one_ignored:
        return entry < -1 ? 0 : entry;
      case Lapse::first_key_unlisted:
        return entry == 0 ? -1 : entry;
      case Lapse::index_in_16_bits:
        return entry < 0 ? entry : entry % 65536;
      case Lapse::index_counted_in_pack:
        return entry - sequence_.keys.begin;
      default:
        return entry;
    }
  }

  void follow_lists() {
    for (int64_t query = 0; query < rows_; ++query) {
      std::vector<float> visits(columns_);
      bool is_empty = true;
      for (const double entry : list_of(query)) {
        if (const int64_t key = key_for(static_cast<int64_t>(entry)); key >= 0 && key < columns_) {
          ++visits[key];
          is_empty = false;
        }
      }
      for (int64_t key = 0; key < columns_; ++key) {
        multiply(query, key, is_empty && lapse_ == Lapse::empty_list_sees_all ? 1 : visits[key]);
      }
    }
  }

  std::vector<float> blocks_of(int64_t head) const {
    const int64_t group = problem_.dim("Hq") / problem_.dim("Hkv");
    const int64_t read_head = lapse_ == Lapse::blocks_of_first_head ? 0
                              : lapse_ == Lapse::blocks_of_key_head ? head / group
                                                                    : head;
    const int64_t sequences = problem_.dim(problem_.dims.contains("N") ? "N" : "B");
    const Tensor blocks =
        problem_.input("block_mask")
            .broadcast_to({sequences, problem_.dim("Hq"), problem_.dim("Mq"), problem_.dim("Mk")})
            .select(0, lapse_ == Lapse::blocks_of_first_sequence ? 0 : sequence_.number)
            .select(0, read_head);
    return (lapse_ == Lapse::blocks_transposed ? blocks.swap_axes(0, 1) : blocks).values<float>();
  }

  void follow_blocks() {
    const BlockShape block = block_shape_in(problem_.params);
    const int64_t width = problem_.dim("Mk");
    const int64_t end =
        lapse_ == Lapse::partial_block_dropped ? columns_ / block.keys * block.keys : columns_;
    for (int64_t head = 0; head < heads_; ++head) {
      const std::vector<float> blocks = blocks_of(head);
      for (int64_t query = 0; query < rows_; ++query) {
        const int64_t place = lapse_ == Lapse::block_row_from_position ? position_of(query) : query;
        const int64_t row = std::clamp<int64_t>(place / block.queries, 0, problem_.dim("Mq") - 1);
        for (int64_t key = 0; key < columns_; ++key) {
          const auto is_kept = [&](int64_t one) {
            return blocks[row * width + one / block.keys] != 0;
          };
          const bool leaks = lapse_ == Lapse::block_leaks_next_key && key > 0 && is_kept(key - 1);
          counts_[(head * rows_ + query) * columns_ + key] *=
              key < end && (is_kept(key) || leaks) ? 1 : 0;
        }
      }
    }
  }

  Range chunk_of(int64_t query, int64_t chunk) const {
    const int64_t offset = lapse_ == Lapse::chunk_counted_in_pack ? sequence_.keys.begin : 0;
    const int64_t position =
        offset + (lapse_ == Lapse::chunk_from_row_index ? query : position_of(query));
    if (position < 0 && lapse_ != Lapse::chunk_truncates_toward_zero) {
      return {0, 0};
    }
    const int64_t first = position / chunk * chunk - offset;
    switch (lapse_) {
      case Lapse::chunk_as_window:
        return {position - chunk + 1, first + chunk};
      case Lapse::chunk_leaks_previous_key:
        return {first - 1, first + chunk};
      case Lapse::chunk_without_end:
        return {first, columns_};
      case Lapse::long_chunk_ignored:
        return chunk >= 4096 ? Range{0, columns_} : Range{first, first + chunk};
      default:
        return {first, first + chunk};
    }
  }

  void follow_chunks(int64_t chunk) {
    for (int64_t query = 0; query < rows_; ++query) {
      const Range own = chunk_of(query, chunk);
      for (int64_t key = 0; key < columns_; ++key) {
        multiply(query, key, key >= own.begin && key < own.end ? 1 : 0);
      }
    }
  }

  const Problem& problem_;
  const OneSequence& sequence_;
  Lapse lapse_;
  int64_t rows_ = sequence_.queries.size();
  int64_t columns_ = sequence_.keys.size();
  bool from_the_end_ = problem_.params.word("align") == "bottom_right";
  int64_t heads_;
  std::vector<float> counts_;
};

Problem as_masked(const Problem& problem, const OneSequence& sequence, Lapse lapse) {
  Case alone{"softmax", problem.params.without("attention_chunk").without("lse_sinks")};
  for (const TensorSpec& spec : problem.input_specs) {
    if (!contains({"indices", "block_mask", "cu_seqlens", "cu_seqlens_k"}, spec.name)) {
      alone.inputs[spec.name] = sequence.part(spec, problem.input(spec.name));
    }
  }
  const Tensor* slopes = problem.find("alibi_slopes");
  if (slopes != nullptr && slopes->rank() == 2) {
    const bool reads_first = lapse == Lapse::slopes_of_first_sequence;
    alone.inputs["alibi_slopes"] =
        (reads_first ? *slopes : alone.inputs["alibi_slopes"]).select(0, 0);
  }
  Visits(problem, sequence, lapse).add_to(alone.inputs);
  if ((lapse == Lapse::lists_override_causality && problem.find("indices") != nullptr) ||
      (lapse == Lapse::blocks_override_causality && problem.find("block_mask") != nullptr)) {
    alone.params = alone.params.with_flag("causal", false);
  }
  return validate(alone);
}

TensorMap results_in_f32(Runner run, const Problem& alone, const Quirks& quirks) {
  TensorMap results;
  for (const TensorSpec& spec : alone.output_specs) {
    results[spec.name] = Tensor::zeros(DType::f32, spec.shape);
  }
  run(alone, results, quirks);
  return results;
}

// As FlashMLA does it: attention without the sink, which then takes its share out of each row.
TensorMap with_sink_applied_last(const Problem& alone, Lapse lapse, const Quirks& quirks) {
  Case without_sink = alone.forward().to_case();
  without_sink.inputs.erase("sinks");
  TensorMap results = results_in_f32(run_softmax, validate(without_sink), quirks);
  const float to_natural = alone.params.word("lse_base") == "2" ? std::numbers::ln2_v<float> : 1;
  const std::vector<float> sinks = alone.input("sinks").values<float>();
  const std::vector<float> lse = results.at("lse").values<float>();
  std::vector<float> out = results.at("out").values<float>();
  const int64_t width = alone.dim("Dv");
  for (int64_t row = 0; row < std::ssize(lse) && lapse != Lapse::sink_left_out_of_out; ++row) {
    const float lead = sinks[row / alone.dim("Lq")] - lse[row] * to_natural;
    const float share = std::isinf(lse[row]) ? 0 : 1 / (1 + std::exp(lead));
    std::ranges::for_each(std::span(out).subspan(row * width, width),
                          [=](float& x) { x *= share; });
  }
  results.at("out").assign(out);
  return results;
}

TensorMap run_one_sequence(const Problem& problem, const OneSequence& sequence, Lapse lapse,
                           const Quirks& quirks) {
  const bool in_backward = lapse >= Lapse::backward_ignores_lists;
  const Problem alone = as_masked(problem, sequence, in_backward ? Lapse::none : lapse);
  TensorMap results;
  if (problem.find("sinks") != nullptr && !problem.params.flag("lse_sinks") &&
      lapse != Lapse::lse_includes_sink) {
    results = with_sink_applied_last(alone, lapse, quirks);
  } else if (in_backward || !problem.has_gradients()) {
    results = results_in_f32(run_softmax, alone.forward(), quirks);
  }
  if (problem.has_gradients()) {
    results.merge(results_in_f32(
        run_softmax_backward, in_backward ? as_masked(problem, sequence, lapse) : alone, quirks));
  }
  return results;
}

void run_selecting(const Problem& problem, const TensorMap& outputs, Lapse lapse, Quirks quirks) {
  if (problem.storage == DType::f64) {
    throw Unsupported("it computes in f32");
  }
  quirks.storage = problem.storage;
  TensorMap totals;
  for (const TensorSpec& spec : problem.output_specs) {
    totals[spec.name] = Tensor::zeros(DType::f32, spec.shape);
  }
  for (const OneSequence& sequence : split_into_sequences(problem)) {
    for (const auto& [name, result] : run_one_sequence(problem, sequence, lapse, quirks)) {
      const Tensor part = sequence.part(problem.output_spec(name), totals.at(name));
      std::vector<float> sums = part.values<float>();
      std::ranges::transform(sums, result.values<float>(), sums.begin(), std::plus());
      part.assign(sums);
    }
  }
  for (const auto& [name, total] : totals) {
    outputs.at(name).copy_from(total);
  }
}

}  // namespace

ImplementationPtr selecting_kernel(Traits traits, Lapse lapse, const Quirks& quirks,
                                   bool differentiates) {
  traits.asks_for = {"indices", "block_mask", "attention_chunk", "batched_slopes", "lse_sinks"};
  const KernelTable table = {{"softmax", [=](const Problem& problem, const TensorMap& outputs) {
                                run_selecting(problem, outputs, lapse, quirks);
                              }}};
  return make_implementation(std::move(traits), table, differentiates ? table : KernelTable());
}

}  // namespace attncheck::faults
