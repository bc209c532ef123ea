#include "optimized/loop/softmax.h"

#include <numbers>

#include "core/parallel.h"
#include "optimized/common/parallel.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/paged_rows.h"

namespace attncheck::loop {
namespace {

template <class T>
constexpr T kMinusInfinity = -std::numeric_limits<T>::infinity();

template <class T>
T log_sum_exp(const std::vector<T>& scores) {
  const T highest = std::ranges::max(scores);
  T total = 0;
  for (const T score : scores) {
    total += std::exp(score - highest);
  }
  return highest + std::log(total);
}

// One head of one sequence, in each tensor that has a row for each query.
struct QueryViews {
  Tensor q;
  Tensor out;
  std::optional<Tensor> lse;
};

template <class T, class Rows>
void attend_head(const SoftmaxHead<T>& head, const Rows& k, const Rows& v,
                 const QueryViews& views) {
  const Grid<T> q(views.q);
  Grid<T> out(q.rows, v.columns);
  Grid<T> lse(q.rows, 1);
  for (int64_t query = 0; query < q.rows; ++query) {
    stop_if_cancelled();
    *lse[query] = head.attend(query, q[query], k, v, out[query]);
  }
  out.write_to(views.out);
  if (views.lse) {
    lse.write_to(*views.lse);
  }
}

template <class T>
void run_softmax(const Problem& problem, const TensorMap& outputs) {
  const SoftmaxHeads<T> all(problem);
  const Tensor& k = problem.input("k");
  const Tensor& v = problem.input("v");
  const int64_t heads = problem.dim("Hq");
  const int64_t group = heads / problem.dim("Hkv");
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Lk");
  parallel_for(std::ssize(all.sequences()) * heads, work, [&](int64_t index) {
    const int64_t n = index / heads;
    const int64_t h = index % heads;
    const SoftmaxSequence& sequence = all.sequences()[n];
    const auto own = [&](const Tensor& tensor) {
      return head_of(tensor, sequence.item, h)
          .slice(0, sequence.first_query, sequence.first_query + sequence.queries);
    };
    const QueryViews views{
        own(problem.input("q")), own(outputs.at("out")),
        outputs.contains("lse") ? std::optional(own(outputs.at("lse"))) : std::nullopt};
    if (reads_pages(problem)) {
      attend_head(all.at(n, h), PagedRows<T>(k, h / group, sequence.pages),
                  PagedRows<T>(v, h / group, sequence.pages), views);
    } else {
      attend_head(all.at(n, h), Grid<T>(head_of(k, n, h / group)),
                  Grid<T>(head_of(v, n, h / group)), views);
    }
  });
}

}  // namespace

template <class T>
int64_t SoftmaxHead<T>::position(int64_t query) const {
  return options.bottom_right ? query + key_count - query_count : query;
}

template <class T>
Sloped SoftmaxHead<T>::modified(int64_t query, int64_t key, T product) const {
  const T scaled = static_cast<T>(options.scale) * product;
  const DType type = std::is_same_v<T, float> ? DType::f32 : DType::f64;
  return mods.changes_scores() ? mods.modify(query, key, scaled, type) : Sloped{scaled, 1};
}

template <class T>
T SoftmaxHead<T>::score(int64_t query, int64_t key, T product) const {
  auto result = static_cast<T>(modified(query, key, product).value);
  if (options.softcap > 0) {
    const auto cap = static_cast<T>(options.softcap);
    result = cap * std::tanh(result / cap);
  }
  if (bias) {
    result += bias(query, key);
  }
  return result - slope * static_cast<T>(std::abs(position(query) - key));
}

template <class T>
T SoftmaxHead<T>::score_slope(int64_t query, int64_t key, T product) const {
  const Sloped raw = modified(query, key, product);
  const T squashed = options.softcap > 0
                         ? std::tanh(static_cast<T>(raw.value) / static_cast<T>(options.softcap))
                         : 0;
  return static_cast<T>(options.scale) * static_cast<T>(raw.slope) * (1 - squashed * squashed);
}

template <class T>
T SoftmaxHead<T>::dropout_factor(int64_t query, int64_t key) const {
  return !keep || keep(query, key) != 0 ? static_cast<T>(1 / (1 - options.dropout_p)) : 0;
}

template <class T>
std::vector<int64_t> SoftmaxHead<T>::visible_keys(int64_t query) const {
  std::vector<int64_t> keys;
  for (const int64_t key : selection.keys_for(query, position(query), key_count)) {
    const int64_t ahead = key - position(query);
    const bool hidden =
        (options.causal && ahead > 0) || (options.window_right && ahead > *options.window_right) ||
        (options.window_left && -ahead > *options.window_left) || (mask && mask(query, key) == 0) ||
        (bias && bias(query, key) == kMinusInfinity<T>) || mods.hides(query, key);
    if (!hidden) {
      keys.push_back(key);
    }
  }
  return keys;
}

template <class T>
template <class Rows>
T SoftmaxHead<T>::attend(int64_t query, const T* q, const Rows& k, const Rows& v, T* out) const {
  const T lse_unit = options.lse_base_2 ? std::numbers::ln2_v<T> : 1;
  const std::vector<int64_t> keys = scored_keys(query, q, k);
  if (keys.empty()) {
    return sink == kMinusInfinity<T> || !lse_has_sink ? static_cast<T>(options.lse_empty)
                                                      : sink / lse_unit;
  }
  std::vector<T> scores(keys.size());
  T highest = sink;
  for (size_t i = 0; i < keys.size(); ++i) {
    scores[i] = score(query, keys[i], dot(q, k[keys[i]], k.columns));
    highest = std::max(highest, scores[i]);
  }
  if (options.sigmoid) {
    for (size_t i = 0; i < keys.size(); ++i) {
      add_scaled(out, sigmoid(scores[i]) * dropout_factor(query, keys[i]), v[keys[i]], v.columns);
    }
    return 0;
  }
  T total = std::exp(sink - highest);
  for (size_t i = 0; i < keys.size(); ++i) {
    const T weight = std::exp(scores[i] - highest);
    total += weight;
    add_scaled(out, weight * dropout_factor(query, keys[i]), v[keys[i]], v.columns);
  }
  for (int64_t channel = 0; channel < v.columns; ++channel) {
    out[channel] /= total;
  }
  return (lse_has_sink ? highest + std::log(total) : log_sum_exp(scores)) / lse_unit;
}

template struct SoftmaxHead<float>;
template struct SoftmaxHead<double>;
template float SoftmaxHead<float>::attend(int64_t, const float*, const Grid<float>&,
                                          const Grid<float>&, float*) const;
template double SoftmaxHead<double>::attend(int64_t, const double*, const Grid<double>&,
                                            const Grid<double>&, double*) const;

Kernel softmax_kernel() {
  return by_storage(run_softmax<float>, run_softmax<double>);
}

}  // namespace attncheck::loop
