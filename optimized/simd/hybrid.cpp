// The hybrid layer, whose two paths share their projections and RoPE.
#include "optimized/simd/hybrid.h"

#include <cmath>

#include "optimized/common/parallel.h"
#include "optimized/simd/attention.h"
#include "optimized/simd/feed_forward.h"
#include "optimized/simd/kernels.h"
#include "optimized/simd/linear.h"
#include "optimized/simd/rope.h"

namespace attncheck::simd {
namespace {

// All heads' keys, or values, in f32: the past and then the new ones.
class Cache {
 public:
  Cache(const Tensor* past, const Tensor* present, const Shape& shape) : shape_(shape) {
    // An f32 output serves as the buffer.
    if (present != nullptr && present->dtype() == DType::f32) {
      heads_ = Heads::of(*present);
    } else {
      storage_ = Buffer::uninitialized(shape[0] * shape[1] * shape[2], shape[3]);
      heads_ = Heads::stacked(storage_, shape[1], shape[2], shape[3]);
      present_ = present;
    }
    if (past != nullptr) {
      const Heads stored = Heads::of(*past);
      for_each_head([&](int64_t b, int64_t h, Target own) { stored.at(b, h).read(own); });
    }
  }

  const Heads& heads() const { return heads_; }

  void write_present() const {
    if (present_ != nullptr) {
      const Heads stored = Heads::of(*present_);
      for_each_head([&](int64_t b, int64_t h, Target own) { stored.at(b, h).write(own); });
    }
  }

 private:
  void for_each_head(const std::function<void(int64_t, int64_t, Target)>& task) const {
    const int64_t count = shape_[0] * shape_[1];
    parallel_for(count, count * shape_[2] * shape_[3], [&](int64_t index) {
      const int64_t b = index / shape_[1];
      const int64_t h = index % shape_[1];
      task(b, h, heads_.at(b, h).in_place());
    });
  }

  Shape shape_;
  Buffer storage_;
  Heads heads_;
  const Tensor* present_ = nullptr;
};

class HybridPass {
 public:
  HybridPass(const Scope& weights, const Params& params, int64_t batch, const Rows& x,
             const HybridContext& context)
      : weights_(weights),
        options_(HybridOptions::from(params)),
        x_(x),
        mask_(context.mask),
        batch_(batch),
        heads_(weights["alpha_router.0.bias"].size()),
        length_(x.count / batch),
        past_(context.past_k != nullptr ? context.past_k->dim(2) : 0),
        width_(x.width / heads_),
        keys_(context.past_k, context.present_k, {batch, heads_, past_ + length_, width_}),
        values_(context.past_v, context.present_v, {batch, heads_, past_ + length_, width_}),
        storage_(Buffer::uninitialized(2 * x.count * heads_, width_)),
        queries_(Heads::stacked(storage_, heads_, length_, width_)),
        softmax_out_(Heads::stacked(storage_.from(x.count * heads_), heads_, length_, width_)),
        routes_(Buffer::uninitialized(x.count, heads_)) {}

  void run(const Rows& out) const {
    project();
    keys_.write_present();
    values_.write_present();
    Attention attention{.options = {.scale = 1 / std::sqrt(width_),
                                    .causal = options_.causal,
                                    .softcap = options_.softcap},
                        .sequences = whole_items(batch_, length_, keys_.heads().first.count),
                        .heads = heads_,
                        .q = queries_,
                        .k = keys_.heads(),
                        .v = values_.heads(),
                        .out = softmax_out_,
                        .mask = Planes<uint8_t>(mask_)};
    attend(attention);

    // The linear path's result takes the place of the queries. A mask rules out a running state.
    if (mask_ != nullptr && !options_.linear_sees_all) {
      attention.options = {.causal = options_.causal};
      attention.out = queries_;
      attention.linear_weights = true;
      attend(attention);
    } else {
      scan();
    }
    blend(out);
  }

