#include "properties/diagnosis/contents.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "properties/diagnosis/spread.h"

namespace attncheck {
namespace {

// Fewer values agree by chance.
constexpr int64_t kLeastValues = 8;

std::vector<int64_t> wrong_positions(const Evidence& evidence) {
  std::vector<int64_t> positions = evidence.errors.positions(evidence.place);
  std::erase_if(positions, [&](int64_t i) { return !evidence.errors.is_wrong(i); });
  return positions;
}

// glibc fills new memory with 0xff in a worker, and with 0xfe in a user's program.
bool holds_only_filling(const Tensor& output, const std::vector<int64_t>& positions) {
  const Tensor packed = output.contiguous();
  const int64_t width = byte_size(packed.dtype());
  return std::ranges::all_of(positions, [&](int64_t i) {
    const std::byte* first = packed.data() + i * width;
    return first[0] >= std::byte{0xfe} && std::count(first, first + width, first[0]) == width;
  });
}

// Sorting brings two lists closer, so the sorted values are within rounding if any order is.
bool has_the_right_values(const Errors& errors, std::vector<int64_t> positions) {
  // Any two large samples of one distribution are close in the middle, but not at the ends.
  constexpr int64_t kEnd = 32;
  // Errors near those of rounding get that close by sorting alone.
  constexpr double kLeastGrade = 20;
  std::vector<double> got;
  double variance = 0;
  double unsorted = 0;
  for (const int64_t i : positions) {
    got.push_back(errors.got()[i]);
    variance += std::pow(errors.sigma()[i], 2);
    unsorted += std::pow(errors.got()[i] - errors.expected()[i], 2);
  }
  const int64_t count = std::ssize(got);
  if (count < kLeastValues || !std::isfinite(unsorted) ||
      !(unsorted > kLeastGrade * kLeastGrade * variance)) {
    return false;
  }
  std::ranges::sort(got);
  std::ranges::sort(positions, {}, [&](int64_t i) { return errors.expected()[i]; });
  Level all;
  Level ends;
  for (int64_t rank = 0; rank < count; ++rank) {
    const int64_t i = positions[rank];
    const double tolerance =
        std::max(std::pow(errors.sigma()[i], 2), variance / static_cast<double>(count));
    const Level one = {std::pow(got[rank] - errors.expected()[i], 2) / tolerance, 1};
    all.add(one);
    ends.add(rank < kEnd || rank >= count - kEnd ? one : Level());
  }
  return all.grade() <= kGradeLimit && ends.grade() <= kGradeLimit;
}

// The one row whose right values a row holds. Rows are named by their first position.
std::optional<int64_t> source_of(const Errors& errors, int64_t row) {
  // No rounding moves an element by more expected errors.
  constexpr double kReach = 6;
  const int64_t width = errors.spec().row_width();
  std::optional<int64_t> found;
  for (int64_t other = 0; other < std::ssize(errors.got()); other += width) {
    int64_t c = 0;
    while (c < width && std::abs(errors.got()[row + c] - errors.expected()[other + c]) <
                            kReach * errors.sigma()[other + c]) {
      ++c;
    }
    if (c == width && (found || other == row)) {
      return std::nullopt;
    }
    found = c == width ? other : found;
  }
  return found;
}

std::string name_row(const Evidence& evidence, int64_t row) {
  Place place = whole_of(evidence.spec());
  const Shape index = evidence.errors.index_of(row);
  for (size_t axis = 0; axis + 1 < index.size(); ++axis) {
    place[axis] = {{index[axis], index[axis] + 1}};
  }
  return describe_place(evidence.witness.problem, evidence.spec(), place);
}

// An example, if a sample of the wrong rows all hold the values of other rows.
std::optional<std::string> moved_row(const Evidence& evidence) {
  constexpr size_t kSampledRows = 8;
  const int64_t width = evidence.spec().row_width();
  const std::vector<int64_t> wrong = wrong_positions(evidence);
  if (width < kLeastValues || wrong.empty()) {
    return std::nullopt;
  }
  for (size_t i = 0; i < kSampledRows; ++i) {
    if (!source_of(evidence.errors, wrong[i * wrong.size() / kSampledRows] / width * width)) {
      return std::nullopt;
    }
  }
  const int64_t row = wrong[0] / width * width;
  return fmt::format("{} holds those of {}", name_row(evidence, row),
                     name_row(evidence, *source_of(evidence.errors, row)));
}

}  // namespace

std::optional<std::string> looks_unwritten(const Evidence& evidence) {
  // Bits that were never a float are mostly this many times too large or too small.
  constexpr double kWild = 1e6;
  const std::vector<int64_t> wrong = wrong_positions(evidence);
  const Tensor& output = evidence.judged_result.outputs().at(evidence.output);
  if (!wrong.empty() && holds_only_filling(output, wrong)) {
    return fmt::format(
        "the wrong elements of {} hold the garbage that fills new memory: it looks unwritten "
        "there, "
        "as after torch.empty or malloc{}",
        evidence.output,
        output.dtype() == DType::bf16 ? ", unless PyTorch made these bits of a computed NaN" : "");
  }
  int64_t tiny = 0;
  int64_t huge = 0;
  int64_t blank = 0;
  for (const int64_t i : wrong) {
    const double ratio = std::abs(evidence.errors.got()[i] / evidence.errors.expected()[i]);
    tiny += std::isnormal(ratio) && ratio < 1 / kWild ? 1 : 0;
    huge += std::isnormal(ratio) && ratio > kWild ? 1 : 0;
    blank += evidence.errors.got()[i] == 0 || std::isnan(evidence.errors.got()[i]) ? 1 : 0;
  }
  // A wrong formula gives tiny values or huge ones, and seldom both.
  if (tiny > 0 && huge > 0 && std::ssize(wrong) >= kLeastValues &&
      2 * (tiny + huge + blank) > std::ssize(wrong)) {
    return fmt::format(
        "the wrong elements of {} are of all sizes: it looks unwritten there, as after torch.empty "
        "or malloc",
        evidence.output);
  }
  return std::nullopt;
}

std::optional<std::string> holds_zeros(const Evidence& evidence) {
  const std::vector<int64_t> positions = evidence.errors.positions(evidence.place);
  const auto is_zero = [&](int64_t i) { return evidence.errors.got()[i] == 0; };
  if (std::ssize(positions) < kLeastValues || !std::ranges::all_of(positions, is_zero)) {
    return std::nullopt;
  }
  return fmt::format(
      "the wrong part of {} holds only zeros: it may be unwritten, as after torch.empty or "
      "torch.zeros",
      evidence.output);
}

std::optional<std::string> has_scaled_rows(const Evidence& evidence) {
  const auto factors = factors_of_rows(evidence.errors);
  if (!factors || evidence.output != "out") {
    return std::nullopt;
  }
  return fmt::format(
      "each row of out is the right one times a factor of its own, from {:.5g} to {:.5g}, as when "
      "a denominator is off",
      factors->least, factors->most);
}

std::optional<std::string> looks_misplaced(const Evidence& evidence) {
  const Place rows = with_whole_rows(evidence.place, evidence.spec());
  const auto example = moved_row(evidence);
  // Among many right values, sorting would hide a few wrong ones of the same distribution.
  std::vector<int64_t> wrong = evidence.errors.positions(rows);
  const int64_t all = std::ssize(wrong);
  std::erase_if(wrong, [&](int64_t i) { return !evidence.errors.is_wrong(i); });
  const bool are_few = 2 * std::ssize(wrong) < all;
  if (has_the_right_values(evidence.errors, are_few ? wrong : evidence.errors.positions(rows))) {
    return fmt::format("{} holds the right values, permuted{}", evidence.output,
                       example ? ": " + *example : "");
  }
  if (example) {
    return fmt::format("{} holds right values in wrong rows: {}", evidence.output, *example);
  }
  return std::nullopt;
}

}  // namespace attncheck
