#include "selftest/faults/quantizing.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "selftest/faults/kernels.h"
#include "selftest/faults/softmax_head.h"

namespace attncheck::faults::quantizing {
namespace {

// Both are far smaller than one rounding to fp8.
constexpr float kDescaleSlip = 0.02F;
constexpr int64_t kLongRow = 4096;
constexpr int64_t kDroppedKey = 2777;

float binade_of(float x) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(x) & 0x7f800000U);
}

// Hopper aligns 32 products and the sum to the largest of them, cuts each to 13 fraction bits, adds
// them, and cuts the result again.
void add_short_step(std::span<float> sum, std::span<const Term> terms) {
  constexpr size_t kLanes = 64;
  constexpr uint32_t kThirteenBits = 0xfffffc00;
  for (size_t first = 0; first < sum.size(); first += kLanes) {
    const size_t lanes = std::min(kLanes, sum.size() - first);
    std::array<float, kLanes> per_step;
    std::array<float, kLanes> plain;
    std::array<int32_t, kLanes> steps;
    for (size_t c = 0; c < lanes; ++c) {
      plain[c] = sum[first + c];
      per_step[c] = std::max(std::abs(plain[c]), 0x1p-100F);
    }
    for (const Term term : terms) {
      for (size_t c = 0; c < lanes; ++c) {
        const float product = term.weight * term.row[first + c];
        plain[c] += product;
        per_step[c] = std::max(per_step[c], std::abs(product));
      }
    }
    if (!std::isfinite(std::accumulate(plain.begin(), plain.begin() + lanes, 0.0F))) {
      std::copy_n(plain.begin(), lanes, &sum[first]);
      continue;
    }
    for (size_t c = 0; c < lanes; ++c) {
      per_step[c] = 0x1p13F / binade_of(per_step[c]);
      steps[c] = static_cast<int32_t>(sum[first + c] * per_step[c]);
    }
    for (const Term term : terms) {
      for (size_t c = 0; c < lanes; ++c) {
        steps[c] += static_cast<int32_t>(term.weight * term.row[first + c] * per_step[c]);
      }
    }
    for (size_t c = 0; c < lanes; ++c) {
      const float exact = static_cast<float>(steps[c]) / per_step[c];
      sum[first + c] = std::bit_cast<float>(std::bit_cast<uint32_t>(exact) & kThirteenBits);
    }
  }
}

void add_fp8_terms(std::span<float> sum, std::span<const Term> terms, Fp8Sums sums) {
  const auto in_runs = [](std::span<const Term> all, size_t length, const auto& add) {
    for (size_t first = 0; first < all.size(); first += length) {
      add(all.subspan(first, std::min(length, all.size() - first)));
    }
  };
  if (sums == Fp8Sums::f32) {
    add_terms(sum, terms, {});
  } else if (sums == Fp8Sums::unflushed) {
    in_runs(terms, 32, [&](auto step) { add_short_step(sum, step); });
  } else {
    in_runs(terms, 128, [&](auto run) {
      std::vector<float> part(sum.size());
      add_fp8_terms(part, run, Fp8Sums::unflushed);
      std::ranges::transform(sum, part, sum.begin(), std::plus());
    });
  }
}

// What is found before a packed call is cut into its sequences.
struct WholeCall {
  WholeCall(const Problem& problem, const Scheme& scheme) {
    const Matrix keys(problem.input("k"));
    const int64_t length = problem.dim("Lk");
    means = Matrix(problem.dim("B") * problem.dim("Hkv"), keys.cols);
    for (int64_t head = 0; head < means.rows && scheme.smooths_keys; ++head) {
      std::vector<double> sums(keys.cols);
      for (int64_t key = head * length; key < (head + 1) * length; ++key) {
        std::ranges::transform(sums, keys.row(key), sums.begin(), [](double sum, float x) {
          return std::isfinite(x) ? sum + x : sum;
        });
      }
      std::ranges::transform(sums, means.row(head).begin(), [&](double sum) {
        return static_cast<float>(round_to(problem.storage, sum / std::max<int64_t>(length, 1)));
      });
    }
    for (const char* input : {"q", "k", "v"}) {
      for (const float x : problem.input(input).values<float>()) {
        largest[input] = std::isfinite(x) ? std::max(largest[input], std::abs(x)) : largest[input];
      }
      largest.try_emplace(input, 0);
    }
  }

