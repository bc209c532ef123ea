#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>

#include "core/layout.h"
#include "core/problem.h"

namespace attncheck {
namespace {

std::vector<TensorSchema> all_tensors_of(const Variant& variant) {
  std::vector<TensorSchema> tensors = variant.inputs;
  tensors.insert(tensors.end(), variant.outputs.begin(), variant.outputs.end());
  return tensors;
}

TEST(Schemas, StateEveryAxisAndEveryInputThatAStateFeeds) {
  for (const Variant& variant : all_variants()) {
    for (const TensorSchema& tensor : all_tensors_of(variant)) {
      for (const std::string& axis : tensor.axes) {
        EXPECT_NE(variant.find_dim(axis), nullptr) << variant.name << " " << axis;
      }
    }
    for (const TensorSchema& state : variant.carried()) {
      const TensorSchema* input = variant.find_input(state.feeds);
      ASSERT_NE(input, nullptr) << variant.name << " " << state.name;
      EXPECT_EQ(input->role, state.role) << variant.name << " " << state.name;
    }
    EXPECT_LE(variant.dims_that_are(DimTrait::causal).size(), 1) << variant.name;
  }
}

// The reader of loose files goes by all the variants' names at once.
TEST(Schemas, GiveEachNameOneMeaning) {
  std::map<std::string, std::string> meanings;
  const auto note = [&](const Names& names, const std::string& meaning) {
    for (const std::string& name : names) {
      // What cache_append calls k_cache is a paged softmax's k, and each variant reads it so.
      if (name == meaning + "_cache") {
        continue;
      }
      EXPECT_EQ(meanings.emplace(name, meaning).first->second, meaning) << name;
    }
  };
  for (const Variant& variant : all_variants()) {
    for (const ParamSpec& param : variant.params) {
      note({param.name}, param.name);
      note(param.other_names, param.name);
    }
    for (const TensorSchema& tensor : all_tensors_of(variant)) {
      note({tensor.name}, tensor.name);
      note(tensor.other_names, tensor.name);
      note(tensor.other_gradient_names, gradient_of(tensor.name));
    }
  }
  EXPECT_EQ(meanings.at("dq"), "grad.q");
}

TEST(Schemas, DecideWhichTensorsALayoutMoves) {
  const Layout layout = Layout::parse({"bshd"});
  for (const char* moved : {"q", "out", "grad.k", kGradOut}) {
    EXPECT_TRUE(layout.is_sequence_first(moved, find_variant("softmax"))) << moved;
  }
  for (const char* kept : {"lse", "mask", "grad.bias"}) {
    EXPECT_FALSE(layout.is_sequence_first(kept, find_variant("softmax"))) << kept;
  }
  EXPECT_TRUE(layout.is_sequence_first("x", find_variant("rope")));
  EXPECT_FALSE(layout.is_sequence_first("x", find_variant("hybrid")));
}

}  // namespace
}  // namespace attncheck
