// The curated cases, before they have a storage type. Each variant's file lists its own.
#pragma once

#include <string>
#include <vector>

#include "core/names.h"
#include "golden/designs/patterns.h"
#include "properties/generators/stored_values.h"

namespace attncheck::golden {

class Sketch;

// Gives a tensor other values than its usual ones, or brings in an optional tensor.
struct Choice {
  std::string tensor;
  Pattern pattern;
  Names axes = {};  // if not the usual ones; "1" broadcasts
};

struct Design {
  std::string name;  // part of the vector's id, so it never changes
  std::string exposes;
  std::string setup = {};  // sizes and parameters, such as "Lk=65 causal=true"
  std::vector<Choice> choices = {};
  std::vector<DType> not_in = {};      // types whose range or precision it does not suit
  std::string promise = {};            // an optional promise that it relies on
  bool gradients = false;              // it holds `grad_out`
  std::string specialty = {};          // a suite has it only if an option names this
  CodeRange codes = CodeRange::loose;  // if its inputs are quantized
};

inline constexpr const char* kHiddenNan = "hidden-nan";

// A design that is used again with gradients.
struct Repeat {
  std::string design;
  std::string exposes;
};

struct Family {
  std::string variant;
  std::string usual_params;  // where neither the design nor the user sets them
  void (*draw)(Sketch&);
  std::vector<Design> designs;
  std::vector<Repeat> with_gradients = {};
  // The tensor whose size the output follows, or that is normalized. It is made huge and tiny.
  std::string values = {};
  bool has_huge_gradients = false;
};

const std::vector<Family>& all_families();

#define ATTNCHECK_VARIANT(name) Family name##_family();
#include "golden/designs/variants.inc"

// Adds the offsets that a design with a size for N chooses. Returns the dimension that counts the
// states: N if it is packed, else B.
std::string draw_sequences(Sketch& sketch);

// Softmax's `indices` and `block_mask`, and the designs for all of its specialties.
void draw_key_selection(Sketch& sketch);
Family with_specialty_designs(Family softmax);

// Softmax's D and Dv, which have to suit its stored types, and its designs for those types.
void settle_widths(Sketch& sketch);
Family with_storage_designs(Family softmax);
// As the case's parameters and --always ask.
void store_inputs(Case& drawn, const Names& always, CodeRange range, Storing storing);

// Softmax's `keep`, and the designs for dropout and sigmoid weights.
void draw_dropout_pattern(Sketch& sketch);
Family with_weighting_designs(Family softmax);

// Adds designs that a suite has only on request. The first also comes with gradients.
void add_specialty(Family& family, const std::string& specialty, std::vector<Design> designs);

// The pools of cache_append that --dtype gives 8 bits, with the descales that --always names.
void quantize_pools(Case& drawn, const Names& always, const TypesByName& types);

// Repeats some of the family's designs with gradients.
Family with_gradient_designs(Family family);

// Adds designs with huge and tiny numbers.
Family with_magnitude_designs(Family family);

// Parts of layers that other layers contain.
void draw_heads(Sketch& sketch, int64_t heads, bool even_size);
void draw_hybrid_context(Sketch& sketch);
void draw_hybrid_weights(Sketch& sketch, const std::string& prefix);
void draw_fractal_weights(Sketch& sketch, const std::string& prefix);
void draw_swiglu_weights(Sketch& sketch, const std::string& prefix);
// Draws `x` and `valid`, once C is settled. Returns the cells of all batch items and time steps.
int64_t draw_lattice(Sketch& sketch);
int64_t lattice_length(const Sketch& sketch, int64_t axis);

// Two cells in three, the first among them, and never a whole line of three or more.
Pattern most_cells();
// NaN in the cells of `x` that most_cells leaves out, where there is no time axis.
Pattern nan_where_absent();

}  // namespace attncheck::golden
