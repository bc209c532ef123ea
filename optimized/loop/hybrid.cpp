#include "optimized/loop/hybrid.h"

#include <numeric>

#include "optimized/loop/kernels.h"
#include "optimized/loop/rope.h"
#include "optimized/loop/softmax.h"

namespace attncheck::loop {
namespace {

template <class T>
Grid<T> rotated(Grid<T> x, const RopeOptions& rope) {
  for (int64_t token = 0; token < x.rows; ++token) {
    rotate(rope, token, x[token]);
  }
  return x;
}

template <class T>
Grid<T> features_of(Grid<T> x) {
  std::transform(x.values.begin(), x.values.end(), x.values.begin(), elu1<T>);
  return x;
}

template <class T>
std::vector<T> linear_path(const T* query_features, const Grid<T>& key_features, const Grid<T>& v,
                           const std::vector<int64_t>& keys) {
  std::vector<T> out(v.columns);
  T total = 0;
  for (const int64_t key : keys) {
    const T weight = dot(query_features, key_features[key], key_features.columns);
    total += weight;
    add_scaled(out.data(), weight, v[key], v.columns);
  }
  for (T& value : out) {
    value /= total + static_cast<T>(kHybridEpsilon);
  }
  return out;
}

template <class T>
void run_hybrid(const Problem& problem, const TensorMap& outputs) {
  run_with_caches<T>(problem, outputs, Hybrid<T>(Scope(problem), problem.params));
}

}  // namespace

template <class T>
Hybrid<T>::Hybrid(const Scope& weights, const Params& params)
    : options_(HybridOptions::from(params)),
      query_weight_(weights["q_proj.weight"]),
      key_weight_(weights["k_proj.weight"]),
      value_weight_(weights["v_proj.weight"]),
      out_weight_(weights["o_proj.weight"]),
      router_weight_(weights["alpha_router.0.weight"]),
      router_bias_(weights["alpha_router.0.bias"]) {}

template <class T>
Grid<T> Hybrid<T>::operator()(const Grid<T>& x, std::vector<HeadCache<T>>& caches) const {
  const int64_t width = x.columns / std::ssize(caches);
  const Grid<T> all_q = project(x, query_weight_);
  const Grid<T> all_k = project(x, key_weight_);
  const Grid<T> all_v = project(x, value_weight_);
  Grid<T> routes = project(x, router_weight_);
  routes.add_to_rows(router_bias_[0]);

  Grid<T> joined(x.rows, x.columns);
  for (int64_t h = 0; h < std::ssize(caches); ++h) {
    HeadCache<T>& cache = caches[h];
    const RopeOptions rope{options_.rope_base, cache.keys.rows, width};
    const Grid<T> q = rotated(all_q.head(h, width), rope);
    cache.keys.append(rotated(all_k.head(h, width), rope));
    cache.values.append(all_v.head(h, width));

    const SoftmaxOptions softmax{
        .scale = 1 / std::sqrt(width), .causal = options_.causal, .softcap = options_.softcap};
    const SoftmaxHead<T> head{softmax, x.rows, cache.keys.rows, cache.mask};
    const Grid<T> query_features = features_of(q);
    const Grid<T> key_features = features_of(cache.keys);
    std::vector<int64_t> every_key(cache.keys.rows);
    std::iota(every_key.begin(), every_key.end(), 0);

    for (int64_t token = 0; token < x.rows; ++token) {
      T* out = joined[token] + h * width;
      head.attend(token, q[token], cache.keys, cache.values, out);
      const std::vector<T> linear =
          linear_path(query_features[token], key_features, cache.values,
                      options_.linear_sees_all ? every_key : head.visible_keys(token));
      // 1 - sigmoid(r) would cancel for a large r.
      const T softmax_share = sigmoid(routes[token][h]);
      const T linear_share = sigmoid(-routes[token][h]);
      for (int64_t channel = 0; channel < width; ++channel) {
        out[channel] = softmax_share * out[channel] + linear_share * linear[channel];
      }
    }
  }
  return project(joined, out_weight_);
}

template <class T>
Grid<T> Hybrid<T>::operator()(const Grid<T>& x) const {
  const int64_t heads = router_weight_.rows;
  const Grid<T> nothing(0, x.columns / heads);
  std::vector<HeadCache<T>> caches(heads, {nothing, nothing});
  return (*this)(x, caches);
}

template class Hybrid<float>;
template class Hybrid<double>;

Kernel hybrid_kernel() {
  return by_storage(run_hybrid<float>, run_hybrid<double>);
}

}  // namespace attncheck::loop
