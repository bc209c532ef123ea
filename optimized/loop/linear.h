#pragma once

#include "optimized/common/options.h"
#include "optimized/loop/grid.h"

namespace attncheck::loop {

// One head of linear attention. `s` [D,Dv] and `z` [D] go from the initial to the final state.
template <class T>
Grid<T> linear_attention(const LinearOptions& options, const Grid<T>& q, const Grid<T>& k,
                         const Grid<T>& v, T* s, T* z);

}  // namespace attncheck::loop
