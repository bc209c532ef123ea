// The kernels that use tensor cores. None of them may spill registers.
#include "optimized/cuda/kernels/attention_backward_mma.h"
#include "optimized/cuda/kernels/attention_mma.h"
#include "optimized/cuda/kernels/delta_operands.h"
#include "optimized/cuda/kernels/delta_scan_mma.h"
#include "optimized/cuda/kernels/linear.h"
#include "optimized/cuda/kernels/product.h"

namespace attncheck::cuda::ATTNCHECK_TARGET {
namespace {

bool has_aligned_rows(const Strided& x) {
  return is_aligned(x.array.data) && x.outer % kOctet == 0 && x.inner % kOctet == 0 &&
         x.row % kOctet == 0;
}

bool suits_tensor_cores(const Attention& a) {
  const DType dtype = a.q.array.dtype;
  const DType out = a.out.array.dtype;
  return dtype != DType::f32 && a.k.array.dtype == dtype && a.v.array.dtype == dtype &&
         (out == dtype || out == DType::f32) && !a.linear_weights && a.depth % kOctet == 0 &&
         a.value_depth % kOctet == 0 && greater(a.depth, a.value_depth) <= kWidestMmaHead &&
         has_aligned_rows(a.q) && has_aligned_rows(a.k) && has_aligned_rows(a.v) &&
         has_aligned_rows(a.out);
}

// The lean kernel takes the maximum before it scales, so the scale must keep the order of scores.
bool suits_lean_kernel(const Attention& a) {
  return a.depth == a.value_depth && a.queries * a.group > kTile && a.scale > 0 &&
         std::isnormal(a.scale * kLog2E) && a.softcap == 0 && !exists(a.mask.array) &&
         !exists(a.bias.array) && !exists(a.slopes) && a.pages.slots == 0;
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

bool suits_tensor_cores(const AttentionGradients& g) {
  const auto suits = [&](const Array& x) {
    return x.dtype == g.forward.q.array.dtype && is_aligned(x.data);
  };
  return suits_tensor_cores(g.forward) && suits(g.grad_out) && suits(g.grad_q) && suits(g.grad_k) &&
         suits(g.grad_v);
}

template <DType kType>
void launch_mma_gradients(Queue& queue, const AttentionGradients& g) {
  const int64_t widest = greater(g.forward.depth, g.forward.value_depth);
  if (widest <= 64) {
    launch<MmaGradients<kType, 64>>(queue, g);
  } else if (widest <= 128) {
    launch<MmaGradients<kType, 128>>(queue, g);
  } else {
    launch<MmaGradients<kType, 256>>(queue, g);
  }
}

template <DType kType>
void launch_mma_delta(Queue& queue, const MmaDelta& m) {
  launch<DeltaOperands<kType>>(queue, m);
  if (m.rule.depth <= 128) {
    launch<MmaDeltaScan<kType, 128>>(queue, m);
  } else {
    launch<MmaDeltaScan<kType, 256>>(queue, m);
  }
}

}  // namespace

bool launch_on_tensor_cores(Queue& queue, const Attention& a) {
  if (!suits_tensor_cores(a)) {
    return false;
  }
  if (a.q.array.dtype == DType::f16) {
    launch_mma_attention<DType::f16>(queue, a);
  } else {
    launch_mma_attention<DType::bf16>(queue, a);
  }
  return true;
}

bool launch_on_tensor_cores(Queue& queue, const AttentionGradients& g) {
  if (!suits_tensor_cores(g)) {
    return false;
  }
  if (g.grad_out.dtype == DType::f16) {
    launch_mma_gradients<DType::f16>(queue, g);
  } else {
    launch_mma_gradients<DType::bf16>(queue, g);
  }
  return true;
}

void launch_on_tensor_cores(Queue& queue, const MmaDelta& m) {
  if (m.rule.out.dtype == DType::f16) {
    launch_mma_delta<DType::f16>(queue, m);
  } else {
    launch_mma_delta<DType::bf16>(queue, m);
  }
}

bool launch_on_tensor_cores(Queue& queue, const Product& p) {
  if (p.operand == DType::f16) {
    launch_tiled_product<DType::f16>(queue, p);
  } else if (p.operand == DType::bf16) {
    launch_tiled_product<DType::bf16>(queue, p);
  }
  return p.operand != DType::f32;
}

bool launch_on_tensor_cores(Queue& queue, const LinearOutputs& p) {
  if (p.linear.operand != DType::bf16) {
    return false;
  }
  launch<ChunkOutputs<DType::bf16>>(queue, p.linear);
  return true;
}

}  // namespace attncheck::cuda::ATTNCHECK_TARGET
