// Picks the kernel for each operation. No choice looks at the batch size, so that an item gets the
// same bits alone as in a batch.
#pragma once

#include "optimized/cuda/kernels/attention_mma.h"
#include "optimized/cuda/kernels/attention_plain.h"
#include "optimized/cuda/kernels/elementwise.h"
#include "optimized/cuda/kernels/linear.h"
#include "optimized/cuda/kernels/product.h"
#include "optimized/cuda/kernels/rows.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {

// Work past the grid's limit goes into further launches.
template <class Kernel, class Arguments>
void launch(Queue& queue, const Arguments& arguments) {
  const int64_t blocks = Kernel::blocks(arguments);
  for (int64_t first = 0; first < blocks; first += queue.grid_limit()) {
    queue.start<Kernel, kThreads>(first, lesser(blocks - first, queue.grid_limit()), arguments);
  }
}

template <class Arguments>
struct Counted {
  Arguments arguments;
  int64_t threads;
};

template <class Body, class Arguments>
struct EachThread {
  static constexpr int kResidentBlocks = 6;
  static constexpr int kSharedBytes = 0;

  static int64_t blocks(const Counted<Arguments>& work) { return ceil_div(work.threads, kThreads); }

  ATTNCHECK_DEVICE static void run(const Counted<Arguments>& work, int64_t block) {
    const int64_t index = block * kThreads + thread_index();
    if (index < work.threads) {
      Body::run(work.arguments, index);
    }
  }
};

template <class Body, class Arguments>
void launch_each(Queue& queue, const Arguments& arguments) {
  launch<EachThread<Body, Arguments>>(queue,
                                      Counted<Arguments>{arguments, Body::threads(arguments)});
}

inline bool has_aligned_rows(const Strided& x) {
  return is_aligned(x.array.data) && x.outer % kOctet == 0 && x.inner % kOctet == 0 &&
         x.row % kOctet == 0;
}

inline bool suits_tensor_cores(const Attention& a) {
  const DType dtype = a.q.array.dtype;
  const DType out = a.out.array.dtype;
  return dtype != DType::f32 && a.k.array.dtype == dtype && a.v.array.dtype == dtype &&
         (out == dtype || out == DType::f32) && !a.linear_weights && a.depth % kOctet == 0 &&
         a.value_depth % kOctet == 0 && greater(a.depth, a.value_depth) <= 256 &&
         has_aligned_rows(a.q) && has_aligned_rows(a.k) && has_aligned_rows(a.v) &&
         has_aligned_rows(a.out);
}

// The lean kernel takes the maximum before it scales, so the scale must keep the order of scores.
inline bool suits_lean_kernel(const Attention& a) {
  return a.depth == a.value_depth && a.queries * a.group > kTile && a.scale > 0 &&
         std::isnormal(a.scale * kLog2E) && a.softcap == 0 && !exists(a.mask.array) &&
         !exists(a.bias.array) && !exists(a.slopes);
}

template <DType kType>
void launch_mma_attention(Queue& queue, const Attention& a) {
  const int64_t widest = greater(a.depth, a.value_depth);
  if (suits_lean_kernel(a) && widest == 64) {
    launch<MmaAttention<kType, 64, true>>(queue, a);
  } else if (suits_lean_kernel(a) && widest == 128) {
    launch<MmaAttention<kType, 128, true>>(queue, a);
  } else if (widest <= 64) {
    launch<MmaAttention<kType, 64, false>>(queue, a);
  } else if (widest <= 128) {
    launch<MmaAttention<kType, 128, false>>(queue, a);
  } else {
    launch<MmaAttention<kType, 256, false>>(queue, a);
  }
}

template <DType kType>
void launch_tiled_product(Queue& queue, const Product& p) {
  if (p.b_sum == Sum::over_columns) {
    launch<TiledProduct<kType, Sum::over_columns>>(queue, p);
  } else {
    launch<TiledProduct<kType, Sum::over_rows>>(queue, p);
  }
}

struct Dispatch {
  Queue& queue;

  void operator()(const Attention& a) const {
    if (!suits_tensor_cores(a)) {
      launch<PlainAttention>(queue, a);
    } else if (a.q.array.dtype == DType::f16) {
      launch_mma_attention<DType::f16>(queue, a);
    } else {
      launch_mma_attention<DType::bf16>(queue, a);
    }
  }

  void operator()(const Product& p) const {
    if (p.depth < kStep || p.columns < kOctet) {
      launch_each<ThinProduct>(queue, p);
    } else if (p.operand == DType::f16) {
      launch_tiled_product<DType::f16>(queue, p);
    } else if (p.operand == DType::bf16) {
      launch_tiled_product<DType::bf16>(queue, p);
    } else {
      launch_tiled_product<DType::f32>(queue, p);
    }
  }

  void operator()(const LinearOutputs& p) const {
    if (p.linear.operand == DType::bf16) {
      launch<ChunkOutputs<DType::bf16>>(queue, p.linear);
    } else {
      launch<ChunkOutputs<DType::f32>>(queue, p.linear);
    }
  }

  void operator()(const LinearStates& p) const { launch<StateScan>(queue, p.linear); }
  void operator()(const MergeSplits& p) const { launch_each<SplitMerger>(queue, p.attention); }
  void operator()(const Gate& p) const { launch<GateRows>(queue, p); }
  void operator()(const Norm& p) const { launch<NormRows>(queue, p); }
  void operator()(const Pool& p) const { launch_each<PoolCells>(queue, p); }
  void operator()(const Rope& p) const { launch_each<RopePairs>(queue, p); }
  void operator()(const Copy& p) const { launch_each<CopyOctets>(queue, p); }
  void operator()(const SiluProduct& p) const { launch_each<SiluOctets>(queue, p); }
  void operator()(const Blend& p) const { launch_each<BlendElements>(queue, p); }
  void operator()(const MixLevels& p) const { launch_each<MixOctets>(queue, p); }
};

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
