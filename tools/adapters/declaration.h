// What a user's kernel says that it supports: a function by its signature, a library by its
// attncheck_kernel. A program says nothing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/problem.h"

namespace attncheck::adapters {

// Every keyword that a function for this case's variant may name.
Names keywords_of(const Problem& problem);

// That a kernel may name, though its parameters leave this problem without them.
Names absent_outputs(const Problem& problem);

struct Declaration {
  Names variants;                  // empty for all that the rest fits
  std::vector<DType> dtypes;       // empty for all
  std::optional<Names> arguments;  // the optional tensors and parameters that it takes, if not all
  bool by_signature = false;       // `arguments` names the required tensors too
  Names needs;                     // arguments of a function that have no default
  Names outputs;                   // those that it wants memory for; "grad.*" is every gradient
  Params params;
  Names dims;
  Names layout;
  std::string precision;
  std::string device;
  bool strided = false;
  bool spreads = false;    // its worker can lay a tensor out on sparse memory
  TypesByName types = {};  // of single tensors
  bool autograd = false;   // its worker can differentiate it

  // The parameters that it takes in place of a tensor, as value_dim in place of v.
  Names replacements_in(const Variant& variant) const;

  bool writes(const std::string& output) const;
  // By itself, without autograd.
  bool gives_gradients() const;

  // The resolved ones, without those on request that neither it nor the case names.
  Params params_to_pass(const Problem& problem) const;

  // Why the kernel can take no case of this one's variant, if so.
  std::optional<std::string> misfit(const Problem& example) const;

  // Why it cannot take this very case: it needs another tensor, or another value of a parameter.
  std::optional<std::string> unmet_need(const Problem& problem) const;

  // Of its arguments and fixed parameters, those that this case's variant does not have.
  Names foreign_names(const Problem& example) const;

  // Refuses a misspelt name, which would leave a feature unchecked without a word. Tensors are
  // known only where each of the variants has an example.
  void require_known_names(const std::vector<Problem>& examples) const;
};

}  // namespace attncheck::adapters
