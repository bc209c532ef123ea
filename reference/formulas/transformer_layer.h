#pragma once

#include "reference/formulas/hybrid.h"
#include "reference/formulas/rmsnorm.h"
#include "reference/formulas/swiglu.h"

namespace attncheck::reference {

// h = x + hybrid(rmsnorm(x)), out = h + swiglu(rmsnorm(h))
template <class T>
void transformer_layer(const Arithmetic<T>& m, const Problem& problem, const TensorMap& outputs) {
  const Weights<T> weights{problem};
  const auto norm = [&](const Matrix<T>& x, const char* weight) {
    return multiply_rows(m, rms_normalize(m, x, one_over<T>(1e6)), weights[weight]);
  };
  for_each_sequence<T>(problem, outputs, [&](const Matrix<T>& x, auto& heads) {
    const Matrix<T> attended = hybrid_sequence(m, norm(x, "attn_norm.weight"),
                                               weights.under("attention."), problem.params, heads);
    const Matrix<T> h = m.step(x + attended);
    return m.step(h + feed_forward(m, norm(h, "ffn_norm.weight"), weights.under("ffn.")));
  });
}

}  // namespace attncheck::reference
