#include "judge/repeats.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

namespace attncheck {
namespace {

// Models hide a key with a bias of −1e4 or less.
constexpr double kHidingBias = -1e3;

// Heads are counted through the batch items.
Tensor head_of(const Tensor& tensor, int64_t head) {
  return tensor.select(0, head / tensor.dim(1)).select(0, head % tensor.dim(1));
}

// For each row of a tensor, the first row that is equal to it.
std::vector<int64_t> first_equal_rows(const Tensor& tensor) {
  const Tensor packed = tensor.contiguous();
  const int64_t bytes = tensor.dim(-1) * byte_size(tensor.dtype());
  std::vector<int64_t> firsts(bytes == 0 ? 0 : tensor.byte_count() / bytes);
  std::unordered_map<std::string_view, int64_t> seen(firsts.size());
  for (int64_t row = 0; row < std::ssize(firsts); ++row) {
    const std::string_view text(reinterpret_cast<const char*>(packed.data()) + row * bytes, bytes);
    firsts[row] = seen.try_emplace(text, row).first->second;
  }
  return firsts;
}

// How many rows equal a row, on average over the rows that count. None count as 1.
double mean_copies(const std::vector<int64_t>& firsts, const std::vector<bool>& counts) {
  std::vector<double> sizes(firsts.size());
  for (size_t row = 0; row < firsts.size(); ++row) {
    sizes[firsts[row]] += counts.empty() || counts[row] ? 1 : 0;
  }
  const double rows = std::accumulate(sizes.begin(), sizes.end(), 0.0);
  return rows == 0 ? 1 : std::inner_product(sizes.begin(), sizes.end(), sizes.begin(), 0.0) / rows;
}

// The repeats of a tensor in which most rows are copies of others, or hold one value throughout.
double copies_if_degenerate(const Tensor& tensor) {
  const std::vector<int64_t> firsts = first_equal_rows(tensor);
  const std::vector<double> values = tensor.values();
  const int64_t width = tensor.dim(-1);
  int64_t distinct = 0;
  int64_t flat = 0;
  for (int64_t row = 0; row < std::ssize(firsts); ++row) {
    const double* first = &values[row * width];
    const bool is_flat =
        width > 1 && std::adjacent_find(first, first + width, std::not_equal_to()) == first + width;
    flat += is_flat ? 1 : 0;
    distinct += firsts[row] == row && !is_flat ? 1 : 0;
  }
  if (2 * distinct >= std::ssize(firsts)) {
    return 1;
  }
  return mean_copies(firsts, {}) * static_cast<double>(2 * flat > std::ssize(firsts) ? width : 1);
}

// Padding repeats itself, but adds nothing to a row that it is hidden from.
std::vector<bool> unmasked_keys(const Problem& problem, int64_t b, int64_t h, int64_t query) {
  const Shape scores = {problem.dim("B"), problem.dim("Hq"), problem.dim("Lq"), problem.dim("Lk")};
  std::vector<bool> unmasked(scores[3], true);
  if (const Tensor* kv_len = problem.find("kv_len")) {
    std::fill(unmasked.begin() + static_cast<int64_t>(kv_len->at({b})), unmasked.end(), false);
  }
  for (const auto& [name, hidden] : {std::pair("mask", 0.0), std::pair("bias", kHidingBias)}) {
    if (const Tensor* tensor = problem.find(name)) {
      const std::vector<double> row =
          tensor->broadcast_to(scores).select(0, b).select(0, h).select(0, query).values();
      for (size_t key = 0; key < row.size(); ++key) {
        unmasked[key] = unmasked[key] && row[key] > hidden;
      }
    }
  }
  return unmasked;
}

// For each row of `out`, the repeats among the rows of `input` that its head reads.
std::vector<double> copies_by_query(const Problem& problem, const TensorSpec& input) {
  const TensorSpec& out = problem.output_specs[0];
  // Where the input has the heads of `out`, it was cut with them.
  const Origin heads = problem.origin(out.axes[1]);
  const bool grouped = input.axes[1] != out.axes[1];
  const auto key_head = [&](int64_t h) {
    return grouped ? (heads.first + h) / (heads.whole / input.shape[1]) : h;
  };
  std::vector<double> copies;
  for (int64_t head = 0; head < out.shape[0] * out.shape[1]; ++head) {
    const int64_t b = head / out.shape[1];
    const int64_t h = head % out.shape[1];
    const auto firsts =
        first_equal_rows(problem.input(input.name).select(0, b).select(0, key_head(h)));
    const double unmasked = mean_copies(firsts, {});
    const bool masks = unmasked > 1 && problem.dims.contains("Lk");
    for (int64_t query = 0; query < out.shape[2]; ++query) {
      copies.push_back(masks ? mean_copies(firsts, unmasked_keys(problem, b, h, query)) : unmasked);
    }
  }
  return copies;
}

class RepeatFinder {
 public:
  RepeatFinder(const Problem& problem, const TensorSpec& output)
      : problem_(problem), output_(output) {
    repeats_.copies.assign(element_count(output.shape) / output.row_width(), 1);
  }

