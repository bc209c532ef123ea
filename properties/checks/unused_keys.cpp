#include "properties/checks/unused_keys.h"

#include "properties/generators/fill.h"
#include "properties/variants/suite.h"

namespace attncheck {
namespace {

using IsSeen = std::function<bool(int64_t b, int64_t key_head, int64_t key)>;

// `inputs` are keys and values of the shape [B, heads, keys, channels].
std::vector<Concealment> conceal_unseen(const Problem& problem, const Names& inputs,
                                        const IsSeen& is_seen) {
  Shape shape = problem.input(inputs[0]).shape();
  shape.back() = 1;
  const Tensor unseen = make_tensor(DType::boolean, shape, 0, [&](const Element& e) {
    return is_seen(e[0], e[1], e[2]) ? 0 : 1;
  });
  if (!find_element(unseen, [](double flag) { return flag != 0; })) {
    return {};
  }
  Concealment concealment{"the keys and values that no query sees"};
  for (const std::string& input : inputs) {
    concealment.regions[input] = unseen;
  }
  return {concealment};
}

}  // namespace

std::vector<Concealment> unused_softmax_keys(const Subject& subject) {
  const Problem& problem = subject.problem();
  const int64_t group = problem.dim("Hq") / problem.dim("Hkv");
  const auto is_seen = [&](int64_t b, int64_t key_head, int64_t key) {
    // The last query sees the most.
    for (int64_t query = problem.dim("Lq") - 1; query >= 0; --query) {
      for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
        if (!subject.suite.hidden_by(problem, {b, head, query}, key)) {
          return true;
        }
      }
    }
    return false;
  };
  return conceal_unseen(problem, {"k", "v"}, is_seen);
}

std::vector<Concealment> unused_past_keys(const Subject& subject) {
  const Problem& problem = subject.problem();
  if (problem.find("past_k") == nullptr || problem.find("mask") == nullptr) {
    return {};
  }
  const int64_t length = problem.dim("L");
  const Shape& past = problem.input("past_k").shape();
  const Tensor mask =
      problem.input("mask").broadcast_to({past[0], past[1], length, past[2] + length});
  const auto is_seen = [&](int64_t b, int64_t head, int64_t key) {
    const Tensor column = mask.select(3, key).select(1, head).select(0, b);
    return find_element(column, [](double flag) { return flag != 0; }).has_value();
  };
  return conceal_unseen(problem, {"past_k", "past_v"}, is_seen);
}

}  // namespace attncheck
