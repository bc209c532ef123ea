#include "properties/checks/packing.h"

#include "reference/sequences.h"

namespace attncheck {
namespace {

// One sequence in a call of its own.
struct SeparateCall {
  reference::Sequence sequence;
  Problem plain;
  Problem pack_of_one;  // for a kernel that takes nothing but packed sequences
};

SeparateCall separate_call(const Problem& packed, const reference::Sequence& sequence) {
  const Case plain = sequence.problem.to_case();
  Case pack = plain;
  for (const auto& [name, range] :
       {std::pair("cu_seqlens", sequence.queries), std::pair("cu_seqlens_k", sequence.keys)}) {
    if (packed.find(name) != nullptr) {
      pack.inputs[name] =
          Tensor::from_values(DType::i64, {2}, {{0, static_cast<double>(range.size())}});
    }
  }
  return {sequence, validate(plain), validate(pack)};
}

// Not so for an output that is a sum over the sequences.
bool is_cut_by_sequence(const TensorSpec& spec) {
  return spec.axis_of("N") || spec.axis_of("L") || spec.axis_of("Lq") || spec.axis_of("Lk");
}

void check_separate_calls(Trial& trial, const std::vector<SeparateCall>& calls,
                          const std::string& when) {
  TensorMap patched;
  for (const auto& [name, tensor] : trial.outputs()) {
    if (is_cut_by_sequence(trial.problem().output_spec(name))) {
      patched[name] = tensor.clone();
    }
  }
  bool ran = false;
  for (const SeparateCall& call : calls) {
    auto got = trial.run(call.plain, when);
    if (!got) {
      got = trial.run(call.pack_of_one, when);
    }
    for (const auto& [name, whole] : patched) {
      if (got && got->contains(name)) {
        call.sequence.share_of(trial.problem().output_spec(name), whole).copy_from(got->at(name));
        ran = ran || got->at(name).size() > 0;
      }
    }
  }
  if (ran) {
    trial.expect_right(patched, when);
  }
}

}  // namespace

Check packing(Subject& subject) {
  const Problem& packed = subject.problem();
  if (!reference::is_packed(packed)) {
    return {};
  }
  std::vector<SeparateCall> calls;
  Names lengths;
  for (const reference::Sequence& sequence : reference::sequences_of(packed)) {
    // By itself, a sequence has b = 0.
    if (sequence.index == 0 || !packed.mods.vary_along("N")) {
      calls.push_back(separate_call(packed, sequence));
    }
    lengths.push_back(std::to_string(sequence.queries.size()));
  }
  const std::string when = "with the sequences of " + join(lengths, "+") + " tokens called apart";
  return [=](Trial& trial) { check_separate_calls(trial, calls, when); };
}

}  // namespace attncheck