  void add_keys(const std::string& input) {
    const std::vector<double> copies = copies_by_query(problem_, problem_.input_spec(input));
    if (output_.name != "out") {
      add_everywhere(input, copies.empty() ? 1 : std::ranges::max(copies));
      return;
    }
    for (size_t row = 0; row < copies.size(); ++row) {
      add(input, row, copies[row]);
    }
  }

  // Equal queries meet in no sum, but each weighs on the overall grade with the same errors.
  void add_queries() {
    const Tensor& q = problem_.input("q");
    size_t row = 0;
    for (int64_t head = 0; head < q.dim(0) * q.dim(1); ++head) {
      const auto firsts = first_equal_rows(head_of(q, head));
      std::vector<double> sizes(firsts.size());
      for (const int64_t first : firsts) {
        ++sizes[first];
      }
      for (const int64_t first : firsts) {
        add("q", row++, sizes[first]);
      }
    }
  }

  void add_everywhere(const std::string& input, double copies) {
    for (size_t row = 0; row < repeats_.copies.size(); ++row) {
      add(input, row, copies);
    }
  }

  std::optional<Repeats> found() const {
    return most_ > 1 ? std::optional(repeats_) : std::nullopt;
  }

 private:
  void add(const std::string& input, size_t row, double copies) {
    repeats_.copies[row] = std::max(repeats_.copies[row], copies);
    if (copies > most_) {
      most_ = copies;
      repeats_.input = input;
    }
  }

  const Problem& problem_;
  const TensorSpec& output_;
  Repeats repeats_;
  double most_ = 1;
};

}  // namespace

bool rounds_stored_inputs(const Precision& precision) {
  return precision[Role::operand].unit > format_of(precision.storage).unit ||
         !precision.quantization.k.empty() || !precision.quantization.v.empty();
}

std::vector<bool> repeated_queries(const Problem& problem) {
  std::vector<bool> repeated;
  const Tensor* q = problem.find("q");
  for (int64_t head = 0; q != nullptr && q->size() > 0 && head < q->dim(0) * q->dim(1); ++head) {
    const auto firsts = first_equal_rows(head_of(*q, head));
    for (int64_t row = 0; row < std::ssize(firsts); ++row) {
      repeated.push_back(firsts[row] != row);
    }
  }
  return repeated;
}

std::optional<Repeats> find_repeats(const Problem& problem, const TensorSpec& output,
                                    const Precision& precision) {
  RepeatFinder finder(problem, output);
  for (const TensorSpec& spec : problem.input_specs) {
    const bool is_data = spec.role == TensorRole::activation && !spec.broadcasts;
    const bool is_matrix = spec.role == TensorRole::weight && spec.shape.size() >= 2;
    // Equal values meet other weights, so they round alike only if they are rounded themselves.
    const bool is_harmless =
        spec.name == "v" || (spec.name == kGradOut && !is_gradient(output.name));
    if (spec.name == "k" || (spec.name == "v" && rounds_stored_inputs(precision))) {
      finder.add_keys(spec.name);
    }
    if (spec.name == "q" && output.name == "out") {
      finder.add_queries();
    } else if ((is_data || is_matrix) && !is_harmless && spec.name != "k") {
      finder.add_everywhere(spec.name, copies_if_degenerate(problem.input(spec.name)));
    }
  }
  return finder.found();
}

void discount(const Repeats& repeats, ScoredOutput& scored) {
  SquareSum all;
  double lean_share = 0;
  for (size_t row = 0; row < scored.rows.size(); ++row) {
    scored.rows[row].sum /= repeats.copies[row];
    all.add(scored.rows[row]);
    lean_share += static_cast<double>(scored.rows[row].count) * std::sqrt(repeats.copies[row]);
  }
  const double most = std::ranges::max(repeats.copies);
  for (SquareSum& channel : scored.channels) {
    channel.sum /= most;
  }
  scored.score.grade = std::sqrt(all.mean());
  scored.score.bias_limit *= lean_share / static_cast<double>(all.count);
}

}  // namespace attncheck
