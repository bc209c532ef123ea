// Softmax in several calls: one query at a time, and a part of the keys at a time.
#include <fmt/core.h>

#include <algorithm>
#include <numbers>
#include <set>

#include "core/key_selection.h"
#include "core/weighting.h"
#include "properties/checks/state_carry.h"
#include "properties/variants/suite.h"
#include "reference/empty_rows.h"
#include "reference/evaluate.h"

namespace attncheck {
namespace {

// The same keys without causal, windows, chunks or a corner.
Params without_geometry(const Params& params) {
  return params.without("causal")
      .without("window_left")
      .without("window_right")
      .without("attention_chunk");
}

// Blocks count from the first key, so with those the range has to start there.
void cut_keys(const Problem& whole, Range keys, Case& part) {
  slice_inputs(whole, "Lk", keys, part.inputs);
  if (whole.find("indices") != nullptr) {
    part.inputs["indices"] = lists_within(part.inputs.at("indices"), keys);
  }
  fit_selection(part);
}

void cut_query(const Problem& whole, int64_t query, Case& part) {
  slice_inputs(whole, "Lq", {query, query + 1}, part.inputs);
  if (const Tensor* blocks = whole.find("block_mask")) {
    const int64_t row = query / block_shape_in(whole.params).queries;
    part.inputs["block_mask"] =
        slice_along(whole.input_spec("block_mask"), *blocks, "Mq", {row, row + 1});
  }
}

// Whether nothing depends on how far a key is from the first.
bool keys_may_move(const Problem& whole) {
  return whole.find("alibi_slopes") == nullptr && whole.find("block_mask") == nullptr &&
         !whole.mods.vary_along("Lk");
}

// One query as a decoder would send it: as the last token, or with just the keys that it sees.
std::vector<Problem> decode_steps(const Problem& whole, int64_t query) {
  const auto step = [&](Range keys, const Params& params) {
    Case single = whole.to_case();
    single.params = params;
    cut_query(whole, query, single);
    cut_keys(whole, keys, single);
    return validate(single);
  };
  const int64_t position = query_position(whole, 0, query);
  std::vector<Problem> steps;
  // By itself, a query has q_idx 0.
  if (query > 0 && whole.mods.vary_along("Lq")) {
    return steps;
  }
  if (whole.params.flag("causal") && position >= 0 && position < whole.dim("Lk")) {
    steps.push_back(step({0, position + 1}, whole.given.with_word("align", "bottom_right")));
  }
  if (keys_may_move(whole)) {
    steps.push_back(step(keys_in_reach(whole, 0, query), without_geometry(whole.given)));
  }
  return steps;
}

// Other tokens give other scales and means, so a part has only its own budgets to meet.
void expect_own_answer(Trial& trial, const Problem& part, const TensorMap& got,
                       const std::string& when) {
  Expectation expectation(part, /*digits50_work=*/0);
  trial.expect_answer(expectation, got, when);
}

void check_decoding(Trial& trial, int64_t query, const std::vector<Problem>& steps) {
  const std::string when = fmt::format("with query {} decoded by itself", query);
  for (const Problem& step : steps) {
    if (const auto got = trial.run(step, when)) {
      if (trial.couples_tokens()) {
        return expect_own_answer(trial, step, *got, when);
      }
      TensorMap patched;
      for (const auto& [name, tensor] : trial.outputs()) {
        if (got->contains(name)) {
          patched[name] = tensor.clone();
          patched[name].slice(2, query, query + 1).copy_from(got->at(name));
        }
      }
      trial.expect_right(patched, when);
      return;
    }
  }
}

// A part of the keys has other positions, so causality and windows move into the mask.
Case with_geometry_as_mask(const Problem& whole) {
  Case flat = whole.to_case();
  flat.params = without_geometry(whole.given);
  const Params& params = whole.params;
  if (!params.flag("causal") && !params.is_set("window_left") && !params.is_set("window_right") &&
      !params.is_set("attention_chunk")) {
    return flat;
  }
  const Shape shape = {whole.dim("B"), whole.dim("Hq"), whole.dim("Lq"), whole.dim("Lk")};
  const Tensor* given = whole.find("mask");
  const Tensor mask = given ? given->broadcast_to(shape).clone()
                            : make_tensor(DType::boolean, shape, 0, constant(1));
  for (int64_t query = 0; query < whole.dim("Lq"); ++query) {
    const Range reach = keys_in_reach(whole, 0, query);
    mask.select(2, query).slice(-1, 0, reach.begin).fill(0);
    mask.select(2, query).slice(-1, reach.end, whole.dim("Lk")).fill(0);
  }
  flat.inputs["mask"] = mask;
  return flat;
}

std::vector<Problem> key_splits(const Problem& whole, const std::vector<Range>& chunks) {
  const Problem flat = validate(with_geometry_as_mask(whole));
  std::vector<Problem> splits;
  for (const Range chunk : chunks) {
    Case split = flat.to_case();
    cut_keys(flat, chunk, split);
    if (!splits.empty()) {
      split.inputs.erase("sinks");
    }
    splits.push_back(validate(split));
  }
  return splits;
}

// out = Σ exp(lse_s)·out_s / Σ exp(lse_s)
Tensor merge(const std::vector<TensorMap>& parts, const Problem& whole) {
  const double to_natural = whole.params.word("lse_base") == "2" ? std::numbers::ln2 : 1;
  const int64_t width = whole.dim("Dv");
  std::vector<double> out(parts[0].at("out").size());
  std::vector<double> total(out.size() / width, -INFINITY);
  for (const TensorMap& part : parts) {
    const std::vector<double> lse = part.at("lse").values();
    const std::vector<double> values = part.at("out").values();
    for (int64_t row = 0; row < std::ssize(lse); ++row) {
      if (std::isinf(lse[row])) {
        continue;
      }
      const double top = std::max(total[row], lse[row] * to_natural);
      const double before = std::exp(total[row] - top);
      const double added = std::exp(lse[row] * to_natural - top);
      total[row] = top + std::log(before + added);
      for (int64_t i = row * width; i < (row + 1) * width; ++i) {
        out[i] = (before * out[i] + added * values[i]) / (before + added);
      }
    }
  }
  return Tensor::from_values(DType::f64, parts[0].at("out").shape(), out);
}

// Under empty_rows=any, it is the caller who has to leave a part's empty rows out of the merge.
TensorMap with_empty_rows_marked(TensorMap part, const Problem& split) {
  if (reference::frees_empty_rows(split)) {
    const std::vector<bool> empty = reference::empty_rows_in(reference::evaluate_f64(split));
    std::vector<double> lse = part.at("lse").values();
    for (size_t row = 0; row < lse.size(); ++row) {
      lse[row] = empty[row] ? -INFINITY : lse[row];
    }
    part["lse"] = Tensor::from_values(DType::f64, part.at("lse").shape(), lse);
  }
  return part;
}

// With sigmoid weights, the parts of the keys just add up.
void check_adding(Trial& trial, const std::vector<Problem>& splits, const std::string& when) {
  const Tensor& whole = trial.outputs().at("out");
  std::vector<double> sums(whole.size());
  std::vector<double> tolerances(whole.size());
  for (const Problem& split : splits) {
    Expectation part(split, /*digits50_work=*/0);
    const auto got = split.dim("Lk") > 0 ? trial.run(split, when) : std::nullopt;
    if (split.dim("Lk") > 0 && (!got || part.allowances(trial.contract()).out_of_range)) {
      return;
    }
    if (got) {
      std::ranges::transform(sums, got->at("out").values(), sums.begin(), std::plus());
      std::ranges::transform(tolerances, trial.allowance(part).budget, tolerances.begin(),
                             std::plus());
    }
  }
  const reference::Allowance& own = trial.allowance();
  const auto tolerance = [&](int64_t i) { return slack(own, i) + tolerances[i]; };
  if (!splits.empty()) {
    trial.expect_near("out", Tensor::from_values(DType::f64, whole.shape(), sums), whole, tolerance,
                      when);
  }
}

void check_merging(Trial& trial, const std::vector<Problem>& splits, const std::string& when) {
  std::vector<TensorMap> parts;
  for (const Problem& split : splits) {
    const auto got = trial.run(split, when);
    if (!got && split.dim("Lk") > 0) {
      return;
    }
    if (got && trial.couples_tokens()) {
      expect_own_answer(trial, split, *got, when);
      continue;
    }
    if (got && !got->contains("lse")) {
      trial.skip("it does not return lse");
      return;
    }
    if (got) {
      parts.push_back(with_empty_rows_marked(*got, split));
    }
  }
  if (parts.empty()) {
    return;
  }
  const reference::Allowance& out = trial.allowance();
  const reference::Allowance& lse = trial.allowance("lse");
  // One budget for the single call and two for the splits, which round twice. Their weights are off
  // by the error of each lse and of their sum.
  const auto tolerance = [&, width = trial.problem().dim("Dv")](int64_t i) {
    return 3 * slack(out, i) + 2 * std::expm1(slack(lse, i / width)) * out.magnitude[i];
  };
  trial.expect_near("out", merge(parts, trial.problem()), trial.outputs().at("out"), tolerance,
                    when);
}

}  // namespace

Check softmax_state_carry(Subject& subject) {
  const Problem& whole = subject.problem();
  const int64_t queries = whole.dim("Lq");
  if (whole.find("kv_len") != nullptr || whole.dim("B") == 0 || queries == 0) {
    return {};
  }
  std::map<int64_t, std::vector<Problem>> steps;
  for (const int64_t query : std::set<int64_t>{0, subject.draw("query", queries), queries - 1}) {
    steps[query] = decode_steps(whole, query);
  }
  const std::vector<Range> chunks = draw_chunks(subject, "Lk");
  const bool lse_weighs_all = whole.find("sinks") == nullptr || whole.params.flag("lse_sinks");
  const bool can_split = chunks.size() > 1 && keys_may_move(whole) && lse_weighs_all;
  const std::vector<Problem> splits =
      can_split ? key_splits(whole, chunks) : std::vector<Problem>();
  const bool adds = has_sigmoid_weights(whole.params);
  const std::string when = "with the keys split into " + describe_chunks(chunks) +
                           (adds ? " and the results added" : " and merged through lse");
  return [=](Trial& trial) {
    for (const auto& [query, ways] : steps) {
      check_decoding(trial, query, ways);
    }
    (adds ? check_adding : check_merging)(trial, splits, when);
  };
}

}  // namespace attncheck