  Matrix means;  // a row for each batch item and key head
  std::map<std::string, float> largest;
};

struct CodedHead {
  CodedMatrix q;
  CodedMatrix k;  // with its codes transposed
  CodedMatrix v;
  std::vector<float> shifts;  // q·mean, for each query
  Fp8Sums score_sums = Fp8Sums::f32;
};

class QuantizedRow {
 public:
  // `blank` is the head without channels, whose scores are what is added to them.
  QuantizedRow(const SoftmaxHead& blank, const CodedHead& head, const Scheme& scheme, int64_t row)
      : blank_(blank), head_(head), scheme_(scheme), row_(row), sum_(head.v.codes.cols) {}

  // Returns lse.
  float run(std::span<float> out) {
    if (scheme_.normalizes_weights) {
      walk(/*adds_values=*/false);
      const float lse = log_total();
      divisor_ = std::exchange(total_, 0);
      walk(/*adds_values=*/true);
      write(out, std::isfinite(blank_.sink) ? std::exp(maximum_ - lse) * divisor_ : 1);
      return lse;
    }
    walk(/*adds_values=*/true);
    const float top = std::max(maximum_, blank_.sink);
    const float kept = std::exp(maximum_ - top);
    write(out, kept / (kept * total_ + std::exp(blank_.sink - top)));
    return log_total();
  }

 private:
  struct Scored {
    int64_t key;
    float score;
  };

  float log_total() const {
    const float top = std::max(maximum_, blank_.sink);
    if (top == -INFINITY) {
      return top;
    }
    const float left_in = scheme_.slip == Slip::prescale_left_in_lse ? scheme_.prescale : 1;
    return top +
           std::log(left_in * total_ * std::exp(maximum_ - top) + std::exp(blank_.sink - top));
  }

  void write(std::span<float> out, float factor) const {
    for (size_t c = 0; c < out.size() && maximum_ != -INFINITY; ++c) {
      const float scale = head_.v.row_scales[0] * head_.v.channel_scales[c];
      out[c] = sum_[c] * (factor / scheme_.prescale) * scale;
    }
  }

  void walk(bool adds_values) {
    const Quirks plain;
    RowScores offsets(blank_, row_, plain);
    const KeyRange band = offsets.visited();
    const int64_t first = band.begin / scheme_.tile_keys;
    const int64_t end = band.end > band.begin ? (band.end - 1) / scheme_.tile_keys + 1 : first;
    for (int64_t turn = first; turn < end; ++turn) {
      const int64_t start =
          (scheme_.reversed_tiles ? first + end - 1 - turn : turn) * scheme_.tile_keys;
      const KeyRange tile = {std::max(start, band.begin),
                             std::min(start + scheme_.tile_keys, band.end)};
      add_tile(score(tile, offsets.score(tile)), adds_values);
    }
  }

  bool drops(int64_t key) const {
    const int64_t dropped = scheme_.slip == Slip::key_dropped        ? kDroppedKey
                            : scheme_.slip == Slip::last_key_dropped ? blank_.key_count - 1
                                                                     : -1;
    return key == dropped && blank_.key_count >= kLongRow;
  }

  std::vector<Scored> score(KeyRange tile, std::span<const ScoredKey> visible) const {
    std::vector<float> dots(tile.end - tile.begin);
    std::vector<Term> terms(head_.q.codes.cols);
    for (int64_t c = 0; c < std::ssize(terms); ++c) {
      terms[c] = {head_.q.codes.at(row_, c), &head_.k.codes.row(c)[tile.begin]};
    }
    add_fp8_terms(dots, terms, head_.score_sums);
    const auto capped = [cap = blank_.softcap](float x) {
      return cap > 0 ? cap * std::tanh(x / cap) : x;
    };
    std::vector<Scored> scored;
    for (const ScoredKey& offset : visible) {
      // The blank head's values have one channel.
      const int64_t key = offset.value - blank_.v->values.data();
      const float descale = head_.q.row_scales[row_] * head_.k.row_scales[key];
      const float dot = dots[key - tile.begin];
      const float score = scheme_.slip == Slip::descale_after_softcap
                              ? capped(dot * blank_.scale) * descale
                              : capped((dot * descale + head_.shifts[row_]) * blank_.scale);
      if (!drops(key)) {
        scored.push_back({key, score + offset.score});
      }
    }
    return scored;
  }

