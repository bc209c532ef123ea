// Softmax kernels that quantize inside, as FlashAttention 3, SageAttention and ggml do.
#pragma once

#include <vector>

#include "selftest/faults/catalogue.h"
#include "selftest/faults/matrix.h"

namespace attncheck::faults::quantizing {

enum class Code { none, f16, e4m3, e5m2, int8, q8_0 };

// The elements that share a scale.
enum class Sharing { tensor, head, rows, channel };

// How a scale follows from their largest size.
enum class Scaling { exact, in_storage_type, power_of_two, none };

enum class Slip {
  none,
  key_dropped,
  last_key_dropped,
  query_descale_low,
  key_descale_high,
  value_descale_high,
  value_descale_low,
  key_descale_of_first_head,
  value_descale_of_first_item,
  descales_swapped,
  descale_after_softcap,
  prescale_left_in_lse,
  weights_truncated,
  inputs_truncated,
  mean_left_out_of_lse,
  key_scale_of_previous_block,
  descale_by_128,
  code_128_wraps,
  first_q8_scale_for_all,
};

struct InputScheme {
  Code code = Code::none;
  Sharing sharing = Sharing::head;
  int64_t rows = 1;  // of Sharing::rows
};

struct Scheme {
  InputScheme q = {};
  InputScheme k = {};
  InputScheme v = {};
  Scaling scaling = Scaling::exact;
  bool smooths_keys = false;  // by the mean of all rows of k, in all packed sequences

  Code weights = Code::none;
  float prescale = 1;
  bool normalizes_weights = false;
  bool sums_rounded_weights = false;
  Fp8Sums sums = Fp8Sums::f32;
  int64_t tile_keys = 128;
  bool reversed_tiles = false;

  Slip slip = Slip::none;
};

// To the nearest code, saturating, or else toward zero.
float to_code(Code code, float x, bool truncates = false);

// An element is its code times the scales of its row and of its channel.
struct CodedMatrix {
  Matrix codes;
  std::vector<float> row_scales;
  std::vector<float> channel_scales;
};

// One head of an input. `largest` is that of the whole tensor.
CodedMatrix quantize_head(Matrix values, const InputScheme& own, const Scheme& scheme,
                          float largest, DType storage);

// Inputs that were quantized before the call are taken as they are.
ImplementationPtr kernel_with(Traits traits, const Scheme& scheme);

std::vector<FaultyKernel> planted_faults();
std::vector<ImplementationPtr> controls();

}  // namespace attncheck::faults::quantizing
