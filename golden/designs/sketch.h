// A design on its way to being a case. Its methods throw InputError if it cannot fit the options.
#pragma once

#include "core/problem.h"
#include "golden/designs/design.h"
#include "properties/generators/dim_rules.h"

namespace attncheck::golden {

class Sketch {
 public:
  using Fits = std::function<bool(int64_t)>;

  Sketch(const Family& family, const Design& design, DType dtype, uint64_t seed,
         const DimRules& rules, const Params& fixed);

  // With the variant's defaults filled in.
  const Params& params() const { return params_; }

  const std::string& specialty() const { return design_.specialty; }

  // A parameter that follows from a size.
  void set(const std::string& param, int64_t value);

  // The design's size, or else `usual`, moved to the nearest that --dim and `fits` allow.
  int64_t settle(const std::string& dim, int64_t usual, const Fits& fits = {});
  void define(const std::string& dim, int64_t size) { sizes_[dim] = size; }
  int64_t size(const std::string& dim) const { return sizes_.at(dim); }
  bool has_size_for(const std::string& dim) const { return wanted_.contains(dim); }
  bool allows(const std::string& dim, int64_t size) const;

  void add(const std::string& name, const Names& axes, const Pattern& usual = normal(),
           TensorRole role = TensorRole::activation);
  // Only if the design chooses it.
  void add_optional(const std::string& name, const Names& axes,
                    TensorRole role = TensorRole::activation);

  // Quantizes what has been added, or makes its cache latent, if that is asked for.
  void store(const Names& always, const TypesByName& types);

  Problem finish() const;

 private:
  void add(const Choice& usual, TensorRole role);

  const Design& design_;
  DType dtype_;
  uint64_t seed_;
  const DimRules& rules_;
  Params fixed_;
  Dims wanted_;
  Dims sizes_ = {{"1", 1}, {"3", 3}};
  Params params_;
  Case case_;
};

}  // namespace attncheck::golden
