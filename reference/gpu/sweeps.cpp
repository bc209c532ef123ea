#include "reference/gpu/sweeps.h"

#include <string_view>

#include "reference/empty_rows.h"

namespace attncheck::reference::gpu {

EmptyRows Sweep::empty_rows() const {
  const Problem& problem = layout.problem();
  return {frees_empty_rows(problem), problem.params.flag("lse_sinks"), kAnyFinite};
}

void Sweep::pack(const Pass& pass, By by, const char* input, const Moments& to,
                 Span<double> row_sizes) const {
  const double factor = std::string_view(input) == "q" ? layout.problem().params.real("scale") : 1;
  device.launch(Pack{pass, by, layout.input(input), factor, to, row_sizes});
}

void Sweep::multiply(const Pass& pass, SumOver over, int64_t channels,
                     std::initializer_list<Product> products) const {
  Multiply<double> wide{pass, over, channels};
  Multiply<float> narrow{pass, over, channels};
  for (const auto& [left, right, sums] : products) {
    if (sums.wide.exists()) {
      wide.terms[wide.term_count++] = {left.wide, right.wide, sums.wide};
    } else {
      narrow.terms[narrow.term_count++] = {left.narrow, right.narrow, sums.narrow};
    }
  }
  device.launch(wide);
  device.launch(narrow);
}

void Sweep::multiply_rows(const Pass& pass, int64_t channels, const Moments& by_query,
                          const Moments& by_key, const Moments& pairs) const {
  multiply(pass, SumOver::channels, channels,
           {{by_query.values, by_key.values, pairs.values},
            {by_query.sizes, by_key.sizes, pairs.sizes},
            {by_query.squares, by_key.squares, pairs.squares}});
}

}  // namespace attncheck::reference::gpu