  void add_tile(const std::vector<Scored>& scored, bool adds_values) {
    if (scored.empty()) {
      return;
    }
    const float top = std::ranges::max(scored, {}, &Scored::score).score;
    if (!(top <= maximum_)) {
      const float factor = std::exp(maximum_ - top);
      maximum_ = top;
      total_ *= factor;
      std::ranges::transform(sum_, sum_.begin(), [=](float x) { return x * factor; });
    }
    std::vector<Term> terms;
    for (const auto& [key, score] : scored) {
      const float weight = std::exp(score - maximum_);
      const float code = to_code(scheme_.weights, weight / divisor_ * scheme_.prescale,
                                 scheme_.slip == Slip::weights_truncated);
      total_ += scheme_.sums_rounded_weights ? code / scheme_.prescale : weight;
      terms.push_back({code, head_.v.codes.row(key).data()});
    }
    if (adds_values) {
      add_fp8_terms(sum_, terms, scheme_.sums);
    }
  }

  const SoftmaxHead& blank_;
  const CodedHead& head_;
  const Scheme& scheme_;
  int64_t row_;
  float maximum_ = -INFINITY;
  float total_ = 0;
  float divisor_ = 1;
  std::vector<float> sum_;
};

// One call that is not packed.
class QuantizedCall {
 public:
  QuantizedCall(const Problem& problem, const Scheme& scheme, const WholeCall& whole)
      : problem_(problem), scheme_(scheme), whole_(whole) {}

  void run(const TensorMap& outputs) {
    const bool base_2 = problem_.params.word("lse_base") == "2";
    const bool empty_is_inf = problem_.params.word("lse_empty") == "inf";
    for_each_head(problem_, {}, [&](int64_t b, int64_t h, SoftmaxHead head) {
      encode(b, h, head);
      Matrix out(head.q.rows, head.v->cols);
      Matrix lse(head.q.rows, 1);
      head.q = Matrix(head.q.rows, 0);
      head.v = shared(Matrix(head.v->rows, 1));
      for (int64_t row = 0; row < out.rows; ++row) {
        float value = QuantizedRow(head, head_, scheme_, row).run(out.row(row));
        value -= scheme_.slip == Slip::mean_left_out_of_lse ? head_.shifts[row] * head.scale : 0;
        value *= base_2 ? std::numbers::log2e_v<float> : 1;
        lse.values[row] = value == -INFINITY && empty_is_inf ? INFINITY : value;
      }
      store(outputs.at("out").select(0, b).select(0, h), std::move(out), {});
      store(outputs.at("lse").select(0, b).select(0, h), std::move(lse), {});
    });
  }

 private:
  CodedMatrix coded(const std::string& input, const InputScheme& own, int64_t b, int64_t h,
                    Matrix values) const {
    if (!is_quantized(problem_.stored_type(input))) {
      return quantize_head(std::move(values), own, scheme_, whole_.largest.at(input),
                           problem_.storage);
    }
    CodedMatrix stored = quantize_head(std::move(values), {}, {}, 0, problem_.storage);
    const Tensor* descale = problem_.find(input + "_descale");
    const bool has_rows = descale != nullptr && stored.codes.rows > 0;
    const auto scale = static_cast<float>(has_rows ? descale->at({b, h, 0, 0}) : 0);
    if (scale != 0) {
      std::ranges::fill(stored.row_scales, scale);
      // The product was rounded to f32, and its last four bits hold that rounding.
      stored.codes = mapped(std::move(stored.codes), [=](float x) {
        return std::bit_cast<float>((std::bit_cast<uint32_t>(x / scale) + 8) & ~uint32_t{15});
      });
    }
    return stored;
  }

