// Softmax kernels on quantized and latent inputs. They dequantize for the plain kernel.
#pragma once

#include <vector>

#include "selftest/faults/catalogue.h"
#include "selftest/faults/quirks.h"

namespace attncheck::faults {

// stored_faults.cpp describes each.
enum class Misread {
  none,

  descales_exchanged,
  key_descale_for_values,
  query_descale_ignored,
  value_descale_ignored,
  key_descale_off,
  value_descale_off,
  descale_divides,
  descale_in_bf16,
  first_entry_for_all,
  descale_of_first_sequence,
  descale_of_first_head,
  descale_by_query_head,
  descale_heads_before_sequences,
  descale_of_tile_start,
  partial_block_joins_previous,
  descale_of_first_channels,
  descale_by_logical_page,
  descale_of_page_start,

  subnormal_codes_flushed,
  subnormal_codes_with_leading_one,
  top_binade_is_special,
  fnuz_with_usual_bias,
  e5m2_taken_as_e4m3,
  int8_unsigned,
  q4_neighbours_in_a_byte,
  q4_twos_complement,
  q4_scale_without_sign,
  scale_of_first_block,
  subnormal_block_scales_flushed,
  fp4_halves_exchanged,
  fp4_half_taken_as_zero,
  mxfp4_bias_off,
  nvfp4_blocks_of_32,

  values_from_last_channels,
  scores_without_last_channels,
  scale_from_value_dim,
  values_cut_at_256,
  latent_values_without_descale,
};

struct Dequantizing {
  Misread misread = Misread::none;
  bool paged = false;    // it takes only a paged cache
  bool narrows = false;  // it rounds the values to the storage type
};

ImplementationPtr dequantizing_kernel(Traits traits, Dequantizing how, const Quirks& quirks);

std::vector<FaultyKernel> stored_faults();
std::vector<ImplementationPtr> stored_controls();

}  // namespace attncheck::faults
