#include "core/presentations/paged_cache.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/hash.h"
#include "core/key_selection.h"
#include "core/presentations/page_pools.h"
#include "core/stored/descales.h"
#include "core/stored/names.h"
#include "core/stored/stored.h"

namespace attncheck {
namespace {

const Tensor& four_axes(const Case& given, const char* name, const char* axes) {
  if (!given.inputs.contains(name)) {
    refuse("tensor '{}' is missing", name);
  }
  const Tensor& tensor = given.inputs.at(name);
  if (tensor.rank() != 4) {
    refuse("tensor '{}': expected shape {}, found {}", name, axes, to_string(tensor.shape()));
  }
  return tensor;
}

void require_pools(const Case& given) {
  const Tensor& q = four_axes(given, "q", "[B,Hq,Lq,D]");
  const Tensor& k = four_axes(given, "k", "[P,Hkv,S,D]");
  const Tensor& v = four_axes(given, given.params.is_set(kValueDim) ? "k" : "v", "[P,Hkv,S,Dv]");
  // The schema compares the widths of tensors that hold blocks, once they are decoded.
  const bool has_blocks = q.dtype() == DType::u8 || k.dtype() == DType::u8;
  if ((k.dim(3) != q.dim(3) && !has_blocks) || k.dim(2) == 0) {
    refuse("tensor 'k': expected a pool [P,Hkv,S,D={}] with S at least 1, found {}", q.dim(3),
           to_string(k.shape()));
  }
  if (!std::equal(k.shape().begin(), k.shape().end() - 1, v.shape().begin())) {
    refuse("tensor 'v': expected a pool [P={},Hkv={},S={},Dv], found {}", k.dim(0), k.dim(1),
           k.dim(2), to_string(v.shape()));
  }
  if (given.inputs.contains(kGradOut)) {
    refuse("a paged cache has no gradients, so it takes no 'grad_out'");
  }
  if (given.inputs.contains("cu_seqlens_k")) {
    refuse("a paged cache takes no 'cu_seqlens_k'. Give its differences as 'kv_len'");
  }
}

void require_sequences(const Case& given, const PageTable& table) {
  const bool packed = given.inputs.contains("cu_seqlens");
  const int64_t sequences =
      packed ? given.inputs.at("cu_seqlens").size() - 1 : given.inputs.at("q").dim(0);
  if (table.sequences() != sequences) {
    refuse("the page table has {} sequences, but {} has {}", table.sequences(),
           packed ? "cu_seqlens" : "the batch of q", sequences);
  }
}

// A mask, a bias or a dropout pattern may cover more keys than the longest sequence has.
int64_t padded_length(const Case& given, const PageTable& table) {
  int64_t keys = table.lengths.empty() ? 0 : std::ranges::max(table.lengths);
  for (const char* name : {"mask", "bias", "keep"}) {
    const auto found = given.inputs.find(name);
    if (found != given.inputs.end() && found->second.rank() > 0 && found->second.dim(-1) > 1) {
      keys = std::max(keys, found->second.dim(-1));
    }
  }
  const auto blocks = given.inputs.find("block_mask");
  if (blocks != given.inputs.end() && blocks->second.rank() > 0 && blocks->second.dim(-1) > 1) {
    // As far as the table reaches. A wider one then has the wrong shape.
    const int64_t before_last = blocks->second.dim(-1) - 1;
    const int64_t size = block_shape_in(given.params).keys;
    const auto rows = given.inputs.find(kBlockTable);
    const int64_t pages =
        rows != given.inputs.end() ? rows->second.dim(-1) : pages_for(keys, table.page_size);
    if (before_last <= (pages * table.page_size - 1) / size) {
      keys = std::max(keys, before_last * size + 1);
    }
  }
  return keys;
}

Tensor index_tensor(const Shape& integers) {
  const std::vector<double> values(integers.begin(), integers.end());
  return Tensor::from_values(DType::i64, {std::ssize(values)}, values);
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data() == b.data() && a.shape() == b.shape() && a.strides() == b.strides();
}

// With its scales.
bool is_as_read(const Problem& plain, const std::string& input) {
  const TensorMap& as_read = plain.example->plain_inputs;
  const Names names = {input, descale_of(input), block_scales_of(input)};
  return std::ranges::all_of(names, [&](const std::string& name) {
    return plain.inputs.contains(name) == as_read.contains(name) &&
           (!as_read.contains(name) || is_same_view(plain.input(name), as_read.at(name)));
  });
}

// Of its first row, so that other keys get other pages.
uint64_t seed_from(const Tensor& keys) {
  const Tensor row = keys.size() == 0 ? keys : keys.select(0, 0).select(0, 0).select(0, 0).clone();
  return mix(0, std::string_view(reinterpret_cast<const char*>(row.data()), row.byte_count()));
}

class PagedCache final : public Presentation {
 public:
  const std::vector<Spelling>& spellings() const override { return spellings_; }
  const Names& replaces() const override { return replaces_; }
  const Names& dims() const override { return dims_; }

