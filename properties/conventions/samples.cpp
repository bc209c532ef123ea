#include "properties/conventions/samples.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "core/cuda_errors.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "core/weighting.h"
#include "properties/checks/execution.h"
#include "properties/gate/counterexample.h"
#include "properties/gate/given_up.h"
#include "properties/gate/plan.h"
#include "reports/coverage.h"

namespace attncheck::conventions {
namespace {

// From the start of the first call that was lost. That is a dozen restarts of a large framework,
// and less than one hang at the default time-out.
constexpr std::chrono::seconds kPatience(20);
constexpr int kMostHangs = 3;

// In products of all sizes, over that of the first case. Ten times both lengths still fits.
constexpr double kMostJudgedGrowth = 100;
constexpr double kMostJudgedGrowthOfLayers = 10;
// The delta rule's budget grows with the square of this.
constexpr int64_t kWidestJudgedHead = 256;

// The lengths, heads and widths of the tensors that every case has, and the size of a page.
Names dims_to_fix(const Problem& example) {
  Names dims =
      example.variant->dims_counting({Counts::batch_items, Counts::heads, Counts::query_heads,
                                      Counts::keys, Counts::tokens, Counts::channels});
  std::erase_if(dims, [&](const std::string& dim) {
    return std::ranges::none_of(example.input_specs, [&](const TensorSpec& spec) {
      return !spec.optional && spec.role != TensorRole::weight && spec.axis_of(dim);
    });
  });
  std::ranges::copy(example.variant->dims_counting({Counts::slots}), std::back_inserter(dims));
  std::erase_if(
      dims, [&](const std::string& dim) { return !contains(example.variant->dim_names(), dim); });
  return dims;
}

// The later arguments need no mention, since the usual batch draws none.
Preferences no_options(const Variant& variant) {
  Preferences none;
  for (const ParamSpec& spec : variant.params) {
    if (!spec.on_request && !spec.default_value.empty()) {
      none = none.with({{spec.name, false}});
    }
  }
  for (const TensorSchema& input : variant.inputs) {
    if (!input.is(TensorTrait::on_request)) {
      none = none.with({{input.name, false}});
    }
  }
  for (const std::string& edge : edge_names()) {
    none = none.with({{edge, false}});
  }
  return none;
}

Tensor times(const Tensor& tensor, double gain) {
  std::vector<double> values = tensor.values();
  std::ranges::transform(values, values.begin(), [&](double x) { return x * gain; });
  return Tensor::from_values(tensor.dtype(), tensor.shape(), values);
}

void require_edges(const Probe& probe, const Recipe& drawn) {
  for (const Preference& preference : probe.preferred) {
    if (preference.edge && !contains(edges_of(drawn), preference.name)) {
      refuse("no case inside the limits has {}", preference.name);
    }
  }
}

Reception reception_of(const RunResult& result) {
  switch (result.status) {
    case RunResult::Status::done:
      return Reception::answered;
    case RunResult::Status::failed:
      return Reception::failed;
    default:
      return Reception::refused;
  }
}

}  // namespace

Setup Setup::with(const Params& more) const {
  Setup changed = *this;
  changed.params = params.merged(more);
  return changed;
}

std::optional<Problem> Sample::read_with(const Params& conventions) const try {
  Case reading = handed;
  reading.params = handed.params.merged(conventions);
  return validate(reading);
} catch (const InputError&) {
  return std::nullopt;
}

bool Sample::is_lost() const {
  return result.kind == kHang || result.kind == kBrokenContext ||
         result.kind.find("signal") != std::string::npos;
}

Sampler::Sampler(const Access& access)
    : access_(access), gate_(access.opened.gate), variant_(&find_variant(gate_.variants.at(0))) {
  const Plan plan({access.opened.candidate}, gate_);
  if (plan.batches().empty()) {
    refuse("no case of {} has these types", variant_->name);
  }
  limits_ = plan.batches()[0].limits;
  for (const Batch& batch : plan.batches()) {
    if (std::ranges::count(types_, batch.dtype) == 0) {
      types_.push_back(batch.dtype);
    }
    for (const Topic& topic : batch.topics) {
      if (topic.kind == topic::kFeature && hands(topic.name) && !contains(features_, topic.name)) {
        features_.push_back(topic.name);
      }
    }
  }
  const Recipe example{.variant = variant_->name, .property = kAgreement};
  dims_ = dims_to_fix(generate_first_fit(example, {}).problem);
  plain_ = no_options(*variant_);
}

bool Sampler::is_program() const {
  return access_.opened.candidate.implementation->traits().needs_requests;
}

bool Sampler::hands(const std::string& argument) const {
  return limits_.accepts(argument) && !limits_.params.has(argument) &&
         !contains(limits_.needed, argument);
}

bool Sampler::is_open(const std::string& param) const {
  const auto& arguments = access_.opened.candidate.implementation->traits().arguments;
  const GateOptions& given = access_.opened.gate;
  const bool is_settled =
      limits_.params.has(param) || contains(given.without, param) || contains(given.always, param);
  return !is_settled && (is_program() || (arguments && !contains(*arguments, param)));
}

Dims Sampler::nearest(const Dims& wanted) const {
  // As far as a generator looks.
  constexpr int64_t kReach = 1024;
  Dims settled;
  for (const std::string& dim : dims_) {
    const int64_t size = wanted.at(dim);
    Shape candidates = {size};
    for (int64_t distance = 1; distance <= kReach && limits_.dims.limits(dim); ++distance) {
      candidates.insert(candidates.end(), {size + distance, size - distance});
    }
    std::ranges::copy(limits_.dims.landmarks(dim), std::back_inserter(candidates));
    const auto found = std::ranges::find_if(
        candidates, [&](int64_t one) { return one > 0 && limits_.dims.allows(dim, one, settled); });
    settled[dim] = found == candidates.end() ? size : *found;
  }
  return settled;
}

void Sampler::rule_out(const std::string& name) {
  gate_.without.push_back(name);
  limits_by_always_.clear();
}

void Sampler::start_from(const Sample& first) {
  first_sizes_ = first.setup.sizes;
  samples_.push_back(first);
  patience_ = Deadline::max();
  hangs_ = 0;
  cut_short_ = false;
}

Limits Sampler::limits_with(const Names& always) {
  const std::lock_guard lock(mutex_);
  if (!limits_by_always_.contains(always)) {
    GateOptions gate = gate_;
    std::ranges::copy(always, std::back_inserter(gate.always));
    const Plan plan({access_.opened.candidate}, gate);
    if (plan.batches().empty()) {
      refuse("no case has {}", join(always));
    }
    limits_by_always_[always] = plan.batches()[0].limits;
  }
  return limits_by_always_.at(always);
}

Problem Sampler::draw(const Setup& setup) {
  Limits limits = limits_with(setup.always);
  if (!limits.dims.allows_all(setup.sizes)) {
    refuse("it is outside --dim");
  }
  Recipe recipe{.variant = variant_->name,
                .dtype = setup.dtype,
                .property = kAgreement,
                .probe = setup.probe,
                .size = Size::small};
  recipe.probe.preferred = plain_.with(setup.probe.preferred);
  for (const auto& [dim, size] : setup.sizes) {
    limits.dims = limits.dims.with_only(dim, size);
    // Only a tiny case can have no batch.
    if (size == 0 && variant_->find_dim(dim)->counts == Counts::batch_items) {
      recipe.size = Size::tiny;
      recipe.probe.preferred = recipe.probe.preferred.with({{"no batch", true}});
    }
  }
  limits.params = limits.params.merged(setup.params).merged(assumed_);
  // A layer's heads divide its fixed width in one draw of two.
  constexpr uint64_t kDraws = 6;
  for (uint64_t attempt = 1;; ++attempt) {
    try {
      recipe.seed = mix(mix(mix(gate_.seed, "conventions"), setup.seed), attempt);
      const Generated generated = generate(recipe, limits);
      require_edges(setup.probe, generated.recipe);
      return generated.problem;
    } catch (const InputError&) {
      if (attempt == kDraws) {
        throw;
      }
    }
  }
}

Case Sampler::without_assumed(const Problem& drawn, const Setup& setup) const {
  Case handed = drawn.to_case();
  for (const std::string& name : assumed_.names()) {
    if (!is_program() || !needs_a_value(*variant_, name)) {
      handed.params = handed.params.without(name);
    }
  }
  handed.params = handed.params.merged(setup.params);
  for (auto& [name, tensor] : handed.inputs) {
    tensor = setup.gains.contains(name) ? times(tensor, setup.gains.at(name)) : tensor;
  }
  return handed;
}

bool Sampler::is_worth_judging(const Setup& setup) const {
  double growth = 1;
  for (const auto& [dim, first] : first_sizes_) {
    const int64_t size = setup.sizes.at(dim);
    const Counts counts = variant_->find_dim(dim)->counts;
    if (counts == Counts::channels && size > std::max(first, kWidestJudgedHead)) {
      return false;
    }
    growth *= counts == Counts::slots ? 1 : static_cast<double>(size) / static_cast<double>(first);
  }
  return growth <= (is_layer() ? kMostJudgedGrowthOfLayers : kMostJudgedGrowth);
}

bool Sampler::has_lost_too_much() {
  const std::lock_guard lock(mutex_);
  cut_short_ = hangs_ >= kMostHangs || is_past(patience_);
  return cut_short_;
}

void Sampler::note_loss(const Sample& sample, Deadline start) {
  const std::lock_guard lock(mutex_);
  hangs_ += sample.result.kind == kHang ? 1 : 0;
  patience_ = std::min(patience_, start + kPatience);
}

Sample Sampler::run(const Setup& setup) {
  Sample sample{setup};
  if (has_lost_too_much()) {
    return sample;
  }
  std::optional<Problem> problem;
  try {
    sample.handed = without_assumed(draw(setup), setup);
    // A program goes on being told the usual values, which shows whether it ever follows them.
    problem = sample.read_with(is_program() ? Params() : assumed_);
  } catch (const InputError&) {
    // No case has this setup.
  }
  if (!problem) {
    return {setup};
  }
  const ImplementationPtr kernel =
      access_.in_layout ? access_.in_layout(setup.layout) : access_.opened.candidate.implementation;
  const Deadline start = std::chrono::steady_clock::now();
  Execution execution = execute(*kernel, *problem);
  if (gate_.interrupted != nullptr && *gate_.interrupted) {
    throw Cancelled();
  }
  // That skip is the adapter's, and says nothing of what the kernel takes.
  if (execution.result.message.starts_with(kGivenUp)) {
    const std::lock_guard lock(mutex_);
    patience_ = start;
    cut_short_ = true;
    return {setup};
  }
  ++calls_;
  sample.result = execution.result;
  sample.reception = reception_of(execution.result);
  Problem shown = as_known_to(kernel->traits(), *problem);
  shown.given = sample.handed.params;
  sample.description = name_of(shown.storage) + " " + describe_case(shown);
  if (sample.is_lost()) {
    note_loss(sample, start);
  }
  const bool has_one_answer = !lacks_pattern(*problem);
  if (execution.done() && has_one_answer && is_worth_judging(setup)) {
    sample.outputs = std::move(execution.outputs);
  } else if (sample.reception != Reception::failed) {
    sample.handed = {};
  }
  return sample;
}

std::vector<Reception> Sampler::run(const std::vector<Attempt>& attempts) {
  std::vector<std::vector<Sample>> made(attempts.size());
  const auto run_attempt = [&](int64_t i) {
    for (const Setup& setup : attempts[i].setups) {
      made[i].push_back(run(setup));
      if (made[i].back().reception == Reception::answered || made[i].back().is_lost()) {
        break;
      }
    }
  };
  // Only a program takes several calls at once, and it spends most of each on starting.
  if (is_program()) {
    parallel_for(std::ssize(attempts), run_attempt);
  } else {
    for (int64_t i = 0; i < std::ssize(attempts); ++i) {
      run_attempt(i);
    }
  }
  std::vector<Reception> receptions(attempts.size(), Reception::untried);
  for (size_t i = 0; i < attempts.size(); ++i) {
    for (Sample& sample : made[i]) {
      receptions[i] = std::max(receptions[i], sample.reception);
      if (sample.reception != Reception::untried) {
        sample.topic = attempts[i].topic;
        sample.label = attempts[i].label;
        samples_.push_back(std::move(sample));
      }
    }
  }
  return receptions;
}

bool needs_a_value(const Variant& variant, const std::string& param) {
  return std::ranges::any_of(variant.params, [&](const ParamSpec& spec) {
    return spec.name == param && spec.kind == ParamSpec::Kind::word && spec.default_value == "null";
  });
}

std::vector<Params> values_of(const ParamSpec& spec) {
  std::vector<Params> values;
  if (spec.kind == ParamSpec::Kind::flag) {
    values = {Params().with_flag(spec.name, false), Params().with_flag(spec.name, true)};
  }
  for (const std::string& word : spec.words) {
    values.push_back(Params().with_word(spec.name, word));
  }
  return values;
}

}  // namespace attncheck::conventions
