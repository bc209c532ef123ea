#include "optimized/loop/linear.h"

#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

template <class T>
void run_linear(const Problem& problem, const TensorMap& outputs) {
  const LinearOptions options = LinearOptions::from(problem.params);
  const int64_t heads = problem.dim("H");
  const int64_t z_size = problem.dim("D");
  const int64_t s_size = z_size * problem.dim("Dv");
  const int64_t count = problem.dim("B") * heads;
  std::vector<T> s = values_or<T>(problem.find("state_s"), count * s_size, 0);
  std::vector<T> z = values_or<T>(problem.find("state_z"), count * z_size, 0);

  parallel_for(count, static_cast<double>(s.size()) * problem.dim("L"), [&](int64_t index) {
    const auto own = [&](const Tensor& tensor) {
      return head_of(tensor, index / heads, index % heads);
    };
    const Grid<T> q(own(problem.input("q")));
    const Grid<T> k(own(problem.input("k")));
    const Grid<T> v(own(problem.input("v")));
    linear_attention(options, q, k, v, &s[index * s_size], &z[index * z_size])
        .write_to(own(outputs.at("out")));
  });
  outputs.at("final_s").assign(s);
  outputs.at("final_z").assign(z);
}

}  // namespace

template <class T>
Grid<T> linear_attention(const LinearOptions& options, const Grid<T>& q, const Grid<T>& k,
                         const Grid<T>& v, T* s, T* z) {
  const int64_t width = v.columns;
  Grid<T> out(q.rows, width);
  const auto absorb = [&](int64_t token) {
    for (int64_t d = 0; d < k.columns; ++d) {
      const T b = feature(options, k[token][d]);
      add_scaled(s + d * width, b, v[token], width);
      z[d] += b;
    }
  };
  const auto answer = [&](int64_t token) {
    T denominator = 0;
    for (int64_t d = 0; d < q.columns; ++d) {
      const T a = static_cast<T>(options.scale) * feature(options, q[token][d]);
      add_scaled(out[token], a, s + d * width, width);
      denominator += a * z[d];
    }
    for (int64_t channel = 0; channel < width; ++channel) {
      out[token][channel] = normalized(options, out[token][channel], denominator);
    }
  };
  for (int64_t token = 0; token < q.rows; ++token) {
    absorb(token);
    if (options.causal) {
      answer(token);
    }
  }
  for (int64_t token = 0; !options.causal && token < q.rows; ++token) {
    answer(token);
  }
  return out;
}

template Grid<float> linear_attention(const LinearOptions&, const Grid<float>&, const Grid<float>&,
                                      const Grid<float>&, float*, float*);
template Grid<double> linear_attention(const LinearOptions&, const Grid<double>&,
                                       const Grid<double>&, const Grid<double>&, double*, double*);

Kernel linear_kernel() {
  return by_storage(run_linear<float>, run_linear<double>);
}

}  // namespace attncheck::loop