  Case read(const Case& given) const override {
    require_pools(given);
    const PageTable table = read_page_table(given.inputs);
    require_sequences(given, table);
    Case plain{.variant = given.variant,
               .params = given.params,
               .inputs = given.inputs,
               .output_types = given.output_types};
    for (const std::string& name : spellings_[given.inputs.contains(kBlockTable) ? 0 : 1]) {
      plain.inputs.erase(name);
    }
    plain.inputs.erase("kv_len");
    const bool packed = given.inputs.contains("cu_seqlens");
    Shape offsets = {0};
    std::partial_sum(table.lengths.begin(), table.lengths.end(), std::back_inserter(offsets));
    const int64_t keys = packed ? offsets.back() : padded_length(given, table);
    if (packed) {
      plain.inputs["cu_seqlens_k"] = index_tensor(offsets);
    } else if (std::ranges::count(table.lengths, keys) < table.sequences()) {
      plain.inputs["kv_len"] = index_tensor(table.lengths);
    }
    for (const std::string& name : tensors_by_key(given.inputs)) {
      if (name.ends_with("_descale") && !DescaleShape(given.params).follows_rows()) {
        continue;
      }
      const Tensor& pool = given.inputs.at(name);
      const Shape shape = {packed ? 1 : table.sequences(), pool.dim(1), keys, pool.dim(3)};
      const Tensor& gathered = plain.inputs[name] = Tensor::zeros(pool.dtype(), shape);
      gather_pages(pool, table, keys_by_sequence(gathered, table.lengths, packed));
    }
    return plain;
  }

  Problem describe(const Case& given, const Problem& plain) const override {
    Problem paged = has_stored_form(plain) ? with_stored_inputs(plain, given.inputs) : plain;
    paged.example = nullptr;
    paged.is_presented = true;
    for (const std::string& name : replaces_) {
      if (paged.inputs.erase(name) > 0) {
        std::erase_if(paged.input_specs, [&](const TensorSpec& spec) { return spec.name == name; });
        paged.absent.push_back(name);
      }
    }
    const std::string sequences = plain.dims.contains("N") ? "N" : "B";
    for (const std::string& name : tensors_by_key(paged.inputs)) {
      if (paged.input_spec(name).role != TensorRole::scale) {
        const std::string channels = paged.input_spec(name).axes.back();
        put(paged, name, given.inputs.at(name), {"P", "Hkv", "S", channels});
      }
    }
    const auto put_integers = [&](const std::string& name, const Names& axes) {
      put(paged, name, as_int32(given.inputs.at(name)), axes);
    };
    if (given.inputs.contains("cu_seqlens")) {
      put_integers("cu_seqlens", {"N+1"});
    }
    if (given.inputs.contains(kBlockTable)) {
      put_integers(kBlockTable, {sequences, "M"});
      put_integers("kv_len", {sequences});
    } else {
      put_integers(kKvIndptr, {sequences + "+1"});
      put_integers("kv_indices", {"entries"});
      put_integers("kv_last_page_len", {sequences});
    }
    return paged;
  }

  Problem present(const Problem& plain, const Spelling& spelling) const override {
    const Problem& example = plain.example->presented;
    Paging paging = paging_of(plain);
    paging.csr = spelling[0] == kKvIndptr;
    const PageTable table = read_page_table(example.inputs);
    const bool keeps_keys = is_as_read(plain, "k");
    const bool keeps_values = is_as_read(plain, "v");
    // New contents throughout get a new table, as a new request does.
    const bool keeps_table = keeps_keys && keeps_values
                                 ? key_counts(plain.inputs) == table.lengths
                                 : (keeps_keys || keeps_values) && can_hold(table, plain);
    if (!keeps_table || example.input("k").byte_count() > kLargestCopiedPool) {
      return describe(paged_case(plain, paging), plain);
    }
    const bool keeps_codes = !has_stored_form(plain) || is_as_read(plain, "q");
    const bool is_example =
        keeps_keys && keeps_values && keeps_codes && spelling == plain.example->spelling;
    if (!is_example) {
      return describe(paged_case(plain, paging, table), plain);
    }
    Case given = example.to_case();
    given.inputs.erase("cu_seqlens");
    if (const Tensor* offsets = plain.find("cu_seqlens")) {
      given.inputs["cu_seqlens"] = *offsets;
    }
    return describe(given, plain);
  }

 private:
  static void put(Problem& paged, const std::string& name, const Tensor& tensor,
                  const Names& axes) {
    auto spec = std::ranges::find(paged.input_specs, name, &TensorSpec::name);
    if (spec == paged.input_specs.end()) {
      spec = paged.input_specs.insert(spec, {name, TensorRole::index});
      spec->optional = true;
      std::erase(paged.absent, name);
    }
    spec->axes = axes;
    spec->shape = tensor.shape();
    spec->dtype = tensor.dtype();
    paged.inputs[name] = tensor;
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      paged.dims[axes[axis]] = tensor.dim(axis);
    }
  }

  std::vector<Spelling> spellings_ = {{kBlockTable, "kv_len"},
                                      {kKvIndptr, "kv_indices", "kv_last_page_len"}};
  Names replaces_ = {"kv_len", "cu_seqlens_k"};
  Names dims_ = {"P", "S", "M"};
};

}  // namespace

const Presentation& paged_cache() {
  static const PagedCache kPagedCache;
  return kPagedCache;
}

Paging paging_of(const Problem& plain) {
  const Problem& example = plain.example->presented;
  const bool is_huge = example.input("k").byte_count() > kLargestCopiedPool;
  return {.page_size = example.dim("S"),
          .pages = is_huge ? 1 : std::max<int64_t>(example.dim("P"), 1),
          .width = example.dims.contains("M") ? example.dim("M") : 1,
          .csr = example.find(kKvIndptr) != nullptr,
          .seed = seed_from(plain.input("k"))};
}

}  // namespace attncheck
