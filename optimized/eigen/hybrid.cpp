#include "optimized/eigen/hybrid.h"

#include "optimized/eigen/kernels.h"
#include "optimized/eigen/rope.h"
#include "optimized/eigen/softmax.h"

namespace attncheck::eigen {
namespace {

template <class T>
Matrix<T> linear_path(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& v,
                      const Flags& visible) {
  const Matrix<T> weights = Ops<T>::where(visible, Ops<T>::project(a, b), 0);
  return Ops<T>::divide_rows(Ops<T>::visible_product(weights, visible, v),
                             Ops<T>::row_sums(weights) + static_cast<T>(kHybridEpsilon));
}

template <class T>
void run_hybrid(const Problem& problem, const TensorMap& outputs) {
  const Hybrid<T> attention(Scope(problem), problem.params);
  run_in_context<T>(problem, outputs, attention, std::cref(attention));
}

}  // namespace

template <class T>
Hybrid<T>::Hybrid(const Scope& weights, const Params& params)
    : options_(HybridOptions::from(params)),
      out_weight_(Ops<T>::read(weights["o_proj.weight"].swap_axes(0, 1))),
      router_bias_(Ops<T>::read(weights["alpha_router.0.bias"])) {
  in_weight_.resize(out_weight_.rows(), 3 * out_weight_.rows() + router_bias_.cols());
  Index first = 0;
  for (const char* name : {"q_proj", "k_proj", "v_proj", "alpha_router.0"}) {
    const Matrix<T> weight = Ops<T>::read(weights.nested(name)["weight"].swap_axes(0, 1));
    in_weight_.middleCols(first, weight.cols()) = weight;
    first += weight.cols();
  }
}

template <class T>
std::vector<HeadContext<T>> Hybrid<T>::blank_contexts(Index key_count) const {
  const Index heads = router_bias_.cols();
  const Matrix<T> blank = Matrix<T>::Zero(key_count, out_weight_.rows() / heads);
  return std::vector<HeadContext<T>>(heads, {blank, blank});
}

template <class T>
Matrix<T> Hybrid<T>::blend(const Matrix<T>& q, const HeadContext<T>& context,
                           const Matrix<T>& route) const {
  const SoftmaxOptions softmax{
      .scale = std::pow(q.cols(), -0.5), .causal = options_.causal, .softcap = options_.softcap};
  const SoftmaxHead<T> head{softmax, q.rows(), context.keys.rows(), context.mask};
  const Matrix<T> key_features = Ops<T>::elu1(context.keys);
  Matrix<T> sharp(q.rows(), q.cols());
  Matrix<T> smooth(q.rows(), q.cols());
  for (Index first = 0; first < q.rows(); first += kQueryBlock) {
    Window window = head.window_at(first);
    const Index rows = window.visible.rows();
    sharp.middleRows(first, rows) = head.attend(window, q, context.keys, context.values).out;
    if (options_.linear_sees_all) {
      window = {first, 0, Flags::Constant(rows, head.key_count, true)};
    }
    const Index keys = window.visible.cols();
    smooth.middleRows(first, rows) = linear_path<T>(
        Ops<T>::elu1(q.middleRows(first, rows)), key_features.middleRows(window.first_key, keys),
        context.values.middleRows(window.first_key, keys), window.visible);
  }
  // 1 - sigmoid(r) would cancel for a large r.
  const Column<T> sharp_share = Ops<T>::sigmoid(route);
  const Column<T> smooth_share = Ops<T>::sigmoid(-route);
  return sharp.colwise() * sharp_share + smooth.colwise() * smooth_share;
}

template <class T>
Matrix<T> Hybrid<T>::operator()(const Matrix<T>& x, std::vector<HeadContext<T>>& contexts) const {
  const Index heads = std::ssize(contexts);
  const Index length = x.rows();
  const Index width = x.cols() / heads;
  const Rotation<T> rotate({options_.rope_base, contexts[0].keys.rows() - length, width}, length);
  const Matrix<T> projected = Ops<T>::product(x, in_weight_);
  const Matrix<T> routes = Ops<T>::add_to_rows(projected.rightCols(heads), router_bias_);
  const auto part = [&](Index index) -> Matrix<T> {
    return projected.middleCols(index * width, width);
  };
  Matrix<T> joined(length, x.cols());
  for (Index h = 0; h < heads; ++h) {
    contexts[h].keys.bottomRows(length) = rotate(part(heads + h));
    contexts[h].values.bottomRows(length) = part(2 * heads + h);
    joined.middleCols(h * width, width) =
        blend(rotate(part(h)), contexts[h], routes.middleCols(h, 1));
  }
  return Ops<T>::product(joined, out_weight_);
}

template <class T>
Matrix<T> Hybrid<T>::operator()(const Matrix<T>& x) const {
  std::vector<HeadContext<T>> contexts = blank_contexts(x.rows());
  return (*this)(x, contexts);
}

template class Hybrid<float>;
template class Hybrid<double>;

Kernel hybrid_kernel() {
  return by_storage(run_hybrid<float>, run_hybrid<double>);
}

}  // namespace attncheck::eigen
