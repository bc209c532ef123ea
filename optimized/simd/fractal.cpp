#include "optimized/simd/fractal.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "optimized/common/parallel.h"
#include "optimized/simd/kernels.h"

namespace attncheck::simd {
namespace {

std::vector<Level> levels_of(const Scope& weights) {
  const std::vector<double> logits = weights["level_logits"].values();
  const std::vector<double> offsets = values_or<double>(weights.find("level_offsets"), 0, 0);
  const double highest = *std::max_element(logits.begin(), logits.end());
  double total = 0;
  for (const double logit : logits) {
    total += std::exp(logit - highest);
  }
  std::vector<Level> levels;
  for (size_t n = 0; n < logits.size(); ++n) {
    const double offset = offsets.empty() ? std::pow(std::numbers::phi, -2.0 * n) : offsets[n];
    levels.push_back(
        {static_cast<float>(offset), static_cast<float>(std::exp(logits[n] - highest) / total)});
  }
  return levels;
}

}  // namespace

void fractal(const Scope& weights, const Params& params, int64_t batch, const Rows& x,
             const Rows& out, const StateTensors& initial, const StateTensors& final) {
  if (batch == 0) {
    return;
  }
  const int64_t heads = params.integer("heads");
  const int64_t length = x.count / batch;
  const int64_t width = x.width / heads;
  const double projection_work = static_cast<double>(x.width) * x.width;

  constexpr int64_t kParts = 3;
  const Buffer storage = Buffer::uninitialized(kParts * x.count * heads, width);
  std::vector<Projection> projections;
  std::vector<Heads> qkv;
  for (int64_t part = 0; part < kParts; ++part) {
    const Tensor bias = weights["b_qkv"].select(0, part);
    projections.emplace_back(weights["w_qkv"].select(0, part).swap_axes(0, 1), &bias);
    qkv.push_back(Heads::stacked(storage.from(part * x.count * heads), heads, length, width));
  }
  for_each_row_block(x.count, kParts * projection_work, [&](int64_t first, int64_t count) {
    const Buffer spare = Buffer::uninitialized(count, x.width);
    const Buffer block = Buffer::uninitialized(count, x.width);
    const Source input = x.slice(first, count).floats(spare);
    for (int64_t part = 0; part < kParts; ++part) {
      projections[part].apply(input, count, block);
      scatter_to_heads(block, first, count, heads, 0, qkv[part]);
    }
  });

  // A chunk's result takes the place of its queries.
  const std::vector<Level> levels = levels_of(weights);
  const double scan_work = static_cast<double>(x.count) * x.width * width * levels.size();
  parallel_for(batch * heads, scan_work, [&](int64_t index) {
    const int64_t b = index / heads;
    const int64_t h = index % heads;
    LinearScan scan({}, levels, length, width, width);
    scan.load(initial, b, h);
    scan.attend(qkv[0].at(b, h), qkv[1].at(b, h), qkv[2].at(b, h), qkv[0].at(b, h));
    scan.store(final, b, h);
  });

  const Projection out_projection(weights["w_out"].swap_axes(0, 1), &weights["b_out"]);
  for_each_row_block(x.count, projection_work, [&](int64_t first, int64_t count) {
    const Buffer joined = Buffer::uninitialized(count, x.width);
    const Buffer block = Buffer::uninitialized(count, x.width);
    gather_from_heads(qkv[0], heads, first, count, joined);
    out_projection.apply(joined, count, block);
    out.slice(first, count).write(block);
  });
}

void run_fractal(const Problem& problem, const TensorMap& outputs) {
  const Tensor x = flattened(problem.input("x"));
  fractal(Scope(problem), problem.params, problem.dim("B"), Rows::of(x),
          Rows::of(flattened(outputs.at("out"))),
          {problem.find("state_s"), problem.find("state_z")},
          {&outputs.at("final_s"), &outputs.at("final_z")});
}

}  // namespace attncheck::simd
