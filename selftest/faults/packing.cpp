// Packed sequences, as a call of a plain kernel on views of each.
#include <algorithm>

#include "selftest/faults/kernels.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults {
namespace {

using enum Fault;

// The part of each packed dimension that one sequence has.
using Cuts = std::map<std::string, std::pair<int64_t, int64_t>>;

Cuts cuts_of(const Problem& packed, int64_t index, const Quirks& quirks) {
  const auto between = [&](const char* name) {
    const Tensor& offsets = packed.input(name);
    return std::pair<int64_t, int64_t>(offsets.at({index}), offsets.at({index + 1}));
  };
  const bool own_keys = packed.find("cu_seqlens_k") != nullptr &&
                        !(quirks.has(key_offsets_ignored) && packed.dim("Lq") == packed.dim("Lk"));
  Cuts cuts = {{"N", {index, index + 1}},
               {"L", between("cu_seqlens")},
               {"Lq", between("cu_seqlens")},
               {"Lk", between(own_keys ? "cu_seqlens_k" : "cu_seqlens")}};
  if (quirks.has(keys_start_at_tile)) {
    cuts["Lk"].first -= cuts["Lk"].first % 16;
  }
  if (quirks.has(later_sequences_cut_short) && index > 0) {
    cuts["Lk"].second = std::min(cuts["Lk"].second, cuts["Lk"].first + quirks.limit);
  }
  return cuts;
}

TensorMap views_of(const std::vector<TensorSpec>& specs, const TensorMap& tensors,
                   const Cuts& cuts) {
  TensorMap views;
  for (const TensorSpec& spec : specs) {
    Tensor view = tensors.at(spec.name);
    for (const auto& [dim, cut] : cuts) {
      if (const auto axis = spec.axis_of(dim)) {
        view = view.slice(*axis, cut.first, cut.second);
      }
    }
    views[spec.name] = view;
  }
  return views;
}

Problem sequence_of(const Problem& packed, Cuts cuts, const TensorMap& previous,
                    const Quirks& quirks) {
  if (quirks.has(sequences_share_first_state)) {
    cuts["N"] = {0, 1};
  }
  Case alone{packed.variant->name, packed.params,
             views_of(packed.input_specs, packed.inputs, cuts)};
  alone.inputs.erase("cu_seqlens");
  alone.inputs.erase("cu_seqlens_k");
  for (const auto& [name, tensor] : previous) {
    if (quirks.has(state_crosses_sequences) && name.starts_with("final_")) {
      alone.inputs.try_emplace("state_" + name.substr(name.find('_') + 1), tensor);
    }
  }
  if (quirks.has(packed_corner_top_left)) {
    alone.params = alone.params.with_word("align", "top_left");
  }
  return validate(alone);
}

void clear_outputs(const TensorMap& outputs) {
  for (const auto& output : outputs) {
    output.second.fill(0);
  }
}

}  // namespace

void run_packed(const std::function<std::remove_pointer_t<Runner>>& run, const Problem& packed,
                const TensorMap& outputs, const Quirks& quirks) {
  TensorMap previous;
  int64_t first_length = 0;
  for (int64_t index = 0; index < packed.dim("N"); ++index) {
    const Cuts cuts = cuts_of(packed, index, quirks);
    const TensorMap views = views_of(packed.output_specs, outputs, cuts);
    const Tensor& out = views.at("out");
    const int64_t length = out.dim(2);
    first_length = index == 0 ? length : first_length;
    if (quirks.has(empty_sequence_ends_pack) && length == 0) {
      return;
    }
    run(sequence_of(packed, cuts, previous, quirks), views, quirks);
    if ((quirks.has(empty_sequence_loses_state) && length == 0) ||
        (quirks.has(late_sequences_dropped) && index >= quirks.limit)) {
      clear_outputs(views);
    }
    if (quirks.has(later_sequences_cut_short) && index > 0) {
      out.slice(2, std::min(quirks.limit, length), length).fill(0);
    }
    if (quirks.has(first_sequence_taken_as_longest)) {
      out.slice(2, std::min(round_up(first_length, 16), length), length).fill(0);
    }
    previous = views;
  }
}

}  // namespace attncheck::faults
