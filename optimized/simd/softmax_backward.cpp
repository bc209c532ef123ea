// Softmax's gradients in one pass over the tiles, with the weights recomputed from `lse`. A task
// owns one key head, so its sums have one order. Tiles are laid out as in attention.h.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/common/gradients.h"
#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"
#include "optimized/simd/key_sight.h"

namespace attncheck::simd {
namespace {

struct Gradients {
  Heads out;
  Heads q;
  Heads k;
  Heads v;
  OptionGradients<float>& options;
};

// A hidden NaN must not get past its factor of 0. One that is read is in the scores already.
void zero_non_finite(const Buffer& buffer, int64_t rows) {
  if (!all_finite(buffer, rows, buffer.stride())) {
    std::replace_if(
        buffer[0], buffer[rows], [](float x) { return !std::isfinite(x); }, 0.0F);
  }
}

Buffer copy_of(const Rows& rows) {
  Buffer buffer(rows.count, rows.width, 0);
  rows.read(buffer);
  return buffer;
}

void scale_buffer(const Buffer& buffer, int64_t rows, float factor) {
  std::transform(buffer[0], buffer[rows], buffer[0], [=](float x) { return x * factor; });
}

class BackwardPass {
 public:
  BackwardPass(const Attention& attention, const Gradients& gradients, int64_t b, int64_t key_head)
      : attention_(attention),
        gradients_(gradients),
        key_count_(attention.k.first.count),
        depth_(attention.k.first.width),
        width_(attention.v.first.width),
        keys_(copy_of(attention.k.at(b, key_head))),
        values_(copy_of(attention.v.at(b, key_head))) {
    if (!all_finite(keys_, key_count_, depth_)) {
      finite_keys_ = copy_of(attention.k.at(b, key_head));
      zero_non_finite(finite_keys_, key_count_);
    }
  }

  void add_block(const QueryBlock& block) {
    load_block(block);
    KeySight sight(attention_, block);
    for (int64_t first = sight.begin(); first < sight.end(); first += kKeyTile) {
      add_tile(block, sight, first, std::min(kKeyTile, sight.end() - first));
    }
    scale_buffer(grad_queries_, depth_, scale_);
    rows_of(gradients_.q, block).write_transposed(grad_queries_);
  }

  void write_keys(int64_t b, int64_t key_head) const {
    scale_buffer(grad_keys_, key_count_, scale_);
    gradients_.k.at(b, key_head).write(grad_keys_);
    gradients_.v.at(b, key_head).write(grad_values_);
  }

 private:
  static Rows rows_of(const Heads& heads, const QueryBlock& block) {
    return heads.at(block.sequence, block.first_head).slice(block.first_query, block.queries);
  }

  void load_block(const QueryBlock& block) {
    rows_of(attention_.q, block).read(queries_);
    transpose(queries_, kQueryTile, depth_, query_lanes_);
    zero_non_finite(queries_, block.queries);
    rows_of(gradients_.out, block).read(grad_out_);
    transpose(grad_out_, kQueryTile, width_, grad_out_lanes_);
    std::fill(grad_queries_[0], grad_queries_[depth_], 0.0F);

    rows_of(attention_.out, block).read_transposed(out_lanes_);
    means_.fill(0);
    for (int64_t channel = 0; channel < width_; ++channel) {
      for (int64_t lane = 0; lane < kQueryTile; ++lane) {
        means_[lane] += grad_out_lanes_[channel][lane] * out_lanes_[channel][lane];
      }
    }
    const Rows lse = attention_.lse.value().at(block.sequence, block.first_head);
    lse.columns(block.first_query, block.queries).read({lse_.data()});
    const float unit = attention_.options.lse_base_2 ? std::numbers::ln2_v<float> : 1;
    for (int64_t lane = 0; lane < block.queries; ++lane) {
      // An empty row's scores are all -inf, and need a finite number to be measured against.
      lse_[lane] = std::isinf(lse_[lane]) ? 0 : lse_[lane] * unit;
      if (!attention_.sinks.empty()) {
        const float weight = std::exp(attention_.sinks[block.first_head] - lse_[lane]);
        gradients_.options.sinks[block.first_head] -= weight * means_[lane];
      }
    }
  }

