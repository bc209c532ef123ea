// Softmax's gradients, a query at a time. Each row's weights are worked out afresh.
#include <utility>

#include "optimized/common/gradients.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/softmax.h"

namespace attncheck::loop {
namespace {

// One key head and the queries that read it.
template <class T>
class KeyHeadBackward {
 public:
  KeyHeadBackward(const Problem& problem, int64_t b, int64_t key_head, OptionGradients<T>& options)
      : k_(head_of(problem.input("k"), b, key_head)),
        v_(head_of(problem.input("v"), b, key_head)),
        b_(b),
        options_(options) {}

  // Returns the gradient of `q`.
  Grid<T> add_head(const SoftmaxHead<T>& head, int64_t h, const Grid<T>& q,
                   const Grid<T>& grad_out) {
    Grid<T> grad_q(q.rows, q.columns);
    for (int64_t query = 0; query < q.rows; ++query) {
      add_row(head, h, query, q[query], grad_out[query], grad_q[query]);
    }
    return grad_q;
  }

  void write_to(const Tensor& grad_k, const Tensor& grad_v) const {
    grad_k_.write_to(grad_k);
    grad_v_.write_to(grad_v);
  }

 private:
  struct Term {
    int64_t key;
    T product;
    T weight;  // the score, until the row's maximum is known
    T grad_weight;
    T grad_score = 0;
  };

  static void differentiate_sigmoid(std::vector<Term>& terms) {
    for (Term& term : terms) {
      const T score = std::exchange(term.weight, sigmoid(term.weight));
      term.grad_score = term.weight * sigmoid(-score) * term.grad_weight;
    }
  }

  // Returns the gradient of the sink.
  static T differentiate_softmax(std::vector<Term>& terms, T sink) {
    T highest = sink;
    for (const Term& term : terms) {
      highest = std::max(highest, term.weight);
    }
    T total = std::exp(sink - highest);
    for (Term& term : terms) {
      total += term.weight = std::exp(term.weight - highest);
    }
    T mean = 0;
    for (Term& term : terms) {
      term.weight /= total;
      mean += term.weight * term.grad_weight;
    }
    for (Term& term : terms) {
      term.grad_score = term.weight * (term.grad_weight - mean);
    }
    return -std::exp(sink - highest) / total * mean;
  }

  void add_row(const SoftmaxHead<T>& head, int64_t h, int64_t query, const T* q, const T* grad_out,
               T* grad_q) {
    std::vector<Term> terms;
    for (const int64_t key : head.scored_keys(query, q, k_)) {
      const T product = dot(q, k_[key], k_.columns);
      terms.push_back({key, product, head.score(query, key, product),
                       head.dropout_factor(query, key) * dot(grad_out, v_[key], v_.columns)});
    }
    if (terms.empty()) {
      return;
    }
    T grad_sink = 0;
    if (head.options.sigmoid) {
      differentiate_sigmoid(terms);
    } else {
      grad_sink = differentiate_softmax(terms, head.sink);
    }
    for (const Term& term : terms) {
      const T grad_score = term.grad_score;
      options_.add(b_, h, query, term.key, std::abs(head.position(query) - term.key), grad_score);
      const T grad_product = grad_score * head.score_slope(query, term.key, term.product);
      add_scaled(grad_q, grad_product, k_[term.key], k_.columns);
      add_scaled(grad_k_[term.key], grad_product, q, k_.columns);
      add_scaled(grad_v_[term.key], term.weight * head.dropout_factor(query, term.key), grad_out,
                 v_.columns);
    }
    if (!options_.sinks.empty()) {
      options_.sinks[h] += grad_sink;
    }
  }

  Grid<T> k_;
  Grid<T> v_;
  Grid<T> grad_k_{k_.rows, k_.columns};
  Grid<T> grad_v_{v_.rows, v_.columns};
  int64_t b_;
  OptionGradients<T>& options_;
};

template <class T>
void run_softmax_backward(const Problem& problem, const TensorMap& outputs) {
  softmax_kernel()(problem, outputs);
  const SoftmaxHeads<T> heads(problem);
  OptionGradients<T> options(problem);
  const int64_t key_heads = problem.dim("Hkv");
  const int64_t group = problem.dim("Hq") / key_heads;
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Lk");
  parallel_for(problem.dim("B") * key_heads, options.any() ? 0 : work, [&](int64_t index) {
    const int64_t b = index / key_heads;
    const int64_t key_head = index % key_heads;
    KeyHeadBackward<T> backward(problem, b, key_head, options);
    for (int64_t h = key_head * group; h < (key_head + 1) * group; ++h) {
      const Grid<T> q(head_of(problem.input("q"), b, h));
      const Grid<T> grad_out(head_of(problem.input(kGradOut), b, h));
      backward.add_head(heads.at(b, h), h, q, grad_out)
          .write_to(head_of(outputs.at("grad.q"), b, h));
    }
    backward.write_to(head_of(outputs.at("grad.k"), b, key_head),
                      head_of(outputs.at("grad.v"), b, key_head));
  });
  options.write_to(outputs);
}

}  // namespace

Kernel softmax_backward_kernel() {
  return by_storage(run_softmax_backward<float>, run_softmax_backward<double>);
}

}  // namespace attncheck::loop
