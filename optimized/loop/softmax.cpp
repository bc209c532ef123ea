#include "optimized/loop/softmax.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "core/parallel.h"
#include "optimized/common/parallel.h"
#include "optimized/common/quick_tanh.h"
#include "optimized/loop/kernels.h"
#include "optimized/loop/listed_rows.h"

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

// One head of a sequence's keys or values. Of a pool, only the slots in use are read.
template <class T>
Grid<T> cached_rows(const Tensor& cache, const SoftmaxSequence& sequence, int64_t key_head) {
  const Tensor pages = cache.select(1, key_head);
  const int64_t slots = pages.dim(1);
  Grid<T> rows(sequence.keys, pages.dim(2));
  for (int64_t first = 0; first < rows.rows; first += slots) {
    const int64_t page = sequence.pages.empty() ? sequence.item : sequence.pages[first / slots];
    pages.select(0, page).slice(0, 0, std::min(slots, rows.rows - first)).read_into(rows[first]);
  }
  return rows;
}

template <class T>
void attend_head(const SoftmaxHead<T>& head, const Grid<T>& k, const Grid<T>& v,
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
  const int64_t key_heads = problem.dim("Hkv");
  const int64_t group = problem.dim("Hq") / key_heads;
  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Lk");
  parallel_for(std::ssize(all.sequences()) * key_heads, work, [&](int64_t index) {
    const int64_t n = index / key_heads;
    const int64_t key_head = index % key_heads;
    const SoftmaxSequence& sequence = all.sequences()[n];
    if (sequence.queries == 0) {
      return;
    }
    const Grid<T> k = cached_rows<T>(problem.input("k"), sequence, key_head);
    const Grid<T> v = cached_rows<T>(problem.input("v"), sequence, key_head);
    // This loop has the threads if there is only one key head.
    parallel_for(group, work, [&](int64_t member) {
      const int64_t h = key_head * group + member;
      const auto own = [&](const Tensor& tensor) {
        return head_of(tensor, sequence.item, h)
            .slice(0, sequence.first_query, sequence.first_query + sequence.queries);
      };
      attend_head(all.at(n, h), k, v,
                  {own(problem.input("q")), own(outputs.at("out")),
                   outputs.contains("lse") ? std::optional(own(outputs.at("lse"))) : std::nullopt});
    });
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
std::vector<T> SoftmaxHead<T>::scores_of(int64_t query, const std::vector<int64_t>& keys,
                                         std::vector<T> products) const {
  std::vector<T> scores = std::move(products);
  const auto change_each = [&](const auto& change) {
    std::ranges::transform(scores, keys, scores.begin(), change);
  };
  if (mods.changes_scores()) {
    change_each([&](T x, int64_t key) { return static_cast<T>(modified(query, key, x).value); });
  } else {
    change_each([scale = static_cast<T>(options.scale)](T x, int64_t) { return scale * x; });
  }
  if (options.softcap > 0) {
    const auto cap = static_cast<T>(options.softcap);
    change_each([cap](T x, int64_t) { return cap * quick_tanh(x / cap); });
  }
  if (bias) {
    change_each([&](T x, int64_t key) { return x + bias(query, key); });
  }
  if (slope != 0) {
    const int64_t at = position(query);
    change_each([&](T x, int64_t key) { return x - slope * static_cast<T>(std::abs(at - key)); });
  }
  return scores;
}

template <class T>
T SoftmaxHead<T>::score_slope(int64_t query, int64_t key, T product) const {
  const Sloped raw = modified(query, key, product);
  const T squashed = options.softcap > 0
                         ? quick_tanh(static_cast<T>(raw.value) / static_cast<T>(options.softcap))
                         : 0;
  return static_cast<T>(options.scale) * static_cast<T>(raw.slope) * (1 - squashed * squashed);
}

template <class T>
T SoftmaxHead<T>::dropout_factor(int64_t query, int64_t key) const {
  return !keep || keep(query, key) != 0 ? static_cast<T>(1 / (1 - options.dropout_p)) : 0;
}

template <class T>
std::vector<int64_t> SoftmaxHead<T>::visible_keys(int64_t query) const {
  const int64_t at = position(query);
  const int64_t unlimited = query_count + key_count;
  const int64_t left = std::min(options.window_left.value_or(unlimited), unlimited);
  const int64_t right =
      options.causal ? 0 : std::min(options.window_right.value_or(unlimited), unlimited);
  std::vector<int64_t> keys = selection.keys_for(query, at, std::max<int64_t>(at - left, 0),
                                                 std::min(at + right + 1, key_count));
  if (mask || bias || mods.hides_keys()) {
    std::erase_if(keys, [&](int64_t key) {
      return (mask && mask(query, key) == 0) || (bias && bias(query, key) == kMinusInfinity<T>) ||
             mods.hides(query, key);
    });
  }
  return keys;
}

template <class T>
T SoftmaxHead<T>::attend(int64_t query, const T* q, const Grid<T>& k, const Grid<T>& v,
                         T* out) const {
  const T lse_unit = options.lse_base_2 ? std::numbers::ln2_v<T> : 1;
  const std::vector<int64_t> keys = scored_keys(query, q, k);
  if (keys.empty()) {
    return sink == kMinusInfinity<T> || !lse_has_sink ? static_cast<T>(options.lse_empty)
                                                      : sink / lse_unit;
  }
  const std::vector<T> scores = scores_of(query, keys, dots_with(q, k, keys));
  const T highest = std::max(sink, std::ranges::max(scores));
  std::vector<T> weights(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    weights[i] = options.sigmoid ? sigmoid(scores[i]) : std::exp(scores[i] - highest);
  }
  const T total = std::accumulate(weights.begin(), weights.end(), std::exp(sink - highest));
  if (keep || options.dropout_p > 0) {
    for (size_t i = 0; i < keys.size(); ++i) {
      weights[i] *= dropout_factor(query, keys[i]);
    }
  }
  add_weighted_rows(out, weights, v, keys);
  if (options.sigmoid) {
    return 0;
  }
  for (int64_t channel = 0; channel < v.columns; ++channel) {
    out[channel] /= total;
  }
  return (lse_has_sink ? highest + std::log(total) : log_sum_exp(scores)) / lse_unit;
}

template struct SoftmaxHead<float>;
template struct SoftmaxHead<double>;

Kernel softmax_kernel() {
  return by_storage(run_softmax<float>, run_softmax<double>);
}

}  // namespace attncheck::loop
