// Pieces of generators that several variants share.
#pragma once

#include "properties/variants/probes.h"
#include "properties/variants/suite.h"

namespace attncheck::suites {

// Head sizes: odd ones, those of real models, and only narrow ones for long sequences.
Shape head_sizes(Size size);

// Key heads, of which --dim allows Hq to be a multiple.
int64_t draw_key_heads(Draft& draft, const std::string& name, const Shape& usual);

// Dv: one of `usual` with that probability, or else D. A real shape says which.
int64_t draw_value_size(Draft& draft, int64_t d, const Shape& usual, double probability,
                        const Draft::Fits& fits = {});

// The length at which a real shape's output, of so many elements for each token, is large enough.
double most_tokens(const Draft& draft, double elements_per_token);

Extras with_each(const std::vector<Edge>& edges);

// One-hot values that grow or fade along the sequence, so that the newest or the oldest key that a
// channel sees stands out of it, however many keys share the channel.
Fill tilted_one_hot(int64_t width, int64_t length, bool growing);

// `full` with some axes cut to 1 and some leading ones dropped.
Shape broadcast_shape(Draft& draft, const std::string& name, Shape full);

// A mask over scores: random, padding, or with whole rows empty.
void add_mask(Draft& draft, const Shape& full);

// How a probe fills the tensors of a layer. Layers nest, so they have one type between them.
struct LayerFills {
  Fill x = {};                   // in place of Gaussian values with the case's edges
  double gate_gain = 1;          // of SwiGLU
  bool tiny_features = false;    // of the fractal layer's queries
  bool loud_absent_key = false;  // in the axial block's bias
  bool signed_gate = false;      // that bias is not lifted above 0
};

// The probes that every layer has, and the `x` for them.
std::vector<Probe> layer_probes(Size largest);
Fill layer_input(Draft& draft);

// Draws H and D, with C = H·D.
struct Heads {
  int64_t count;
  int64_t size;

  int64_t channels() const { return count * size; }
};
Heads draw_heads(Draft& draft, bool even_size, const std::string& param = "");

void add_norm_weight(Draft& draft, const std::string& name, int64_t channels);
// Returns F.
int64_t add_swiglu_weights(Draft& draft, const std::string& prefix, int64_t channels);
void add_fractal_weights(Draft& draft, const std::string& prefix, Heads heads, int64_t levels);
void add_hybrid_weights(Draft& draft, const std::string& prefix, Heads heads);
void choose_hybrid_params(Draft& draft, const std::string& prefix);

// Parameters, x, the past and the mask of a hybrid layer.
Heads draw_hybrid_context(Draft& draft);

struct LatticeDraft {
  Shape frames;  // B, and T if there is time
  Shape shape;
  std::optional<Tensor> valid;

  Shape x_shape(int64_t channels) const;
};

// Draws `time`, the sizes and `valid`, for about so many cells, with at least so many axes.
LatticeDraft draw_lattice(Draft& draft, int64_t cells, int64_t least_rank, double time_probability);

}  // namespace attncheck::suites
