// The launches that work out one sequence's answers, pass by pass. Scratch memory has a fixed size,
// or that of one tile of queries against one head's keys.
#pragma once

#include <initializer_list>
#include <map>
#include <string>

#include "core/contract.h"
#include "reference/allowance.h"
#include "reference/gpu/layout.h"

namespace attncheck::reference::gpu {

struct Sweep {
  Device& device;
  const Layout& layout;
  const Precision& precision;
  std::map<std::string, Output, std::less<>> outputs;  // cleared
  Span<Findings> findings;
  // What it finds to hold for all elements of each output. The vectors stay empty.
  Allowances traits = {};

  EmptyRows empty_rows() const;
  void pack(const Pass& pass, By by, const char* input, const Moments& to,
            Span<double> row_sizes = {}) const;

  struct Product {
    Numbers left;
    Numbers right;
    Numbers sums;
  };
  // The three of each product have one type.
  void multiply(const Pass& pass, SumOver over, int64_t channels,
                std::initializer_list<Product> products) const;
  // For each pair: the product of a query's row and a key's, of their sizes and of their squares.
  void multiply_rows(const Pass& pass, int64_t channels, const Moments& by_query,
                     const Moments& by_key, const Moments& pairs) const;
};

void sweep_forward(Sweep& sweep);
// After that.
void sweep_backward(Sweep& sweep);

}  // namespace attncheck::reference::gpu
