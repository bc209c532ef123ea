#include "reference/visibility.h"

#include "reference/budgets/softmax_model.h"
#include "reference/sequences.h"

namespace attncheck::reference {
namespace {

void mark_visible(const Problem& plain, const Tensor& visible) {
  const int64_t keys = plain.dim("Lk");
  const Tensor* kv_len = plain.find("kv_len");
  for (int64_t b = 0; b < plain.dim("B"); ++b) {
    const int64_t count = kv_len != nullptr ? static_cast<int64_t>(kv_len->at({b})) : keys;
    for (int64_t h = 0; h < plain.dim("Hq"); ++h) {
      for (int64_t first = 0; first < plain.dim("Lq"); first += fast::kPanelWidth) {
        const QueryRows rows(plain, count, b, h, first);
        std::vector<float> flags(rows.count * keys);
        for (int64_t i = 0; i < rows.count; ++i) {
          for (int64_t j = rows.first_visible(i); j < rows.end_visible(i); ++j) {
            flags[i * keys + j] = rows.sees(i, j) ? 1 : 0;
          }
        }
        rows.of(visible).assign(flags);
      }
    }
  }
}

}  // namespace

Tensor visible_pairs(const Problem& problem) {
  Tensor visible = Tensor::zeros(
      DType::boolean, {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")});
  if (!is_packed(problem)) {
    mark_visible(problem, visible);
    return visible;
  }
  for (const Sequence& sequence : sequences_of(problem)) {
    mark_visible(sequence.problem, visible.slice(2, sequence.queries.begin, sequence.queries.end)
                                       .slice(3, sequence.keys.begin, sequence.keys.end));
  }
  return visible;
}

}  // namespace attncheck::reference
