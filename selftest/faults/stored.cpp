#include "selftest/faults/stored.h"

#include <algorithm>
#include <numeric>

#include "selftest/faults/kernels.h"
#include "selftest/faults/stored_codes.h"

namespace attncheck::faults {
namespace {

// Where a sequence's rows lie in the plain tensor.
struct RowSpan {
  int64_t item;
  int64_t first;
  int64_t count;
};

class Dequantizer {
 public:
  Dequantizer(const Problem& problem, Dequantizing how) : problem_(problem), how_(how) {}

  Problem plain() const {
    Case plain{"softmax", problem_.given, problem_.inputs};
    std::erase_if(plain.inputs, [](const auto& input) {
      return input.first.ends_with("_descale") || input.first.ends_with("_block_scales");
    });
    for (const std::string name : {"q", "k", "v"}) {
      plain.inputs[name] = problem_.find(name) != nullptr ? load(name, how_.misread) : Tensor();
      plain.params = plain.params.without(name + "_type");
    }
    if (problem_.find("v") == nullptr) {
      split_latent(plain);
    }
    if (plain.inputs.erase("block_table") > 0 && is_packed()) {
      std::vector<double> offsets = {0};
      const std::vector<double> lengths = problem_.input("kv_len").values();
      std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
      plain.inputs["cu_seqlens_k"] =
          Tensor::from_values(DType::i64, {std::ssize(offsets)}, offsets);
      plain.inputs.erase("kv_len");
    }
    return validate(plain);
  }

 private:
  bool is_packed() const { return problem_.find("cu_seqlens") != nullptr; }

  std::vector<RowSpan> spans_of(const std::string& name) const {
    std::vector<RowSpan> spans;
    if (how_.paged && name != "q") {
      int64_t first = 0;
      for (const double length : problem_.input("kv_len").values()) {
        spans.push_back({is_packed() ? 0 : std::ssize(spans), first, static_cast<int64_t>(length)});
        first += is_packed() ? spans.back().count : 0;
      }
      return spans;
    }
    if (!is_packed()) {
      for (int64_t item = 0; item < problem_.dim("B"); ++item) {
        spans.push_back({item, 0, problem_.input(name).dim(2)});
      }
      return spans;
    }
    const bool has_own = name != "q" && problem_.find("cu_seqlens_k") != nullptr;
    const auto starts = problem_.input(has_own ? "cu_seqlens_k" : "cu_seqlens").values();
    for (size_t n = 1; n < starts.size(); ++n) {
      spans.push_back({0, static_cast<int64_t>(starts[n - 1]),
                       static_cast<int64_t>(starts[n] - starts[n - 1])});
    }
    return spans;
  }

  Tensor load(const std::string& name, Misread misread) const {
    const StoredCodes codes(problem_, name, misread);
    const Shape shape = {problem_.dim("B"), problem_.input(name).dim(1),
                         problem_.dim(name == "q" ? "Lq" : "Lk"), codes.channels()};
    const bool is_pool = how_.paged && name != "q";
    const int64_t slots = is_pool ? problem_.dim("S") : 1;
    const std::vector<RowSpan> spans = spans_of(name);
    const Tensor rows = Tensor::zeros(DType::f32, shape);
    auto* values = reinterpret_cast<float*>(rows.data());
    for (int64_t n = 0; n < std::ssize(spans); ++n) {
      const auto [item, first, count] = spans[n];
      const auto pages =
          is_pool ? problem_.input("block_table").select(0, n).values() : std::vector<double>();
      for (int64_t head = 0; head < shape[1]; ++head) {
        for (int64_t j = 0; j < count; ++j) {
          const StoredRow at = is_pool ? StoredRow{n, static_cast<int64_t>(pages[j / slots]), head,
                                                   j % slots, j / slots}
                                       : StoredRow{n, item, head, first + j};
          codes.read(at, values + ((item * shape[1] + head) * shape[2] + first + j) * shape[3]);
        }
      }
    }
    return how_.narrows ? rows.cast(problem_.storage) : rows;
  }

  void split_latent(Case& plain) const {
    const int64_t width = problem_.dim("Dv");
    const int64_t channels = problem_.dim("D");
    const auto has = [&](Misread misread) { return how_.misread == misread; };
    Tensor keys = plain.inputs.at("k");
    if (has(Misread::latent_values_without_descale)) {
      Problem without = problem_;
      without.inputs.erase("k_descale");
      keys = Dequantizer(without, how_).load("k", Misread::none);
    }
    const int64_t first = has(Misread::values_from_last_channels) ? channels - width : 0;
    const Tensor values = plain.inputs["v"] = keys.slice(3, first, first + width).clone();
    if (has(Misread::values_cut_at_256) && width > 256) {
      values.slice(3, 256, width).fill(0);
    }
    if (has(Misread::scores_without_last_channels)) {
      plain.inputs.at("q").slice(3, width, channels).fill(0);
    }
    plain.params = plain.params.without("value_dim");
    if (has(Misread::scale_from_value_dim) && !plain.params.is_set("scale")) {
      plain.params = plain.params.with_real("scale", 1 / std::sqrt(width));
    }
  }

  const Problem& problem_;
  Dequantizing how_;
};

}  // namespace

ImplementationPtr dequantizing_kernel(Traits traits, Dequantizing how, const Quirks& quirks) {
  const Kernel kernel = [=](const Problem& problem, const TensorMap& outputs) {
    if (problem.storage == DType::f64) {
      throw Unsupported("it computes in f32");
    }
    if (how.paged && problem.find("block_table") == nullptr) {
      throw Unsupported("it takes only a paged cache");
    }
    const Problem plain = Dequantizer(problem, how).plain();
    Quirks typed = quirks;
    typed.storage = problem.storage;
    if (plain.find("cu_seqlens") != nullptr) {
      run_packed(run_softmax, plain, outputs, typed);
    } else {
      run_softmax(plain, outputs, typed);
    }
  };
  traits.takes_stored_types = true;
  traits.asks_for = {"k_type", "value_dim"};
  if (how.paged) {
    traits.asks_for.emplace_back("block_table");
  }
  return make_implementation(std::move(traits), {{"softmax", kernel}});
}

}  // namespace attncheck::faults
