// What the host can ask of a device: one struct of arguments per kernel. Pointers are the device's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "core/dtype.h"
#include "optimized/common/descale_layout.h"

namespace attncheck::cuda {

// Without `data` it stands for an absent tensor. Only cuda-host reads `size`, to check bounds.
struct Array {
  std::byte* data = nullptr;
  int64_t size = 0;
  DType dtype = DType::f32;
};

// A grid of matrices whose columns are adjacent. Strides count elements.
struct Strided {
  Array array;
  int64_t outer = 0;
  int64_t inner = 0;
  int64_t row = 0;
};

// One value per score. An axis that is broadcast has the stride 0.
struct PerScore {
  Array array;
  int64_t batch = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;
};

// A lattice mask seen as [outer, length, inner], where a line runs along `length`.
struct Presence {
  Array valid;
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
};

// The side of the square tiles that kernels work on, and the length of a linear-attention chunk.
inline constexpr int kTile = 64;

constexpr int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

// Of the heads that go to tensor cores.
inline constexpr int kWidestMmaHead = 256;

// Wider than any tensor, and far from overflowing when added to a position.
inline constexpr int64_t kNoWindow = int64_t{1} << 60;

// Where a paged cache keeps each sequence. The `outer` index of k and v is then a page.
struct Pages {
  uint32_t slots = 0;  // in a page; 0 if there are no pages
  Array ids;           // i32 or i64, like the other arrays here
  int64_t width = 0;   // of a block table
  // With these, the sequences' ids lie end to end, and there are no `key_counts`.
  Array starts, last_lengths;
};

// Of a quantized k or v. Without its array it is 1.
struct Descale {
  Array array;
  DescaleLayout layout;
};

struct Attention {
  Strided q, k, v, out;  // k and v may be e4m3, or q8_0 as u8
  Array lse;
  int64_t batch = 0;
  int64_t kv_heads = 1;
  int64_t group = 1;  // query heads per key head
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 1;
  int64_t value_depth = 1;

  PerScore mask, bias;
  int64_t mask_period = kNoWindow;  // the mask repeats after this many batch items
  Array key_counts, sinks, slopes;
  Pages pages;
  int64_t window_left = kNoWindow;
  int64_t window_right = kNoWindow;  // 0 is causal
  bool bottom_right = false;
  float scale = 1;
  float softcap = 0;
  float lse_unit = 1;
  float lse_empty = 0;

  // Weigh by elu1(q)·elu1(k) and divide by the sum plus `epsilon`. A mask rules out a recurrence.
  bool linear_weights = false;
  float epsilon = 0;

  // With several splits, each leaves its sums for MergeSplits.
  int64_t splits = 1;
  int64_t keys_per_split = kNoWindow;
  Array split_out;    // [B,Hq,Lq,splits,Dv]
  Array split_stats;  // [B,Hq,Lq,splits,2]: the largest score, and the sum of weights

  Descale k_descale, v_descale;
};

struct MergeSplits {
  Attention attention;
};

// What the backward pass needs of each query's row, in the 16 bytes that cp.async moves.
struct alignas(16) RowFigures {
  float lse;   // to the base e
  float mean;  // grad_out·out
};

// Every array is contiguous. It is several launches.
struct AttentionGradients {
  Attention forward;  // without splits
  Array grad_out;
  Array figures;      // room in f32 for each row's RowFigures
  Array slope_terms;  // and for a number
  Array grad_q, grad_k, grad_v, grad_bias, grad_sinks, grad_slopes;
};

struct FeatureMap {
  bool elu1 = true;
  float offset = 0;
  float offset_rest = 0;  // what f32 lost of the offset, which matters where x + offset cancels
  Array stored_offset;    // replaces both
};

enum class Normalize { guard, epsilon, none };

struct Linear {
  Strided q, k, v, out;
  Strided state_s, state_z, final_s, final_z;
  Array chunk_s, chunk_z;  // if causal, the state before each chunk: [B,H,chunks,D,(Dv)]
  int64_t batch = 0;
  int64_t heads = 1;
  int64_t queries = 0;  // equal to `keys` if causal
  int64_t keys = 0;
  int64_t depth = 1;
  int64_t value_depth = 1;
  FeatureMap features;
  float scale = 1;
  bool causal = true;
  Normalize normalize = Normalize::guard;
  float epsilon = 0;
  DType operand = DType::f32;  // or bf16
};

struct LinearStates {
  Linear linear;
};

struct LinearOutputs {
  Linear linear;
};

// The same rows, with each head's tokens in order and in reverse.
struct BothWays {
  Array forward, backward;
};

// One of the steps around the scans of the backward pass. Every array is contiguous.
struct LinearGradients {
  enum class Step { operands, division, inputs };

