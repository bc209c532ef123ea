// The recurrence as it is defined, a token at a time.
#include "optimized/common/delta_heads.h"
#include "optimized/common/operands.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/grid.h"
#include "optimized/loop/kernels.h"

namespace attncheck::loop {
namespace {

// `log_decay` has one value for all rows, or one for each.
template <class T>
void decay_rows(Grid<T>& state, const T* log_decay, int64_t gates) {
  T factor = 1;
  for (int64_t d = 0; d < state.rows; ++d) {
    factor = d < gates ? std::exp(log_decay[d]) : factor;
    for (int64_t channel = 0; channel < state.columns; ++channel) {
      state[d][channel] *= factor;
    }
  }
}

// sums += x·state
template <class T>
void add_reading(T* sums, const T* x, const Grid<T>& state) {
  for (int64_t d = 0; d < state.rows; ++d) {
    add_scaled(sums, x[d], state[d], state.columns);
  }
}

template <class T>
void run_delta_head(const Problem& problem, const TensorMap& outputs, int64_t b, int64_t h) {
  const int64_t length = problem.dim("L");
  const int64_t group = problem.dim("Hq") / problem.dim("H");
  const auto readers = [&](const Tensor& tensor) {
    return tensor.select(0, b).slice(0, h * group, (h + 1) * group);
  };
  const auto optional = [&](const char* name) {
    const Tensor* tensor = problem.find(name);
    return tensor ? head_of(*tensor, b, h).values<T>() : std::vector<T>();
  };
  const Grid<T> q(readers(problem.input("q")));
  const Grid<T> k(head_of(problem.input("k"), b, h));
  const Grid<T> v(head_of(problem.input("v"), b, h));
  const std::vector<T> log_decay = optional("log_decay");
  const std::vector<T> beta = optional("beta");
  Grid<T> state(k.columns, v.columns);
  std::ranges::copy(optional("state_s"), state.values.begin());

  Grid<T> out(q.rows, v.columns);
  std::vector<T> update(v.columns);
  for (int64_t token = 0; token < length; ++token) {
    if (const int64_t gates = std::ssize(log_decay) / length; gates > 0) {
      decay_rows(state, &log_decay[token * gates], gates);
    }
    std::ranges::fill(update, 0);
    if (!beta.empty()) {
      add_reading(update.data(), k[token], state);
    }
    for (int64_t channel = 0; channel < v.columns; ++channel) {
      update[channel] = (beta.empty() ? 1 : beta[token]) * (v[token][channel] - update[channel]);
    }
    for (int64_t d = 0; d < k.columns; ++d) {
      add_scaled(state[d], k[token][d], update.data(), v.columns);
    }
    for (int64_t row = token; row < q.rows; row += length) {
      add_reading(out[row], q[row], state);
    }
  }
  const auto scale = static_cast<T>(problem.params.real("scale"));
  for (T& value : out.values) {
    value *= scale;
  }
  out.write_to(readers(outputs.at("out")));
  state.write_to(head_of(outputs.at("final_s"), b, h));
}

template <class T>
void run_gated_delta(const Problem& problem, const TensorMap& outputs) {
  const int64_t heads = problem.dim("H");
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Dv");
  parallel_for(problem.dim("B") * heads, work, [&](int64_t index) {
    run_delta_head<T>(problem, outputs, index / heads, index % heads);
  });
}

}  // namespace

Kernel gated_delta_kernel() {
  return on_plain_delta_heads(by_storage(run_gated_delta<float>, run_gated_delta<double>));
}

}  // namespace attncheck::loop