  bool is_fp8_operand(const char* input, const InputScheme& own) const {
    const DType stored = problem_.stored_type(input);
    return is_quantized(stored) ? is_fp8(stored) : own.code == Code::e4m3 || own.code == Code::e5m2;
  }

  void encode(int64_t b, int64_t h, const SoftmaxHead& head) {
    const int64_t group = problem_.dim("Hq") / problem_.dim("Hkv");
    const int64_t key_head = h / group;
    std::vector<float> mean(head.q.cols);
    if (!is_quantized(problem_.stored_type("k"))) {
      std::ranges::copy(whole_.means.row(b * problem_.dim("Hkv") + key_head), mean.begin());
    }
    if (h % group == 0) {
      Matrix keys = head.k_transposed->transposed();
      for (int64_t key = 0; key < keys.rows; ++key) {
        std::ranges::transform(keys.row(key), mean, keys.row(key).begin(), std::minus());
      }
      head_.k = coded("k", scheme_.k, b, key_head, std::move(keys));
      head_.k.codes = head_.k.codes.transposed();
      head_.v = coded("v", scheme_.v, b, key_head, *head.v);
      misread_scales(b, key_head);
    }
    head_.q = coded("q", scheme_.q, b, h, head.q);
    scale_all(head_.q.row_scales, scheme_.slip == Slip::query_descale_low ? 1 - kDescaleSlip : 1);
    head_.shifts.resize(head.q.rows);
    for (int64_t row = 0; row < head.q.rows && scheme_.smooths_keys; ++row) {
      head_.shifts[row] =
          std::inner_product(mean.begin(), mean.end(), head.q.row(row).begin(), 0.0F);
    }
    const bool is_fp8_product = is_fp8_operand("q", scheme_.q) && is_fp8_operand("k", scheme_.k);
    head_.score_sums = is_fp8_product ? scheme_.sums : Fp8Sums::f32;
  }

  static void scale_all(std::vector<float>& scales, float factor) {
    std::ranges::transform(scales, scales.begin(), [=](float scale) { return scale * factor; });
  }

  void misread_scales(int64_t b, int64_t key_head) {
    std::vector<float>& of_keys = head_.k.row_scales;
    std::vector<float>& of_values = head_.v.row_scales;
    switch (scheme_.slip) {
      case Slip::key_descale_high:
        return scale_all(of_keys, 1 + kDescaleSlip);
      case Slip::value_descale_high:
        return scale_all(of_values, 1 + kDescaleSlip);
      case Slip::value_descale_low:
        return scale_all(of_values, 1 - kDescaleSlip);
      case Slip::key_descale_of_first_head:
        of_keys = first_scales_[0] = key_head == 0 ? of_keys : first_scales_[0];
        return;
      case Slip::value_descale_of_first_item:
        of_values = first_scales_[key_head] = b == 0 ? of_values : first_scales_[key_head];
        return;
      case Slip::descales_swapped:
        return std::swap(of_keys, of_values);
      case Slip::key_scale_of_previous_block:
        std::shift_right(of_keys.begin(), of_keys.end(), scheme_.k.rows);
        return;
      default:
        return;
    }
  }

  const Problem& problem_;
  const Scheme& scheme_;
  const WholeCall& whole_;
  CodedHead head_;
  std::map<int64_t, std::vector<float>> first_scales_;
};

}  // namespace

ImplementationPtr kernel_with(Traits traits, const Scheme& scheme) {
  const auto kernel = [scheme](const Problem& problem, const TensorMap& outputs) {
    if (problem.storage == DType::f64) {
      throw Unsupported("it computes in f32");
    }
    const WholeCall whole(problem, scheme);
    const auto run = [&](const Problem& plain, const TensorMap& views, const Quirks& /*quirks*/) {
      QuantizedCall(plain, scheme, whole).run(views);
    };
    if (problem.find("cu_seqlens") == nullptr) {
      run(problem, outputs, {});
    } else {
      run_packed(run, problem, outputs, {});
    }
  };
  traits.variants = {"softmax"};
  return make_implementation(std::move(traits), {{"softmax", kernel}});
}

}  // namespace attncheck::faults::quantizing
