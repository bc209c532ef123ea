#include "optimized/common/sequences.h"

namespace attncheck {
namespace {

std::vector<int64_t> integers_in(const Tensor& tensor) {
  const std::vector<double> values = tensor.values();
  return {values.begin(), values.end()};
}

std::vector<SoftmaxSequence> cut_at(const Tensor& cu_seqlens) {
  const std::vector<int64_t> starts = integers_in(cu_seqlens);
  std::vector<SoftmaxSequence> sequences;
  for (size_t n = 0; n + 1 < starts.size(); ++n) {
    sequences.push_back({.first_query = starts[n], .queries = starts[n + 1] - starts[n]});
  }
  return sequences;
}

void set_key_counts(const Tensor& kv_len, std::vector<SoftmaxSequence>& sequences) {
  const std::vector<int64_t> counts = integers_in(kv_len);
  for (size_t n = 0; n < sequences.size(); ++n) {
    sequences[n].keys = counts[n];
  }
}

void follow_block_table(const Problem& problem, std::vector<SoftmaxSequence>& sequences) {
  const Tensor& table = problem.input("block_table");
  const int64_t slots = problem.dim("S");
  for (int64_t n = 0; n < std::ssize(sequences); ++n) {
    const int64_t used = (sequences[n].keys + slots - 1) / slots;
    sequences[n].pages = integers_in(table.select(0, n).slice(0, 0, used));
  }
}

void follow_index_lists(const Problem& problem, std::vector<SoftmaxSequence>& sequences) {
  const std::vector<int64_t> starts = integers_in(problem.input("kv_indptr"));
  const std::vector<int64_t> last_lengths = integers_in(problem.input("kv_last_page_len"));
  for (size_t n = 0; n < sequences.size(); ++n) {
    const int64_t used = starts[n + 1] - starts[n];
    sequences[n].pages =
        integers_in(problem.input("kv_indices").slice(0, starts[n], starts[n + 1]));
    sequences[n].keys = used == 0 ? 0 : (used - 1) * problem.dim("S") + last_lengths[n];
  }
}

}  // namespace

bool reads_pages(const Problem& problem) {
  return problem.find("block_table") != nullptr || problem.find("kv_indptr") != nullptr;
}

std::vector<SoftmaxSequence> softmax_sequences(const Problem& problem) {
  const Tensor* cu_seqlens = problem.find("cu_seqlens");
  std::vector<SoftmaxSequence> sequences =
      cu_seqlens != nullptr ? cut_at(*cu_seqlens)
                            : whole_items(problem.dim("B"), problem.dim("Lq"), problem.dim("Lk"));
  if (const Tensor* kv_len = problem.find("kv_len")) {
    set_key_counts(*kv_len, sequences);
  }
  if (problem.find("block_table") != nullptr) {
    follow_block_table(problem, sequences);
  } else if (problem.find("kv_indptr") != nullptr) {
    follow_index_lists(problem, sequences);
  }
  return sequences;
}

std::vector<SoftmaxSequence> whole_items(int64_t batch, int64_t queries, int64_t keys) {
  std::vector<SoftmaxSequence> sequences;
  sequences.reserve(batch);
  for (int64_t item = 0; item < batch; ++item) {
    sequences.push_back({.item = item, .queries = queries, .keys = keys});
  }
  return sequences;
}

}  // namespace attncheck
