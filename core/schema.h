// What a variant states about its dimensions and tensors, before there is any case.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/names.h"

namespace attncheck {

// What a dimension counts.
enum class Counts {
  batch_items,
  sequences,    // packed end to end
  heads,        // of the keys and values, and of the queries unless those are grouped
  query_heads,  // a multiple of the heads
  tokens,       // with a row of the output for each
  keys,         // tokens that are only attended to
  past_tokens,  // keys from earlier calls
  frames,       // steps in time, with a whole lattice at each
  pages,
  slots,    // of a page
  entries,  // of a list of keys
  blocks,   // of queries or of keys
  channels,
  levels,
  cells,  // along one axis of a lattice
  lines,  // of a lattice, over all batch items and frames
  axes,
};

enum class DimTrait {
  causal,       // causality, where it is claimed, hides what comes later along it
  attended,     // a mask can hide single keys along it
  independent,  // what lies at one index never affects the outputs at another
  derived,      // it follows from the others or from the weights, and --dim cannot name it
};

struct Dimension {
  std::string name;
  Counts counts;
  std::vector<DimTrait> traits = {};

  bool is(DimTrait trait) const { return std::ranges::count(traits, trait) > 0; }
  bool is_length() const;
  bool counts_heads() const { return counts == Counts::heads || counts == Counts::query_heads; }
  // The same operation is done for each batch item and head.
  bool repeats() const { return counts == Counts::batch_items || counts_heads(); }
  bool may_be_empty() const;
};

enum class TensorRole {
  activation,  // floating, in the storage type
  weight,      // the same, and one of a layer's `weights`
  wide,        // floating, in the accumulator's type: states, lse, slopes, sinks
  mask,        // bool once validated
  index,       // i64 once validated
  scale,       // of another input, with f32 entries for each of its rows once validated
};

enum class TensorTrait {
  follows_layout,   // --layout bshd exchanges its heads and its sequence
  values,           // no attention weight depends on it
  bounded,          // the answer diverges if it grows or changes sign
  constant,         // it has no gradient, though it is floating
  may_be_negative,  // of indices
  lists_keys,       // each row holds distinct keys. Kernels get it as int32
  // The output of the same name is what it holds after the call. A user's kernel may write that to
  // the input's own memory, or return it.
  updated_in_place,
  // It came after the first release, so a program that lists no arguments gets it only where
  // --always or --param names it.
  on_request,
  may_have_8_bits,  // in which it stays once validated
};

// An input or an output. A layer's weights have none, since their names depend on the parameters.
struct TensorSchema {
  std::string name;
  Names axes;  // empty where each case decides them
  TensorRole role = TensorRole::activation;
  std::vector<TensorTrait> traits = {};
  std::string feeds = {};  // of an output: the input that it becomes in the next call
  // What users' files call it and its gradient, in lower case.
  Names other_names = {};
  Names other_gradient_names = {};
  std::string replaced_by = {};  // a parameter under which a kernel does not get it

  bool is(TensorTrait trait) const { return std::ranges::count(traits, trait) > 0; }
  bool is_floating() const { return role != TensorRole::mask && role != TensorRole::index; }
};

}  // namespace attncheck