 private:
  void project() const {
    const Projection to_q(weights_["q_proj.weight"]);
    const Projection to_k(weights_["k_proj.weight"]);
    const Projection to_v(weights_["v_proj.weight"]);
    const Projection router(weights_["alpha_router.0.weight"], &weights_["alpha_router.0.bias"]);
    const Rotation rotation({options_.rope_base, past_, width_}, length_);
    for_each_row_block(x_.count, 3.0 * x_.width * x_.width, [&](int64_t first, int64_t count) {
      const Buffer spare = Buffer::uninitialized(count, x_.width);
      const Buffer block = Buffer::uninitialized(count, x_.width);
      const Source input = x_.slice(first, count).floats(spare);
      const auto project_rotated = [&](const Projection& projection) {
        projection.apply(input, count, block);
        for (int64_t row = 0; row < count; ++row) {
          for (int64_t h = 0; h < heads_; ++h) {
            rotation.apply((first + row) % length_, block[row] + h * width_);
          }
        }
      };
      project_rotated(to_q);
      scatter_to_heads(block, first, count, heads_, 0, queries_);
      project_rotated(to_k);
      scatter_to_heads(block, first, count, heads_, past_, keys_.heads());
      to_v.apply(input, count, block);
      scatter_to_heads(block, first, count, heads_, past_, values_.heads());
      router.apply(input, count, routes_.from(first));
    });
  }

  void scan() const {
    const LinearOptions options{.causal = options_.causal && !options_.linear_sees_all,
                                .normalize = LinearOptions::Normalize::epsilon,
                                .epsilon = kHybridEpsilon};
    const std::vector<Level> one_level(1);
    const double work = static_cast<double>(batch_) * (past_ + length_) * x_.width * width_;
    parallel_for(batch_ * heads_, work, [&](int64_t index) {
      const Rows q = queries_.at(index / heads_, index % heads_);
      const Rows k = keys_.heads().at(index / heads_, index % heads_);
      const Rows v = values_.heads().at(index / heads_, index % heads_);
      LinearScan scan(options, one_level, past_ + length_, width_, width_);
      scan.absorb(k.slice(0, past_), v.slice(0, past_));
      scan.attend(q, k.slice(past_, length_), v.slice(past_, length_), q);
    });
  }

  void blend(const Rows& out) const {
    const Projection to_out(weights_["o_proj.weight"]);
    for_each_row_block(x_.count, x_.width * x_.width, [&](int64_t first, int64_t count) {
      const Buffer joined = Buffer::uninitialized(count, x_.width);
      const Buffer linear = Buffer::uninitialized(count, x_.width);
      gather_from_heads(softmax_out_, heads_, first, count, joined);
      gather_from_heads(queries_, heads_, first, count, linear);
      for (int64_t row = 0; row < count; ++row) {
        for (int64_t h = 0; h < heads_; ++h) {
          // The smaller share is not taken from 1, which would cancel.
          const float route = routes_[first + row][h];
          const float odds = std::exp(-std::abs(route));
          const float softmax_share = (route < 0 ? odds : 1) / (1 + odds);
          const float linear_share = (route < 0 ? 1 : odds) / (1 + odds);
          for (int64_t c = h * width_; c < (h + 1) * width_; ++c) {
            joined[row][c] = softmax_share * joined[row][c] + linear_share * linear[row][c];
          }
        }
      }
      const Buffer& result = linear;
      to_out.apply(joined, count, result);
      out.slice(first, count).write(result);
    });
  }

  const Scope& weights_;
  HybridOptions options_;
  Rows x_;
  const Tensor* mask_;
  int64_t batch_;
  int64_t heads_;
  int64_t length_;
  int64_t past_;
  int64_t width_;
  Cache keys_;
  Cache values_;
  Buffer storage_;
  Heads queries_;
  Heads softmax_out_;
  Buffer routes_;
};

}  // namespace

HybridContext context_of(const Problem& problem, const TensorMap& outputs) {
  return {problem.find("mask"), problem.find("past_k"), problem.find("past_v"),
          &outputs.at("present_k"), &outputs.at("present_v")};
}

void hybrid(const Scope& weights, const Params& params, int64_t batch, const Rows& x,
            const Rows& out, const HybridContext& context) {
  if (batch > 0) {
    HybridPass(weights, params, batch, x, context).run(out);
  }
}

void run_hybrid(const Problem& problem, const TensorMap& outputs) {
  const Tensor x = flattened(problem.input("x"));
  hybrid(Scope(problem), problem.params, problem.dim("B"), Rows::of(x),
         Rows::of(flattened(outputs.at("out"))), context_of(problem, outputs));
}

}  // namespace attncheck::simd
