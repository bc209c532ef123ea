#include "optimized/eigen/softmax.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "core/parallel.h"
#include "optimized/common/parallel.h"
#include "optimized/common/quick_tanh.h"
#include "optimized/eigen/kernels.h"

namespace attncheck::eigen {
namespace {

template <class T>
constexpr T kHidden = -std::numeric_limits<T>::infinity();

template <class T>
Matrix<T> part_of(const Plane<T>& plane, const Window& window) {
  return Matrix<T>::NullaryExpr(window.visible.rows(), window.visible.cols(),
                                [&](Index row, Index column) {
                                  return plane(window.first_query + row, window.first_key + column);
                                });
}

// The key at which a query stands.
template <class T>
Index diagonal_of(const SoftmaxHead<T>& head, Index query) {
  return head.options.bottom_right ? head.key_count - (head.query_count - query) : query;
}

template <class T>
Matrix<T> scores_of(const SoftmaxHead<T>& head, const Window& window, Matrix<T> products) {
  Matrix<T> scores = std::move(products);
  scores *= static_cast<T>(head.options.scale);
  if (const auto cap = static_cast<T>(head.options.softcap); cap > 0) {
    // Eigen's own tanh is a few roundings less accurate.
    scores = scores.unaryExpr([cap](T score) { return cap * quick_tanh(score / cap); });
  }
  if (head.bias) {
    scores += part_of(head.bias, window);
  }
  if (head.slope != 0) {
    const Index corner = diagonal_of(head, window.first_query) - window.first_key;
    const auto distance = [corner](Index row, Index column) {
      return static_cast<T>(std::abs(corner + row - column));
    };
    scores -= head.slope * Matrix<T>::NullaryExpr(scores.rows(), scores.cols(), distance);
  }
  return Ops<T>::where(window.visible, std::move(scores), kHidden<T>);
}

template <class T>
void run_softmax(const Problem& problem, const TensorMap& outputs) {
  const SoftmaxOptions options = SoftmaxOptions::from(problem.params);
  const Index batch = problem.dim("B");
  const Index heads = problem.dim("Hq");
  const Planes<uint8_t> mask(problem.find("mask"));
  const Planes<T> bias(problem.find("bias"));
  const auto key_counts = values_or<double>(problem.find("kv_len"), batch, problem.dim("Lk"));
  const auto slopes = values_or<T>(problem.find("alibi_slopes"), heads, 0);
  const auto sinks = values_or<T>(problem.find("sinks"), heads, kHidden<T>);

  const double work = static_cast<double>(problem.input("q").size()) * problem.dim("Lk");
  const Index key_heads = problem.dim("Hkv");
  const Index group = heads / key_heads;
  parallel_for(batch * key_heads, work, [&](Index index) {
    const Index b = index / key_heads;
    const Index key_head = index % key_heads;
    const auto key_count = static_cast<Index>(key_counts[b]);
    const auto cached = [&](const char* name) {
      return Ops<T>::read(head_of(problem.input(name), b, key_head).slice(0, 0, key_count));
    };
    const Matrix<T> k = cached("k");
    const Matrix<T> v = cached("v");
    // This loop has the threads if there is only one key head.
    parallel_for(group, work, [&](Index member) {
      const Index h = key_head * group + member;
      const Matrix<T> q = Ops<T>::read(head_of(problem.input("q"), b, h));
      const SoftmaxHead<T> head{.options = options,
                                .query_count = q.rows(),
                                .key_count = key_count,
                                .mask = mask.at(b, h),
                                .bias = bias.at(b, h),
                                .slope = slopes[h],
                                .sink = sinks[h]};
      for (Index first = 0; first < q.rows(); first += kQueryBlock) {
        stop_if_cancelled();
        const Attended<T> block = head.attend(head.window_at(first), q, k, v);
        const Index end = first + block.out.rows();
        Ops<T>::write(block.out, head_of(outputs.at("out"), b, h).slice(0, first, end));
        Ops<T>::write(block.lse, head_of(outputs.at("lse"), b, h).slice(0, first, end));
      }
    });
  });
}

}  // namespace

template <class T>
Window SoftmaxHead<T>::window_at(Index first_query) const {
  const Index rows = std::min(kQueryBlock, query_count - first_query);
  const Index unlimited = query_count + key_count;
  const Index left = std::min(options.window_left.value_or(unlimited), unlimited);
  const Index right =
      options.causal ? 0 : std::min(options.window_right.value_or(unlimited), unlimited);
  const Index diagonal = diagonal_of(*this, first_query);
  const Index begin = std::clamp<Index>(diagonal - left, 0, key_count);
  const Index end = std::clamp<Index>(diagonal + rows + right, begin, key_count);

  Window window{first_query, begin,
                band(rows, end - begin, diagonal - begin - left, diagonal - begin + right)};
  if (mask) {
    window.visible = window.visible && part_of(mask, window) != uint8_t{0};
  }
  if (bias) {
    window.visible = window.visible && part_of(bias, window) != kHidden<T>;
  }
  return window;
}

template <class T>
Attended<T> SoftmaxHead<T>::attend(const Window& window, const Matrix<T>& q, const Matrix<T>& k,
                                   const Matrix<T>& v) const {
  const Index rows = window.visible.rows();
  const Index keys = window.visible.cols();
  Matrix<T> scores = scores_of(*this, window,
                               Ops<T>::project(q.middleRows(window.first_query, rows),
                                               k.middleRows(window.first_key, keys)));
  // The sink is one more key, whose value is 0.
  Column<T> highest = Column<T>::Constant(rows, sink);
  if (keys > 0) {
    highest = highest.max(scores.rowwise().maxCoeff());
  }
  Matrix<T> terms = Ops<T>::exp(Ops<T>::subtract_from_rows(std::move(scores), highest));
  const Column<T> totals = Ops<T>::row_sums(terms) + Ops<T>::exp(sink - highest).col(0);
  const Matrix<T> weights =
      Ops<T>::where(window.visible, Ops<T>::divide_rows(std::move(terms), totals), 0);

  const T unit = options.lse_base_2 ? std::numbers::log2e_v<T> : 1;
  const T without_keys = sink == kHidden<T> ? static_cast<T>(options.lse_empty) : sink * unit;
  const Column<T> logs = totals.unaryExpr([](T total) { return std::log(total); });
  return {Ops<T>::visible_product(weights, window.visible, v.middleRows(window.first_key, keys)),
          window.visible.rowwise().any().select((highest + logs) * unit, without_keys)};
}

template struct SoftmaxHead<float>;
template struct SoftmaxHead<double>;

Kernel softmax_kernel() {
  return by_storage(run_softmax<float>, run_softmax<double>);
}

}  // namespace attncheck::eigen
