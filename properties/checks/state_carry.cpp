#include "properties/checks/state_carry.h"

#include <fmt/core.h>

#include "properties/variants/suite.h"

namespace attncheck {
namespace {

Problem chunk_of(const Problem& whole, Range chunk, const TensorMap& carried) {
  Case part = whole.to_case();
  slice_inputs(whole, "L", chunk, part.inputs);
  if (whole.dims.contains("P")) {
    slice_inputs(whole, "P+L", {0, whole.dim("P") + chunk.end}, part.inputs);
  }
  for (const auto& [name, tensor] : carried) {
    part.inputs[name] = tensor;
  }
  return validate(part);
}

void check_chunks(Trial& trial, const std::vector<Range>& chunks) {
  const Problem& whole = trial.problem();
  const std::string when = "when split into calls of " + describe_chunks(chunks) + " tokens";
  TensorMap carried;
  TensorMap last;
  std::vector<Tensor> outs;
  for (const Range chunk : chunks) {
    const auto got = trial.run(chunk_of(whole, chunk, carried), when);
    if (!got && chunk.size() == 0) {
      continue;
    }
    if (!got) {
      return;
    }
    for (const TensorSchema& state : whole.variant->carried()) {
      if (!got->contains(state.name)) {
        trial.skip(fmt::format("it does not return {}", state.name));
        return;
      }
      carried[state.feeds] = got->at(state.name);
    }
    outs.push_back(got->at("out"));
    last = *got;
  }
  if (!outs.empty()) {
    last["out"] = concatenate(outs, whole.output_specs[0].axis_of("L").value());
    trial.expect_right(last, when);
  }
}

}  // namespace

std::vector<Range> draw_chunks(const Subject& subject, const std::string& dim) {
  // More calls than this show nothing new.
  constexpr int kMostCuts = 4;
  const int64_t length = subject.problem().dim(dim);
  const auto allowed = [&](int64_t size) { return subject.limits.dims.allows(dim, size, {}); };
  std::vector<Range> chunks;
  int64_t begin = 0;
  for (int cut = 0; cut < kMostCuts && (begin < length || cut == 0); ++cut) {
    const int64_t rest = length - begin;
    const int64_t anywhere = subject.draw(fmt::format("length {}", cut), rest + 1);
    const int64_t sizes[] = {0, 1, anywhere, anywhere, rest - 1};
    int64_t size = sizes[subject.draw(fmt::format("kind {}", cut), std::ssize(sizes))];
    size = std::clamp<int64_t>(size, 0, std::max<int64_t>(rest - 1, 0));
    while (size >= 0 && !(allowed(size) && allowed(rest - size))) {
      --size;
    }
    if (size >= 0) {
      chunks.push_back({begin, begin + size});
      begin += size;
    }
  }
  chunks.push_back({begin, length});
  return chunks;
}

std::string describe_chunks(const std::vector<Range>& chunks) {
  Names sizes;
  for (const Range chunk : chunks) {
    sizes.push_back(std::to_string(chunk.size()));
  }
  return join(sizes, "+");
}

Check state_carry(Subject& subject) {
  const std::vector<Range> chunks = draw_chunks(subject, "L");
  if (chunks.size() < 2) {
    return {};
  }
  return [chunks](Trial& trial) { check_chunks(trial, chunks); };
}

}  // namespace attncheck
