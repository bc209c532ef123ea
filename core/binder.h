// What a schema is written with. Each call checks the case at once, and binds the sizes of
// dimensions that it sees for the first time.
#pragma once

#include <string>

#include "core/problem.h"

namespace attncheck {

class Binder {
 public:
  Binder(const Variant& variant, const Case& unchecked);

  const Params& params() const { return problem_.params; }
  // As the case states them.
  const Params& given() const { return problem_.given; }
  // Replaces the parameters by a copy in which a default has been worked out.
  void resolve(Params params) { problem_.params = std::move(params); }
  void modify(Mods mods) { problem_.mods = std::move(mods); }

  bool has(const std::string& name) const { return unchecked_.inputs.contains(name); }
  // A required tensor before it is checked, for a schema whose axes depend on its rank.
  const Tensor& peek(const std::string& name) const;

  // These take a tensor's role from the variant's schema, and its axes too unless they are given.
  const Tensor& input(const std::string& name);
  const Tensor& input(const std::string& name, const Names& axes);
  const Tensor* optional(const std::string& name);
  const Tensor* optional(const std::string& name, const Names& axes);
  const Tensor* optional_broadcast(const std::string& name);
  const Tensor* optional_broadcast(const std::string& name, const Names& axes);
  void output(const std::string& name);
  void output(const std::string& name, const Names& axes);

  // An axis named by a number, such as "3", has that size.
  const Tensor& weight(const std::string& name, const Names& axes);
  // A weight that no optimizer moves, so that it has no gradient.
  void optional_constant(const std::string& name, const Names& axes);
  void ignore_prefix(const std::string& prefix);

  // For a dimension that the schema cannot list, because the rank of a case decides if it exists.
  void allow_empty(const std::string& dim) { may_be_empty_.push_back(dim); }

  int64_t dim(const std::string& name) const { return problem_.dim(name); }
  void define(const std::string& name, int64_t size) { problem_.dims[name] = size; }
  void forget(const std::string& name) { problem_.dims.erase(name); }
  void require_divides(const std::string& divisor, const std::string& multiple) const;

  // Adds the gradients if the case asks for them, and refuses tensors that were not declared.
  Problem finish();

 private:
  const TensorSchema& input_schema(const std::string& name) const;
  const TensorSchema& output_schema(const std::string& name) const;
  bool offered(const std::string& name);
  void declare_gradients();
  std::string describe(const Names& axes) const;
  const Tensor& bind(const std::string& name, const Names& axes, TensorRole role);
  const Tensor* bind_optional(const std::string& name, const Names& axes, TensorRole role);
  const Tensor& accept(const std::string& name, const Names& axes, TensorRole role,
                       bool broadcasts);

  const Case& unchecked_;
  Problem problem_;
  Names declared_;
  Names may_be_empty_;
  Names ignored_prefixes_;
};

}  // namespace attncheck