  void add_tile(const QueryBlock& block, KeySight& sight, int64_t first, int64_t count) {
    const auto softcap = static_cast<float>(attention_.options.softcap);
    ScoreEdit edit{.hidden = -INFINITY, .scale = scale_, .softcap = softcap};
    const KeySight::Cover cover = sight.look_at(first, count, edit);
    if (cover == KeySight::Cover::none) {
      return;
    }
    const int64_t lanes = padded(block.queries);
    multiply({count, lanes, depth_, as_is(keys_.from(first)), query_lanes_, weights_});
    multiply({count, lanes, width_, as_is(values_.from(first)), grad_out_lanes_, grad_scores_});
    if (softcap > 0) {
      std::copy(weights_[0], weights_[count], products_[0]);
    }
    const bool plain = cover == KeySight::Cover::all && softcap == 0 &&
                       !attention_.bias.present() && attention_.slopes.empty();
    if (!plain) {
      edit_scores(edit, weights_, count, lanes);
    }
    differentiate_softmax({plain ? scale_ : 1, lse_.data(), means_.data()}, weights_, grad_scores_,
                          count, lanes);
    if (attention_.bias.present() || !attention_.slopes.empty()) {
      add_to_options(block, edit, first, count);
    }
    if (softcap > 0) {
      through_softcap(scale_ / softcap, products_, grad_scores_, count, lanes);
    }

    const Target grad_values = grad_values_.from(first);
    const Target grad_keys = grad_keys_.from(first);
    const Buffer& keys = finite_keys_.data() != nullptr ? finite_keys_ : keys_;
    multiply({count, grad_out_.stride(), block.queries, as_is(weights_), grad_out_, grad_values,
              grad_values});
    multiply({count, queries_.stride(), block.queries, as_is(grad_scores_), queries_, grad_keys,
              grad_keys});
    multiply({depth_, lanes, count, transposed(keys.from(first)), grad_scores_, grad_queries_,
              grad_queries_});
  }

  void add_to_options(const QueryBlock& block, const ScoreEdit& edit, int64_t first,
                      int64_t count) const {
    for (int64_t lane = 0; lane < block.queries; ++lane) {
      for (int64_t row = 0; row < count; ++row) {
        const int64_t distance = std::abs(static_cast<int64_t>(edit.origin) + row - lane);
        gradients_.options.add(block.sequence, block.first_head, block.first_query + lane,
                               first + row, distance, grad_scores_[row][lane]);
      }
    }
  }

  const Attention& attention_;
  const Gradients& gradients_;
  float scale_ = static_cast<float>(attention_.options.scale);
  int64_t key_count_;
  int64_t depth_;
  int64_t width_;
  Buffer keys_;
  Buffer values_;
  Buffer finite_keys_;  // only if some key is not finite
  Buffer grad_keys_{key_count_, depth_, 0};
  Buffer grad_values_{key_count_, width_, 0};

  // Of the current block: as rows, and with a lane for each query.
  Buffer queries_{kQueryTile, depth_, 0};
  Buffer grad_out_{kQueryTile, width_, 0};
  Buffer query_lanes_{depth_, kQueryTile, 0};
  Buffer grad_out_lanes_{width_, kQueryTile, 0};
  Buffer out_lanes_{width_, kQueryTile, 0};
  Buffer grad_queries_{depth_, kQueryTile, 0};
  LaneValues lse_ = {};
  LaneValues means_ = {};

  // Of the current tile.
  Buffer weights_{kKeyTile, kQueryTile, 0};
  Buffer grad_scores_{kKeyTile, kQueryTile, 0};
  Buffer products_{kKeyTile, kQueryTile, 0};
};

}  // namespace

void run_softmax_backward(const Problem& problem, const TensorMap& outputs) {
  const Attention attention = attention_of(problem, outputs);
  attend(attention);
  OptionGradients<float> options(problem);
  const Gradients gradients{Heads::of(problem.input(kGradOut)), Heads::of(outputs.at("grad.q")),
                            Heads::of(outputs.at("grad.k")), Heads::of(outputs.at("grad.v")),
                            options};
  const int64_t key_heads = problem.dim("Hkv");
  const int64_t queries = problem.dim("Lq");
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Lk");
  parallel_for(problem.dim("B") * key_heads, options.any() ? 0 : work, [&](int64_t index) {
    const int64_t b = index / key_heads;
    const int64_t key_head = index % key_heads;
    BackwardPass pass(attention, gradients, b, key_head);
    for (int64_t h = key_head * attention.group; h < (key_head + 1) * attention.group; ++h) {
      for (int64_t first = 0; first < queries; first += kQueryTile) {
        pass.add_block({b, h, 1, first, std::min(kQueryTile, queries - first)});
      }
    }
    pass.write_keys(b, key_head);
  });
  options.write_to(outputs);
}

}  // namespace attncheck::simd
