#include "properties/checks/execution.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <cwchar>

#include "core/hash.h"
#include "core/memory.h"
#include "core/presentations/presentation.h"
#include "properties/checks/sparse.h"

namespace attncheck {
namespace {

// Four of the widest vector stores.
constexpr int64_t kGuardBytes = 256;

template <class Word>
std::optional<int64_t> first_marked(const std::byte* data, int64_t count) {
  const auto mark = static_cast<Word>(0x0001'0001'0001'0001U * kUnwrittenMark);
  const auto* first = reinterpret_cast<const Word*>(data);
  const int64_t position = std::find(first, first + count, mark) - first;
  return position < count ? std::optional(position) : std::nullopt;
}

// The C library's wide memset is as fast as the CPU allows. `first` is aligned for it.
void write_marks(uint16_t* first, int64_t count) {
  static_assert(sizeof(wchar_t) == 2 * sizeof(uint16_t));
  const auto two_marks = static_cast<wchar_t>(0x0001'0001U * kUnwrittenMark);
  std::wmemset(reinterpret_cast<wchar_t*>(first), two_marks, (count + 1) / 2);
}

class GuardedBuffer {
 public:
  enum class Contents { marked, written_later };

  GuardedBuffer(DType dtype, const Shape& shape, Contents contents = Contents::marked)
      : words_((element_count(shape) * byte_size(dtype) + 1) / 2),
        memory_(uninitialized_tensor(DType::u64, {(words_ + 2 * kGuardWords) / 4 + 1})),
        tensor_(dtype, shape, row_major_strides(shape), memory_.data() + kGuardBytes,
                std::make_shared<Tensor>(memory_)) {
    if (contents == Contents::marked) {
      mark();
      return;
    }
    write_marks(start(), kGuardWords);
    // The elements may end inside the last word.
    std::fill_n(end() - 1, kGuardWords + 1, kUnwrittenMark);
  }

  const Tensor& tensor() const { return tensor_; }

  void mark() const { write_marks(start(), words_ + 2 * kGuardWords); }

  bool guards_intact() const {
    return std::count(start(), start() + kGuardWords, kUnwrittenMark) == kGuardWords &&
           std::count(end(), end() + kGuardWords, kUnwrittenMark) == kGuardWords;
  }

  // Of a floating tensor.
  std::optional<int64_t> first_unwritten() const {
    const int64_t width = byte_size(tensor_.dtype());
    const auto search = width == 2   ? first_marked<uint16_t>
                        : width == 4 ? first_marked<uint32_t>
                                     : first_marked<uint64_t>;
    return search(tensor_.data(), tensor_.size());
  }

 private:
  static constexpr int64_t kGuardWords = kGuardBytes / 2;

  uint16_t* start() const { return reinterpret_cast<uint16_t*>(memory_.data()); }
  uint16_t* end() const { return start() + kGuardWords + words_; }

  int64_t words_;
  Tensor memory_;
  Tensor tensor_;
};

// The views that users pass: [B,L,H,D] seen as [B,H,L,D], a transpose, one third of a fused
// projection, and the used part of a longer cache.
Tensor strided_like(const Tensor& source, uint64_t seed) {
  Shape shape = source.shape();
  const int rank = source.rank();
  const auto marked = [&] { return GuardedBuffer(source.dtype(), shape).tensor(); };
  const uint64_t style = seed % kKindsOfView;
  if (rank >= 3 && style == 0) {
    std::swap(shape[1], shape[2]);
    return marked().swap_axes(1, 2);
  }
  // The bytes of a block stay together.
  if (rank >= 2 && style == 1 && source.dtype() != DType::u8) {
    std::swap(shape[rank - 1], shape[rank - 2]);
    return marked().swap_axes(-1, -2);
  }
  if (rank >= 2 && style == 2) {
    shape[rank - 2] += 3;
    return marked().slice(-2, 0, source.dim(-2));
  }
  if (rank == 0) {
    return marked();
  }
  shape.back() *= 3;
  return marked().slice(-1, source.dim(-1), 2 * source.dim(-1));
}

const IsolatedImplementation* as_isolated(const Implementation& implementation) {
  return dynamic_cast<const IsolatedImplementation*>(&implementation);
}

}  // namespace

bool is_untrusted(const Implementation& implementation) {
  const IsolatedImplementation* isolated = as_isolated(implementation);
  return isolated != nullptr && isolated->is_untrusted();
}

// The memory that a kernel gets for problems of one shape.
class CallBuffers {
 public:
  CallBuffers(const Implementation& implementation, const Problem& problem, const Views& views)
      : implementation_(implementation), isolated_(as_isolated(implementation)) {
    for (const auto& [name, source] : problem.inputs) {
      if (views.spread && views.spread->input == name) {
        inputs_[name] = spread_copy(source, views.spread->axis, views.spread->stride);
      } else if (const auto seed = views.stride_seed) {
        inputs_[name] = strided_like(source, mix(*seed / kKindsOfView, name) + *seed);
      } else if (isolated_ == nullptr) {
        inputs_[name] =
            GuardedBuffer(source.dtype(), source.shape(), GuardedBuffer::Contents::written_later)
                .tensor();
      }
    }
    for (const TensorSpec& spec : problem.output_specs) {
      outputs_[spec.name] = guarded_.emplace_back(spec.dtype, spec.shape).tensor();
    }
  }

  Execution run(const Problem& problem, const std::optional<Turn>& turn) const {
    Problem given = problem;
    for (auto& [name, tensor] : given.inputs) {
      if (inputs_.contains(name)) {
        inputs_.at(name).copy_from(tensor);
      }
      tensor = inputs_.contains(name) ? inputs_.at(name) : tensor.contiguous();
    }
    Execution execution{.outputs = outputs_};
    const auto start = std::chrono::steady_clock::now();
    execution.result = isolated_ != nullptr ? isolated_->run_turn(given, outputs_, turn)
                                            : implementation_.run(given, outputs_);
    execution.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    if (execution.done()) {
      inspect(problem, execution);
    }
    return execution;
  }

  void mark_outputs() const {
    for (const GuardedBuffer& buffer : guarded_) {
      buffer.mark();
    }
  }

  // Copies the outputs, so that a later write to them shows.
  const TensorMap& remember_outputs() {
    for (const auto& [name, tensor] : outputs_) {
      remembered_[name] = tensor.clone();
    }
    return remembered_;
  }

  std::optional<std::string> overwritten_output() const {
    for (const auto& [name, tensor] : remembered_) {
      if (!same_bits(tensor, outputs_.at(name))) {
        return name;
      }
    }
    return std::nullopt;
  }

 private:
  void inspect(const Problem& problem, Execution& execution) const {
    execution.changed_input = execution.result.changed_input;
    execution.bad_write = execution.result.stray_write;
    for (const auto& [name, tensor] : inputs_) {
      if (isolated_ == nullptr && !same_bits(tensor, problem.input(name))) {
        execution.changed_input = fmt::format("it changed its input '{}'", name);
      }
    }
    for (size_t i = guarded_.size(); i-- > 0;) {
      const TensorSpec& spec = problem.output_specs[i];
      if (i > 0 && contains(execution.result.omitted, spec.name)) {
        execution.outputs.erase(spec.name);
      } else if (!guarded_[i].guards_intact()) {
        execution.bad_write = fmt::format("it wrote outside '{}'", spec.name);
      } else if (problem.variant->updates_in_place(spec.name)) {
        // Its old contents may be anything, the mark included.
        continue;
      } else if (const auto position = guarded_[i].first_unwritten()) {
        execution.bad_write =
            fmt::format("{}{} was never written, or comes from memory outside the inputs",
                        spec.name, to_string(unravel(*position, spec.shape)));
      }
    }
  }

  const Implementation& implementation_;
  const IsolatedImplementation* isolated_;
  TensorMap inputs_;  // those that need memory of their own
  std::vector<GuardedBuffer> guarded_;
  TensorMap outputs_;
  TensorMap remembered_;
};

Execution execute(const Implementation& implementation, const Problem& problem,
                  const Views& views) {
  try {
    const Problem presented = as_presented_to(implementation.traits(), problem);
    return CallBuffers(implementation, presented, views).run(presented, std::nullopt);
  } catch (const Unsupported& refusal) {
    return {{RunResult::Status::unsupported, refusal.what()}};
  }
}

Series::Series(const Implementation& implementation) : implementation_(implementation) {
  static std::atomic<int64_t> begun = 0;
  number_ = ++begun;
  if (const IsolatedImplementation* isolated = as_isolated(implementation)) {
    reservation_ = isolated->reserve();
  }
}

Execution Series::execute(const Problem& plain, Turn turn) {
  try {
    return execute_presented(as_presented_to(implementation_.traits(), plain), turn);
  } catch (const Unsupported& refusal) {
    return {{RunResult::Status::unsupported, refusal.what()}};
  }
}

Execution Series::execute_presented(const Problem& problem, Turn turn) {
  // Other contents may give a presentation other shapes, which then need memory of their own.
  Layouts::key_type layout(turn.place, {});
  for (const auto& [name, tensor] : problem.inputs) {
    layout.second.push_back(tensor.shape());
  }
  turn.place = layouts_.try_emplace(layout, static_cast<int>(layouts_.size())).first->second;
  std::shared_ptr<CallBuffers>& buffers = places_[turn.place];
  if (buffers) {
    buffers->mark_outputs();
  } else {
    buffers = std::make_shared<CallBuffers>(implementation_, problem, Views());
  }
  turn.series = number_;
  Execution execution = buffers->run(problem, turn);
  const TensorMap& copies = buffers->remember_outputs();
  for (auto& [name, tensor] : execution.outputs) {
    tensor = copies.at(name);
  }
  for (const auto& [place, other] : places_) {
    if (const auto name = other->overwritten_output()) {
      execution.bad_write = fmt::format("it wrote to the '{}' of an earlier call", *name);
    }
  }
  return execution;
}

}  // namespace attncheck
