#include "optimized/common/options.h"
#include "optimized/simd/feed_forward.h"
#include "optimized/simd/hybrid.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {

void run_transformer_layer(const Problem& problem, const TensorMap& outputs) {
  const Scope weights(problem);
  const Tensor input = flattened(problem.input("x"));
  const Rows x = Rows::of(input);
  const Rows out = Rows::of(flattened(outputs.at("out")));
  const Buffer h = Buffer::uninitialized(x.count, x.width);

  const RowNorm attention_norm = RowNorm::rms(weights["attn_norm.weight"], kRmsEpsilon);
  for_each_row_block(x.count, x.width, [&](int64_t first, int64_t count) {
    attention_norm.apply(x.slice(first, count).floats(h.from(first)), count, h.from(first));
  });
  const Rows h_rows = Rows::of(h, x.count, x.width);
  hybrid(weights.nested("attention"), problem.params, problem.dim("B"), h_rows, h_rows,
         context_of(problem, outputs));

  const RowNorm ffn_norm = RowNorm::rms(weights["ffn_norm.weight"], kRmsEpsilon);
  const Swiglu ffn(weights.nested("ffn"));
  for_each_row_block(x.count, ffn.work_per_row(), [&](int64_t first, int64_t count) {
    const Buffer block = Buffer::uninitialized(count, x.width);
    add_rows(x.slice(first, count).floats(block), count, x.width, h.from(first));
    ffn_norm.apply(h.from(first), count, block);
    ffn.apply(block, count, block);
    add_rows(h.from(first), count, x.width, block);
    out.slice(first, count).write(block);
  });
}

}  // namespace attncheck::simd