  Linear forward;
  Array grad_out;
  BothWays a, b, w, grad_sums;
  Array state, state_transposed;
  Array sums, grad_a, grad_b, grad_w, grad_state;  // what the scans give
  Array grad_q, grad_k, grad_v, grad_state_s, grad_state_z;
  Step step = Step::operands;
};

// Every array is contiguous. It is four launches.
struct GatedDelta {
  Array q, k, v, log_decay, beta, state_s, out, final_s;
  int64_t heads = 0;    // key heads, in the whole batch
  int64_t group = 1;    // query heads per key head
  int64_t readers = 1;  // those, and with beta the key head itself
  int64_t length = 0;
  int chunk = kTile;  // tokens
  int64_t chunks = 0;
  int64_t depth = 1;
  int64_t value_depth = 1;
  int64_t gates = 1;  // decays per token: 1 or `depth`
  float scale = 1;

  // Room in f32.
  Array decays, from_start, to_end;  // [heads,L,gates]: a token's own, and products in its chunk
  Array weights;                     // [heads,readers,L,chunk]: for the keys of the same chunk
  Array updates;                     // like v, and v itself without beta
  Array states;                      // [heads,chunks+1,D,Dv]
};

// The tokens in a chunk of MmaDelta. Two chunks must fit the 99 KiB of shared memory that every GPU
// from sm_80 offers.
inline constexpr int kLongestMmaChunk = 32;

constexpr int mma_chunk(int64_t depth) {
  return depth > kWidestMmaHead / 2 ? kLongestMmaChunk / 2 : kLongestMmaChunk;
}

// Three parts in bf16 hold all 24 bits of an f32, and have its range.
inline constexpr int kKeyParts = 3;
// On repeated keys a chunk's inverse has equal entries, whose roundings would add up in step.
inline constexpr int kInverseParts = 2;

constexpr int key_planes(bool has_beta) {
  return has_beta ? 2 : kKeyParts;
}

// The delta rule on tensor cores. It uses no `updates` or `states`, and `weights` only with a gate
// for each channel. Both its states are f32.
struct MmaDelta {
  GatedDelta rule;

  // Room in 16 bits.
  Array queries;  // like q, decayed from the chunk's start
  // Planes like k. With beta they are decayed to the chunk's end, and from its start. Without, they
  // are the parts of the former.
  Array keys;
  Array mixers;  // [heads,chunks,group+2,chunk,chunk]: each head's weights, and the inverse's parts

  Array factors;  // [heads,chunks,chunk+D] in f32: the betas, and each channel's decay in the chunk
};

// Which index of a stored matrix is the one that a product sums over.
enum class Sum { over_columns, over_rows };

// out = a·b / divisors + bias + residual, for each of outer × inner matrices.
struct Product {
  Strided a, b, out, residual;
  Array bias;         // [columns]
  Array divisors;     // [outer,inner,rows]
  Presence presence;  // absent terms are left out of the sums
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t rows = 0;
  int64_t columns = 1;
  int64_t depth = 1;
  int64_t a_repeat = 1;  // this many outer indices in a row share one `a`
  Sum b_sum = Sum::over_columns;
  DType operand = DType::f32;  // a 16-bit type allows tensor cores
};

// Turns each line's scores into an axial kernel, and finds the divisors that renormalize it.
struct Gate {
  enum class Kind { none, softmax, leaky_relu };

  Strided scores;
  Array bias, gamma;
  Array kernel;    // [outer,inner,length,length]
  Array divisors;  // [outer,inner,length]
  Presence presence;
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t length = 1;
  int64_t scores_repeat = 1;
  float scale = 1;
  Kind kind = Kind::none;
};

// The mean over every lattice axis but one: [items,outer,length,inner,C] to [items,length,C].
struct Pool {
  Array x, out;
  Presence presence;
  int64_t items = 0;
  int64_t channels = 1;
  bool reads_absent = false;
};

// RMSNorm, or LayerNorm if `centered`.
struct Norm {
  Array x, weight, bias, out;
  int64_t rows = 0;
  int64_t channels = 1;
  float epsilon = 0;
  bool centered = false;
};

struct Rope {
  Strided x, out;
  Array positions;
  int64_t batch = 0;
  int64_t heads = 1;
  int64_t length = 0;
  int64_t depth = 2;
  int64_t rotary = 2;
  int64_t position_offset = 0;
  double base = 0;
  bool interleaved = false;
};

// to = from + addend, converting types, but 0 in the rows that `valid` marks absent.
struct Copy {
  Strided from, addend, to;
  Array valid;
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t rows = 0;
  int64_t columns = 1;
};

// out = silu(gate) · up
struct SiluProduct {
  Array gate, up, out;
  int64_t count = 0;
};

// out = α·first + (1 − α)·second, with α the sigmoid of one logit per `run` elements.
struct Blend {
  Array logits, first, second, out;
  int64_t count = 0;
  int64_t run = 1;
};

// The sum of `levels` arrays of `count` elements, weighted by the softmax of the logits.
struct MixLevels {
  Array logits, parts, out;
  int64_t levels = 1;
  int64_t count = 0;
};

using Operation = std::variant<Attention, MergeSplits, LinearStates, LinearOutputs, GatedDelta,
                               Product, Gate, Pool, Norm, Rope, Copy, SiluProduct, Blend, MixLevels,
                               AttentionGradients, LinearGradients, MmaDelta>;

}  // namespace attncheck::cuda
