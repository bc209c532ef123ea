// The fragment layouts are those of the PTX ISA manual, under "Matrix Fragments for mma.m16n8k16
// with floating point type" and "Warp-level matrix load instruction: ldmatrix". Either way, one
// register of all lanes is an 8×8 matrix, of which lane 4r + p has the p-th pair of row r.
#include "optimized/cuda_host/matrix_unit.h"

#include <array>
#include <cstring>
#include <memory>
#include <utility>

#include "optimized/cuda_host/primitives.h"

namespace attncheck::cuda::host {
namespace {

using MatrixRow [[gnu::vector_size(16)]] = uint16_t;

// The kernels' longest run has 160.
constexpr int kMostSteps = 256;

// A lane's share of a step takes about as long as this many checked accesses.
constexpr int kStepWork = 3;

enum class StepKind : uint8_t { held, loaded, transposed, f16_product, bf16_product };

struct Step {
  union {
    MatrixRow rows[kLanes];  // of an operand's four matrices
    float* sums[kLanes][2];  // of a product
  };
  uint8_t banks[kLanes];  // of loaded rows: a bit for each eighth of the banks
  StepKind kind;
  int left;
  int right;
};

// One serves all warps, since the lanes of a warp run one after another until they have all met.
struct MatrixUnit {
  std::array<Step, kMostSteps> steps;
  uint64_t signature = 0;  // of the running lane's steps
  uint32_t batch = 0;
};

constinit thread_local MatrixUnit* matrix_unit = nullptr;
constinit thread_local MatrixCounts counts_so_far;

[[gnu::noinline]] void open_batch() {
  thread_local const auto owned = std::make_unique<MatrixUnit>();
  matrix_unit = owned.get();
  matrix_unit->signature = 0;
  ++matrix_unit->batch;
}

[[gnu::always_inline]] inline Step& note_step(StepKind kind, int left = 0, int right = 0) {
  if (running.noted_steps == 0) {
    open_batch();
  } else if (running.noted_steps == kMostSteps) [[unlikely]] {
    fault("too many {} come before finish_products()", "operands and products");
  }
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  const uint64_t code = static_cast<int>(kind) | left << 8 | right << 16;
  matrix_unit->signature = (matrix_unit->signature + code + 1) * kOddMultiplier;
  running.work += kStepWork;
  Step& step = matrix_unit->steps[running.noted_steps++];
  step.kind = kind;
  step.left = left;
  step.right = right;
  return step;
}

unsigned running_lane() {
  return static_cast<unsigned>(running.thread) % kLanes;
}

Operand last_operand() {
  return {running.noted_steps - 1, matrix_unit->batch};
}

[[gnu::always_inline]] inline Operand note_load(StepKind kind, const uint16_t* row) {
  const uint64_t offset = check_shared_row(row);
  Step& step = note_step(kind);
  const unsigned lane = running_lane();
  step.banks[lane] = 1U << (offset / kRowBytes % 8);
  std::memcpy(&step.rows[lane], row, kRowBytes);
  return last_operand();
}

void count_conflicts(const Step& load) {
  for (int first = 0; first < kLanes; first += 8) {
    unsigned used = 0;
    for (int row = first; row < first + 8; ++row) {
      used |= load.banks[row];
    }
    counts_so_far.bank_conflicts += used == 0xff ? 0 : 1;
  }
}

// Interleaving the upper and the lower half three times transposes.
void transpose(std::array<MatrixRow, 8>& rows) {
  for (int round = 0; round < 3; ++round) {
    const std::array<MatrixRow, 8> old = rows;
    for (size_t i = 0; i < 4; ++i) {
      rows[2 * i] = __builtin_shufflevector(old[i], old[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      rows[2 * i + 1] = __builtin_shufflevector(old[i], old[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
}

// An operand as a 16×16 matrix. It is worked out again only when another is asked for.
class WideOperand {
 public:
  // The registers of a right operand hold its columns, where those of a left one hold its rows.
  explicit WideOperand(bool is_right) : is_right_(is_right) {}

  template <DType kType>
  const float* of(const Step& step) {
    if (&step != step_ || kType != dtype_) {
      step_ = &step;
      dtype_ = kType;
      uint16_t bits[kSide * kSide];
      arrange(step, bits);
      for (int i = 0; i < kSide * kSide; ++i) {
        cells_[i] = widen<kType>(bits[i]);
      }
    }
    return cells_;
  }

  static constexpr int64_t kSide = 16;

 private:
  void arrange(const Step& step, uint16_t* bits) const {
    for (int64_t matrix = 0; matrix < 4; ++matrix) {
      std::array<MatrixRow, 8> rows;
      std::memcpy(&rows, &step.rows[8 * matrix], sizeof rows);
      if ((step.kind == StepKind::transposed) != is_right_) {
        transpose(rows);
      }
      for (int row = 0; row < 8; ++row) {
        std::memcpy(&bits[(matrix % 2 * 8 + row) * kSide + matrix / 2 * 8], &rows[row], kRowBytes);
      }
    }
  }

  bool is_right_;
  const Step* step_ = nullptr;
  DType dtype_ = DType::f32;
  alignas(FourSums) float cells_[kSide * kSide];
};

// Sums round to nearest, where real tensor cores truncate.
void run_product(const Step& step, const float* left, const float* right) {
  constexpr int64_t kSide = WideOperand::kSide;
  for (int64_t row = 0; row < 8; ++row) {
    FourSums upper[4] = {};
    FourSums lower[4] = {};
    for (int64_t term = 0; term < kSide; ++term) {
      for (int64_t quarter = 0; quarter < 4; ++quarter) {
        FourSums factors;
        std::memcpy(&factors, &right[term * kSide + 4 * quarter], sizeof factors);
        upper[quarter] += left[row * kSide + term] * factors;
        lower[quarter] += left[(row + 8) * kSide + term] * factors;
      }
    }
    for (int64_t quarter = 0; quarter < 4; ++quarter) {
      const int64_t lane = 4 * row + quarter % 2 * 2;
      add_to_sums(step.sums[lane][quarter / 2],
                  __builtin_shufflevector(upper[quarter], lower[quarter], 0, 1, 4, 5));
      add_to_sums(step.sums[lane + 1][quarter / 2],
                  __builtin_shufflevector(upper[quarter], lower[quarter], 2, 3, 6, 7));
    }
  }
  counts_so_far.mma += 2;
}

struct Batch {
  int steps;
  uint64_t signature;

  bool operator==(const Batch&) const = default;
};

void run_batch(void* const* operands) {
  const Batch batch = *static_cast<Batch*>(operands[0]);
  for (int lane = 1; lane < kLanes; ++lane) {
    if (*static_cast<Batch*>(operands[lane]) != batch) {
      fault("the lanes of a warp are at different warp-wide instructions");
    }
  }
  WideOperand left(/*is_right=*/false);
  WideOperand right(/*is_right=*/true);
  for (int i = 0; i < batch.steps; ++i) {
    const Step& step = matrix_unit->steps[i];
    const Step& a = matrix_unit->steps[step.left];
    const Step& b = matrix_unit->steps[step.right];
    if (step.kind == StepKind::f16_product) {
      run_product(step, left.of<DType::f16>(a), right.of<DType::f16>(b));
    } else if (step.kind == StepKind::bf16_product) {
      run_product(step, left.of<DType::bf16>(a), right.of<DType::bf16>(b));
    } else if (step.kind != StepKind::held) {
      count_conflicts(step);
    }
  }
}

}  // namespace

Operand held_operand(const uint32_t (&words)[4]) {
  auto* registers = reinterpret_cast<uint32_t*>(note_step(StepKind::held).rows);
  const unsigned lane = running_lane();
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    registers[matrix * kLanes + lane] = words[matrix];
  }
  return last_operand();
}

Operand shared_operand(const uint16_t* row) {
  return note_load(StepKind::loaded, row);
}

Operand transposed_shared_operand(const uint16_t* row) {
  return note_load(StepKind::transposed, row);
}

template <DType kType>
void mma_pair(float (&low)[4], float (&high)[4], const Operand& left, const Operand& right) {
  const StepKind kind = kType == DType::f16 ? StepKind::f16_product : StepKind::bf16_product;
  float** sums = note_step(kind, left.step, right.step).sums[running_lane()];
  if (left.batch != matrix_unit->batch || right.batch != matrix_unit->batch) [[unlikely]] {
    fault("an operand is used after finish_products()");
  }
  sums[0] = low;
  sums[1] = high;
}

template void mma_pair<DType::f16>(float (&)[4], float (&)[4], const Operand&, const Operand&);
template void mma_pair<DType::bf16>(float (&)[4], float (&)[4], const Operand&, const Operand&);

void finish_products() {
  const int steps = std::exchange(running.noted_steps, 0);
  Batch batch{steps, steps > 0 ? matrix_unit->signature : 0};
  meet_warp(run_batch, &batch);
}

MatrixCounts matrix_counts() {
  return counts_so_far;
}

}  // namespace attncheck::cuda::host
