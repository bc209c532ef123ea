// Softmax's gradients, a query at a time. Each row's weights are worked out afresh.
#include <utility>

#include "optimized/common/gradients.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/listed_rows.h"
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
    const std::vector<int64_t> keys = head.scored_keys(query, q, k_);
    if (keys.empty()) {
      return;
    }
    const std::vector<T> products = dots_with(q, k_, keys);
    const std::vector<T> grad_weights = dots_with(grad_out, v_, keys);
    const std::vector<T> scores = head.scores_of(query, keys, products);
    std::vector<Term> terms(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      terms[i] = {scores[i], head.dropout_factor(query, keys[i]) * grad_weights[i]};
    }
    T grad_sink = 0;
    if (head.options.sigmoid) {
      differentiate_sigmoid(terms);
    } else {
      grad_sink = differentiate_softmax(terms, head.sink);
    }
    std::vector<T> grad_products(keys.size());
    std::vector<T> weights(keys.size());
    for (size_t i = 0; i < keys.size(); ++i) {
      const T grad_score = terms[i].grad_score;
      options_.add(b_, h, query, keys[i], std::abs(head.position(query) - keys[i]), grad_score);
      grad_products[i] = grad_score * head.score_slope(query, keys[i], products[i]);
      weights[i] = terms[i].weight * head.dropout_factor(query, keys[i]);
    }
    add_weighted_rows(grad_q, grad_products, k_, keys);
    add_to_listed_rows(grad_k_, keys, grad_products, q);
    add_to_listed_rows(grad_v_, keys, weights, grad_out);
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
