// A probe is a kind of input that is made to expose a kind of fault.
#pragma once

#include <any>
#include <string>

#include "core/tensor.h"
#include "properties/generators/preferences.h"

namespace attncheck {

// How long the sequences are: up to 6, 70, 300, 1,100, 4,400, and past 32,768.
enum class Size { tiny, small, medium, large, very_large, huge };

struct Probe {
  std::string name;  // as reports and counterexamples have it
  Size smallest = Size::tiny;
  Size largest = Size::medium;
  Shape channels = {};  // the sizes of a head or a row, in place of the usual ones
  Preferences preferred = {};
  bool graded = false;        // its values are random enough for the grade
  bool readout = false;       // one-hot values and grad_out make the results show the weights
  bool tilted = false;        // one-hot values grow or fade along the sequence
  bool forward_only = false;  // any backward pass would give only rounding error
  // How it fills the tensors, in the type that its variant's generator reads: SoftmaxFills, say.
  // Without any, they get the defaults of that type.
  std::any fills = {};

  // Copies that differ in one respect.
  Probe from(Size size) const;
  Probe up_to(Size size) const;
  Probe preferring(Preferences preferences) const;
  Probe filling(std::any own) const;
};

// Gaussian values, with any of the variant's options.
inline const Probe kRandom{.name = "random", .graded = true};
// Every element of a tensor is the same, so that rounding errors add up.
inline const Probe kConstants{.name = "constants"};
// The probe of every case that is about an Edge.
inline const Probe kEdgeValues{.name = "edge values"};

}  // namespace attncheck
