#include "properties/variants/gated_delta_specialties.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "properties/variants/probes.h"
#include "properties/variants/specialty_draws.h"

namespace attncheck::suites {
namespace prefer {

inline constexpr Decision<int64_t> Hv{"Hv"};
inline constexpr Decision<bool> value_heads{"value_heads"};
inline constexpr Decision<bool> wide_beta{"wide_beta"};
inline constexpr Decision<bool> quiet_rows{"quiet rows"};
inline constexpr Decision<bool> loud_rows{"loud rows"};
inline constexpr Decision<Preference::Value> qk_norm{"qk_norm"};

}  // namespace prefer

namespace {

// For one that is no argument of a kernel.
bool has_shape_specialty(Draft& draft, const std::string& name) {
  const Limits& limits = draft.limits();
  return contains(limits.needed, name) ||
         (!contains(limits.without, name) && draft.chance(name, chance_of(draft, name)));
}

// `factor` gets a row's number and its sum of squares.
Tensor with_scaled_rows(const Tensor& rows, const std::function<double(int64_t, double)>& factor) {
  std::vector<double> values = rows.values();
  const int64_t width = rows.dim(-1);
  for (int64_t row = 0; row * width < std::ssize(values); ++row) {
    const auto first = values.begin() + row * width;
    const double by = factor(row, std::inner_product(first, first + width, first, 0.0));
    std::transform(first, first + width, first, [&](double x) { return x * by; });
  }
  return Tensor::from_values(DType::f64, rows.shape(), values);
}

void add_norm_readings(const Problem& problem, Conventions& found) {
  const Case plain = with_params(problem, {"qk_norm=false"});
  found.push_back({"qk_norm=false: it does not normalize q and k", plain});
  const auto add = [&](const std::string& what, const Names& inputs, double (*length)(double)) {
    Case reading = plain;
    for (const std::string& name : inputs) {
      reading.inputs[name] = with_scaled_rows(problem.input(name), [&](int64_t, double squares) {
                               return 1 / length(squares);
                             }).cast(problem.storage);
    }
    found.push_back({what, reading});
  };
  const auto usual = [](double squares) { return std::sqrt(squares + 1e-6); };
  add("qk_norm on k alone", {"k"}, usual);
  add("qk_norm on q alone", {"q"}, usual);
  add("a norm without an epsilon under its root, where qk_norm divides by √(Σx² + 1e-6)",
      {"q", "k"}, [](double squares) { return squares > 0 ? std::sqrt(squares) : 1; });
  add("a norm with an epsilon of 1e-5, not 1e-6", {"q", "k"},
      [](double squares) { return std::sqrt(squares + 1e-5); });
}

void add_value_head_readings(const Problem& problem, Conventions& found) {
  Case tiled = problem.to_case();
  for (const char* name : {"q", "k"}) {
    const Tensor& heads = problem.input(name);
    const std::vector<Tensor> copies(problem.dim("Hv") / heads.dim(1), heads);
    tiled.inputs[name] = concatenate(copies, 1);
  }
  found.push_back({"the other head mapping: value head h reads key head h mod H", tiled});
}

}  // namespace

bool draw_qk_norm(Draft& draft) {
  choose_if_in_play(draft, "qk_norm", {"false", "true"}, chance_of(draft, "qk_norm"));
  return draft.params().is_set("qk_norm") && draft.params().flag("qk_norm");
}

bool has_more_value_heads(Draft& draft) {
  return has_shape_specialty(draft, "value_heads");
}

bool has_wide_beta(Draft& draft) {
  return draft.accepts("beta") && has_shape_specialty(draft, "wide_beta");
}

int64_t draw_value_heads(Draft& draft, int64_t key_heads, int64_t query_heads, bool more) {
  if (!more && !draft.dim_rules().limits("Hv")) {
    return key_heads;
  }
  const Shape usual = more ? Shape{2 * key_heads, 2 * key_heads, 3 * key_heads} : Shape{key_heads};
  return draft.dim("Hv", usual, [&](int64_t heads) {
    return heads == key_heads ? !more : heads % query_heads == 0;
  });
}

void vary_row_lengths(Draft& draft, bool by_token) {
  const auto has = [&](Edge edge, const char* decision) {
    return by_token && !contains(draft.limits().without, name_of(edge)) &&
           draft.chance(decision, 0.25);
  };
  const bool quiet = has(Edge::zero_rows, "quiet rows");
  const bool loud = has(Edge::huge_keys, "loud rows");
  for (const char* name : {"q", "k"}) {
    const Tensor& rows = draft.drawn().inputs.at(name);
    const uint64_t seed = mix(draft.seed_for("row lengths"), name);
    rows.copy_from(with_scaled_rows(rows, [&](int64_t row, double squares) {
      const uint64_t bits = mix(seed, by_token ? row % rows.dim(2) : 0);
      // From 0.5 to 16.
      double length = 8.25 + 7.75 * signed_unit(bits);
      if (quiet && bits % 4 == 0) {
        // Padding, or a row whose sum of squares is near the epsilon.
        length *= bits % 8 == 0 ? 0 : 0x1p-13;
      } else if (loud && bits % 4 == 1) {
        // Its square is past f16.
        length = 256 + 32 * length;
      }
      return squares > 0 ? length / std::sqrt(squares) : 0;
    }));
  }
}

Extras delta_specialty_shapes() {
  using namespace prefer;
  const Preferences gated = {beta(true), log_decay(true), state_s(true)};
  const Preferences qwen3_next = gated.with({H(16), Hq(16), Hv(32), D(128)});
  const Preferences narrow = {H(1), Hq(1), D(16), L(70)};
  const auto with = [](const Preference& first, const Preferences& more) {
    return Preferences{first}.with(more);
  };
  return {
      {kPrefill, with(qk_norm(true), gated.with({H(2), Hq(2), D(128), L(70)}))},
      {kDecode, with(value_heads(true), qwen3_next.with({B(3), L(1)}))},
      {kPrefill, with(qk_norm(true), narrow.with({quiet_rows(true), loud_rows(false)}))},
      {kPrefill, with(wide_beta(true), narrow)},
      {kPrefill, with(value_heads(true), gated.with({H(16), Hq(16), Hv(48), D(16), L(70)}))},
      {kPrefill, with(qk_norm(true), narrow.with({loud_rows(true)}))},
      {kMixed, with(value_heads(true),
                    gated.with({cu_seqlens(true), N(4), H(2), Hq(2), Hv(16), D(8), L(260)}))},
      {kDecode, with(qk_norm(true), gated.with({H(4), Hq(4), D(256), Dv(64), L(2)}))},
  };
}

Extras delta_specialty_shapes_with_gradients() {
  using namespace prefer;
  return {{kPrefill, {qk_norm(true), quiet_rows(true), H(1), Hq(1), D(8), L(35)}},
          {kDecode, {qk_norm(true), B(1), H(1), Hq(1), D(128), Dv(4), L(2)}},
          {kPrefill, {value_heads(true), H(4), Hq(4), Hv(8), D(8), L(9)}}};
}

Conventions delta_specialty_readings(const Problem& problem) {
  Conventions found;
  if (8 * problem.input("v").size() > kMostCopiedBytes) {
    return found;
  }
  if (problem.params.flag("qk_norm")) {
    add_norm_readings(problem, found);
  }
  if (problem.dims.contains("Hv")) {
    add_value_head_readings(problem, found);
  }
  return found;
}

}  // namespace attncheck::suites
