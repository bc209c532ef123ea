#include "selftest/faults/memory.h"

#include <algorithm>

#include "selftest/faults/kernels.h"

namespace attncheck::faults {
namespace {

struct PastCall {
  Problem given;  // it keeps the addresses from passing to another case
  Problem used;   // on copies
};

// The latest first.
using History = std::vector<PastCall>;

// Changes the problem, whose tensors are copies, to the one that the kernel computes.
using Recall = void (*)(const Problem& given, const History& history, Problem& used);

bool at_same_addresses(const Problem& given, const History& history, size_t age) {
  const auto is_as_then = [&](const auto& input) {
    const Tensor* then = history[age].given.find(input.first);
    return then != nullptr && then->data() == input.second.data();
  };
  return age < history.size() && std::ranges::all_of(given.inputs, is_as_then);
}

template <class Chosen>
void keep_old_inputs(const Problem& given, const History& history, Problem& used, Chosen chosen) {
  for (const TensorSpec& spec : given.input_specs) {
    if (chosen(spec) && at_same_addresses(given, history, 0)) {
      used.inputs[spec.name] = history[0].used.input(spec.name);
    }
  }
}

void keep_all(const Problem& given, const History& history, Problem& used) {
  keep_old_inputs(given, history, used, [](const TensorSpec&) { return true; });
}

void keep_masks_and_lengths(const Problem& given, const History& history, Problem& used) {
  keep_old_inputs(given, history, used,
                  [](const TensorSpec& spec) { return !is_float(spec.dtype); });
}

void keep_weights(const Problem& given, const History& history, Problem& used) {
  keep_old_inputs(given, history, used,
                  [](const TensorSpec& spec) { return spec.role == TensorRole::weight; });
}

void keep_grad_out(const Problem& given, const History& history, Problem& used) {
  keep_old_inputs(given, history, used,
                  [](const TensorSpec& spec) { return spec.name == kGradOut; });
}

void keep_parameters(const Problem& given, const History& history, Problem& used) {
  if (at_same_addresses(given, history, 0)) {
    used.params = history[0].used.params;
  }
}

void share_workspace(const Problem& given, const History& history, Problem& used) {
  if (at_same_addresses(given, history, 1) && !at_same_addresses(given, history, 0)) {
    const Tensor& own = used.input("k");
    const Tensor& other = history[0].used.input("k");
    const int64_t shared = std::min(own.size(), other.size());
    own.reshape({own.size()})
        .slice(0, 0, shared)
        .copy_from(other.reshape({other.size()}).slice(0, 0, shared));
  }
}

struct MemoryFault {
  const char* name;
  const char* variant;
  const char* description;
  Recall recall;
  bool backward = false;
};

Kernel remembering(const MemoryFault& fault, const ImplementationPtr& right) {
  return [fault, right](const Problem& given, const TensorMap& outputs) {
    // Each thread stands for a process of its own.
    thread_local std::map<std::string, History> histories;
    History& history = histories[fault.name];
    Problem used = given;
    for (auto& [name, tensor] : used.inputs) {
      tensor = tensor.clone();
    }
    fault.recall(given, history, used);
    const RunResult result = right->run(used, outputs);
    if (result.status != RunResult::Status::done) {
      throw Unsupported(result.message);
    }
    history.insert(history.begin(), {given, used});
    history.resize(std::min<size_t>(history.size(), 2));
  };
}

constexpr MemoryFault kMemoryFaults[] = {
    {"result-cached-by-address", "softmax",
     "inputs at the addresses of the last call are taken to be unchanged", keep_all},
    {"plan-cached-by-address", "softmax",
     "masks and lengths are read once for each address, into a plan", keep_masks_and_lengths},
    {"graph-keeps-parameters", "softmax",
     "a call at the same addresses replays the last one's graph, with its parameters",
     keep_parameters},
    {"shapes-share-a-workspace", "softmax",
     "when a call returns after one of another shape, its packed keys have been overwritten",
     share_workspace},
    {"swiglu-weights-cached-by-address", "swiglu", "weights are packed once for each address",
     keep_weights},
    {"delta-result-cached-by-address", "gated_delta",
     "inputs at the addresses of the last call are taken to be unchanged", keep_all},
    {"backward-grad-out-cached-by-address", "linear", "grad_out is packed once for each address",
     keep_grad_out, /*backward=*/true},
};

}  // namespace

std::vector<FaultyKernel> memory_faults() {
  std::vector<FaultyKernel> kernels;
  for (const MemoryFault& fault : kMemoryFaults) {
    const Traits traits{
        .name = fault.name, .summary = fault.description, .variants = {fault.variant}};
    const KernelTable table = {
        {fault.variant, remembering(fault, with_quirks(traits, {}, fault.backward))}};
    kernels.push_back({.name = fault.name,
                       .kind = kMemory,
                       .description = fault.description,
                       .variant = fault.variant,
                       .dtypes = {DType::f32, DType::f16, DType::bf16},
                       .implementation = make_implementation(
                           traits, table, fault.backward ? table : KernelTable())});
  }
  return kernels;
}

}  // namespace attncheck::faults
