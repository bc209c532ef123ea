// Softmax attention on a paged cache. The kernels follow the table; the host only sizes the grids.
#include "optimized/cuda/paged.h"

#include <algorithm>
#include <limits>

#include "core/implementation.h"
#include "optimized/cuda/variants.h"

namespace attncheck::cuda {
namespace {

Pages pages_of(const Named& inputs) {
  const auto slots = static_cast<uint32_t>(inputs["k"].shape[2]);
  if (const DeviceTensor& table = inputs["block_table"]; !table.shape.empty()) {
    return {.slots = slots, .ids = table.array, .width = table.shape[1]};
  }
  return {.slots = slots,
          .ids = inputs.array("kv_indices"),
          .starts = inputs.array("kv_indptr"),
          .last_lengths = inputs.array("kv_last_page_len")};
}

// Each sequence has launches of its own, so that it gets the same kernel, and the same bits,
// whichever sequences share its batch.
void attend_packed(const Steps& steps, const Attention& all, int64_t index,
                   const SoftmaxSequence& sequence) {
  const int64_t heads = all.kv_heads * all.group;
  const DeviceTensor lse = steps.f32_room({heads, sequence.queries});
  Attention one = all;
  one.q = skip(all.q, sequence.first_query * all.q.row);
  one.out = skip(all.out, sequence.first_query * all.out.row);
  one.lse = lse.array;
  one.queries = sequence.queries;
  one.keys = sequence.keys;
  one.key_counts = skip(all.key_counts, index);
  one.pages.ids = skip(all.pages.ids, index * all.pages.width);
  one.pages.starts = skip(all.pages.starts, index);
  one.pages.last_lengths = skip(all.pages.last_lengths, index);
  for (Descale* descale : {&one.k_descale, &one.v_descale}) {
    descale->array = skip(descale->array, index * descale->layout.sequence_stride);
  }
  steps.attend(one);
  steps.launch(Copy{.from = as_rows(lse.array, sequence.queries),
                    .to = as_rows(skip(all.lse, sequence.first_query), all.queries),
                    .rows = heads,
                    .columns = sequence.queries});
}

}  // namespace

void paged_softmax(Device& device, const Params& params, const DeviceTensors& inputs,
                   const DeviceTensors& outputs, std::span<const SoftmaxSequence> sequences) {
  const Steps steps(device, outputs.at("out").array.dtype);
  const Call call{steps, params, Named(inputs), Named(outputs)};
  Attention all = attention_of(call);
  all.pages = pages_of(call.inputs);
  all.keys = 0;
  for (const SoftmaxSequence& sequence : sequences) {
    all.keys = std::max(all.keys, sequence.keys);
  }
  if (std::max(all.keys, inputs.at("k").shape[2]) > std::numeric_limits<uint32_t>::max()) {
    throw Unsupported("a paged sequence, or a page, has 2^32 keys or more");
  }
  if (!inputs.contains("cu_seqlens")) {
    steps.attend(all);
    return;
  }
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    if (sequences[index].queries > 0) {
      attend_packed(steps, all, index, sequences[index]);
    }
  }
}

}  // namespace attncheck::cuda
