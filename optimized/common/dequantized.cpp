#include "optimized/common/dequantized.h"

#include <algorithm>
#include <numeric>

#include "optimized/common/sequences.h"
#include "optimized/common/stored_rows.h"

namespace attncheck {
namespace {

// The first token of each sequence, and the end of the last.
std::vector<double> token_offsets(const Problem& problem, const std::string& name) {
  const Tensor* keys = name == "q" ? nullptr : problem.find("cu_seqlens_k");
  const Tensor* offsets = keys != nullptr ? keys : problem.find("cu_seqlens");
  return offsets != nullptr ? offsets->values() : std::vector<double>();
}

Tensor all_rows(const Problem& problem, const std::string& name, DType dtype) {
  const StoredRowReader reader(problem, name);
  const Shape& shape = problem.input(name).shape();
  const std::vector<double> offsets = token_offsets(problem, name);
  std::vector<double> values(shape[0] * shape[1] * shape[2] * reader.channels());
  double* row = values.data();
  for (int64_t item = 0; item < shape[0]; ++item) {
    for (int64_t head = 0; head < shape[1]; ++head) {
      for (int64_t token = 0; token < shape[2]; ++token, row += reader.channels()) {
        const auto next = std::ranges::upper_bound(offsets, static_cast<double>(token));
        reader.read(offsets.empty() ? item : next - offsets.begin() - 1, item, head, token, row);
      }
    }
  }
  return Tensor::from_values(dtype, {shape[0], shape[1], shape[2], reader.channels()}, values);
}

// Each sequence's pages in turn, even those that it shares, since it may have a descale of its own.
Tensor pages_in_use(const Problem& problem, const std::string& name, DType dtype,
                    const std::vector<SoftmaxSequence>& sequences) {
  const StoredRowReader reader(problem, name);
  const int64_t heads = problem.dim("Hkv");
  const int64_t slots = problem.dim("S");
  const int64_t page_elements = heads * slots * reader.channels();
  std::vector<double> values;
  for (int64_t n = 0; n < std::ssize(sequences); ++n) {
    const size_t start = values.size();
    values.resize(start + sequences[n].pages.size() * page_elements);
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t key = 0; key < sequences[n].keys; ++key) {
        const int64_t row = (key / slots * heads + head) * slots + key % slots;
        reader.read(n, sequences[n].pages[key / slots], head, key % slots,
                    &values[start + row * reader.channels()]);
      }
    }
  }
  const int64_t pages = std::ssize(values) / page_elements;
  return Tensor::from_values(dtype, {pages, heads, slots, reader.channels()}, values);
}

void number_pages_in_turn(const std::vector<SoftmaxSequence>& sequences, Problem& paged) {
  size_t width = 1;
  for (const SoftmaxSequence& sequence : sequences) {
    width = std::max(width, sequence.pages.size());
  }
  std::vector<double> table(sequences.size() * width);
  std::vector<double> lengths;
  int64_t pages = 0;
  for (const SoftmaxSequence& sequence : sequences) {
    const auto row = table.begin() + std::ssize(lengths) * static_cast<int64_t>(width);
    std::iota(row, row + std::ssize(sequence.pages), static_cast<double>(pages));
    pages += std::ssize(sequence.pages);
    lengths.push_back(static_cast<double>(sequence.keys));
  }
  const Shape shape = {std::ssize(sequences), static_cast<int64_t>(width)};
  std::erase_if(paged.inputs, [](const auto& input) { return input.first.starts_with("kv_"); });
  paged.inputs["block_table"] = Tensor::from_values(DType::i32, shape, table);
  paged.inputs["kv_len"] = Tensor::from_values(DType::i32, {shape[0]}, lengths);
  paged.dims["P"] = pages;
  paged.dims["M"] = shape[1];
}

bool is_read_in_place(const Problem& stored, const std::string& name) {
  const Tensor* tensor = stored.find(name);
  if (tensor == nullptr) {
    return true;
  }
  const DType type = stored.stored_type(name);
  if (is_float(type)) {
    return type != DType::f64 && stored.find(name + "_descale") == nullptr;
  }
  // DescaleLayout counts in 32 bits.
  return (type == DType::e4m3 || type == DType::q8_0) && tensor->strides()[3] == 1 &&
         std::ranges::max(tensor->shape()) < UINT32_MAX;
}

bool has_caches_to_read_in_place(const Problem& stored) {
  const bool is_packed = stored.find("cu_seqlens") != nullptr && !reads_pages(stored);
  return !is_packed && is_read_in_place(stored, "k") && is_read_in_place(stored, "v");
}

Problem with_floating_queries(Problem stored) {
  if (stored.given.is_set("q_type")) {
    stored.inputs["q"] = all_rows(stored, "q", accumulator_type(stored.storage));
    stored.inputs.erase("q_descale");
    stored.inputs.erase("q_block_scales");
    stored.given = stored.given.without("q_type");
  }
  return stored;
}

}  // namespace

Problem dequantized(const Problem& stored) {
  const DType dtype = accumulator_type(stored.storage);
  const bool is_paged = reads_pages(stored);
  const auto sequences = is_paged ? softmax_sequences(stored) : std::vector<SoftmaxSequence>();
  Problem plain = stored;
  for (const std::string name : {"q", "k", "v"}) {
    if (stored.find(name) == nullptr) {
      plain.inputs[name] = plain.input("k").slice(3, 0, stored.params.integer("value_dim"));
    } else if (is_paged && name != "q") {
      plain.inputs[name] = pages_in_use(stored, name, dtype, sequences);
    } else {
      plain.inputs[name] = all_rows(stored, name, dtype);
    }
    plain.inputs.erase(name + "_descale");
    plain.inputs.erase(name + "_block_scales");
    plain.given = plain.given.without(name + "_type");
  }
  plain.given = plain.given.without("value_dim");
  plain.is_stored = false;
  if (is_paged) {
    number_pages_in_turn(sequences, plain);
    return plain;
  }
  return validate(plain.to_case());
}

Kernel dequantizing(Kernel kernel) {
  return [inner = std::move(kernel)](const Problem& problem, const TensorMap& outputs) {
    if (problem.is_stored) {
      inner(dequantized(problem), outputs);
    } else {
      inner(problem, outputs);
    }
  };
}

Kernel dequantizing_all_but_caches(Kernel kernel) {
  return [inner = std::move(kernel)](const Problem& problem, const TensorMap& outputs) {
    if (!problem.is_stored) {
      inner(problem, outputs);
    } else if (has_caches_to_read_in_place(problem)) {
      inner(with_floating_queries(problem), outputs);
    } else {
      inner(dequantized(problem), outputs);
    }
  };
}

}  // namespace attncheck
