#include "properties/conventions/first_case.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <set>
#include <span>

#include "core/error.h"
#include "core/layout.h"
#include "core/presentations/presentation.h"

namespace attncheck::conventions {
namespace {

// A kernel with four unusual limits at once is met within this many setups.
constexpr int kMostSetups = 400;
// For a program that is slow to start.
constexpr std::chrono::seconds kTimeForRefusals(60);
// A kernel may be wrong in just one type or at just one size, but hardly in this many.
constexpr int kMostUnexplained = 3;
// The right norm of q may come second to the wrong one while the scale is still wrong.
constexpr size_t kStarts = 2;

// The lower its rank, the more kernels take it.
struct Change {
  int rank;
  std::function<void(Setup&)> apply;
};

using Changes = std::vector<Change>;

struct RankedSizes {
  int rank;
  int64_t first;
  int64_t second;
};

// One dimension alone gets the first size.
Changes size_changes(const Sampler& sampler, std::initializer_list<Counts> kinds,
                     const std::vector<RankedSizes>& all) {
  Names dims = sampler.variant().dims_counting(kinds);
  std::erase_if(dims, [&](const std::string& dim) { return !contains(sampler.dims(), dim); });
  Changes changes;
  for (const RankedSizes& sizes : all) {
    changes.push_back({sizes.rank, [=](Setup& setup) {
                         for (const std::string& dim : dims) {
                           setup.sizes[dim] = dim == dims[0] ? sizes.first : sizes.second;
                         }
                       }});
  }
  changes.resize(dims.empty() ? 1 : changes.size());
  return changes;
}

// Whole tiles, where a faulty kernel is likeliest to be right.
std::vector<Changes> all_size_changes(const Sampler& sampler) {
  std::vector<RankedSizes> lengths = {{0, 128, 128}, {1, 256, 256}, {1, 1, 128},    {2, 1, 256},
                                      {2, 64, 64},   {2, 16, 16},   {3, 1024, 1024}};
  std::vector<RankedSizes> widths = {{0, 64, 64},   {1, 128, 128}, {2, 32, 32}, {2, 256, 256},
                                     {2, 16, 16},   {3, 96, 96},   {3, 80, 80}, {3, 192, 128},
                                     {3, 576, 512}, {3, 8, 8}};
  if (sampler.is_layer()) {
    lengths = {{0, 16, 16}, {1, 128, 128}, {2, 1, 1}};
    widths = {{0, 16, 16}, {1, 128, 128}, {2, 64, 64}, {2, 1024, 1024}, {3, 4096, 4096}};
  }
  return {size_changes(sampler, {Counts::channels}, widths),
          size_changes(sampler, {Counts::tokens, Counts::keys}, lengths),
          size_changes(sampler, {Counts::query_heads, Counts::heads},
                       {{0, 2, 2}, {2, 8, 8}, {2, 8, 2}, {2, 1, 1}, {2, 32, 8}, {3, 16, 1}}),
          size_changes(sampler, {Counts::batch_items}, {{0, 1, 1}, {3, 2, 2}}),
          size_changes(sampler, {Counts::slots}, {{0, 16, 16}, {1, 256, 256}, {2, 64, 64}})};
}

// f32 tells readings apart best, and few kernels are meant for f64.
Changes type_changes(const Sampler& sampler) {
  Changes changes;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
    if (std::ranges::count(sampler.types(), dtype) > 0) {
      changes.push_back({static_cast<int>(changes.size()), [=](Setup& one) { one.dtype = dtype; }});
    }
  }
  return changes;
}

Changes value_changes(const Sampler& sampler) {
  Changes changes;
  for (const Params& params : handed_combinations(sampler)) {
    changes.push_back(
        {static_cast<int>(params.names().size()), [=](Setup& setup) { setup.params = params; }});
  }
  return changes;
}

// A kernel may need the optional tensors that it names.
Changes tensor_changes(const Sampler& sampler) {
  const Variant& variant = sampler.variant();
  Names tensors = sampler.features();
  std::erase_if(tensors, [&](const std::string& name) { return !variant.find_input(name); });
  Names markers = presentation_markers(variant);
  std::erase_if(markers, [&](const std::string& name) { return !contains(tensors, name); });
  Names floating = tensors;
  std::erase_if(floating,
                [&](const std::string& name) { return !variant.find_input(name)->is_floating(); });
  const auto having = [](int rank, const Names& always) {
    return Change{rank, [=](Setup& setup) { setup.always = always; }};
  };
  Changes changes = {having(0, {}), having(1, markers), having(1, floating), having(2, tensors)};
  for (const std::string& tensor : tensors) {
    changes.push_back(having(3, {tensor}));
  }
  return changes;
}

// Calls `visit` with each setup whose ranks add up to `rank`, until it returns true.
bool visit_setups(std::span<const Changes> axes, int rank, const Setup& so_far,
                  const std::function<bool(const Setup&)>& visit) {
  if (axes.empty()) {
    return rank == 0 && visit(so_far);
  }
  for (const Change& change : axes[0]) {
    Setup setup = so_far;
    change.apply(setup);
    if (change.rank <= rank && visit_setups(axes.subspan(1), rank - change.rank, setup, visit)) {
      return true;
    }
  }
  return false;
}

std::string key_of(const Setup& setup) {
  std::string key = name_of(setup.dtype) + setup.params.describe() + join(setup.always);
  for (const auto& [dim, size] : setup.sizes) {
    key += fmt::format(" {}", size);
  }
  return key;
}

// The orders that are still open, beside those that the user and the kernel have stated.
class Layouts {
 public:
  explicit Layouts(const Sampler& sampler)
      : variant_(sampler.variant()),
        given_(sampler.access().layout),
        is_free_(sampler.access().in_layout && variant_.has_layout()) {}

  std::vector<Names> of_inputs() const {
    if (!is_free_ || contains(given_, "bshd") || contains(given_, "bhsd")) {
      return {{}};
    }
    // A cache that is kept by token, beside queries that are not.
    Names cache;
    for (const TensorSchema& input : variant_.inputs) {
      if (input.role == TensorRole::activation && counts_along(input, 2) == Counts::keys &&
          !is_named(input.name)) {
        cache.push_back(input.name + "=bshd");
      }
    }
    std::vector<Names> orders = {{}, {"bshd"}, cache};
    orders.resize(cache.empty() ? 2 : 3);
    return orders;
  }

  // With each set of outputs exchanged, starting with none.
  std::vector<Names> with_outputs(const Names& inputs) const {
    std::vector<Names> all = {inputs};
    for (const TensorSchema& output : variant_.outputs) {
      if (!has_two_orders(output) || !is_free_ || is_named(output.name)) {
        continue;
      }
      const char* other = is_sequence_first(output.name, inputs) ? "=bhsd" : "=bshd";
      for (Names layout : std::vector(all)) {
        layout.push_back(output.name + other);
        all.push_back(layout);
      }
    }
    return all;
  }

  std::string describe(const Names& layout, const Sample& sample) const {
    Names sequence_first;
    Names heads_first;
    for (const auto* tensors : {&variant_.inputs, &variant_.outputs}) {
      for (const TensorSchema& tensor : *tensors) {
        const bool is_there = tensors == &variant_.inputs
                                  ? sample.handed.inputs.contains(tensor.name)
                                  : sample.outputs.contains(tensor.name);
        Names& names = is_sequence_first(tensor.name, layout) ? sequence_first : heads_first;
        if (is_there && has_two_orders(tensor) && !contains(names, tensor.name)) {
          names.push_back(tensor.name);
        }
      }
    }
    if (sequence_first.empty() || heads_first.empty()) {
      return sequence_first.empty() ? "heads before the sequence" : "the sequence before the heads";
    }
    return fmt::format("the sequence before the heads in {}, and after them in {}",
                       join(sequence_first), join(heads_first));
  }

 private:
  std::optional<Counts> counts_along(const TensorSchema& tensor, size_t axis) const {
    const Dimension* dim =
        axis < tensor.axes.size() ? variant_.find_dim(tensor.axes[axis]) : nullptr;
    return dim != nullptr ? std::optional(dim->counts) : std::nullopt;
  }

  bool has_two_orders(const TensorSchema& tensor) const {
    const bool is_row_figure = tensor.axes.size() == 3 &&
                               counts_along(tensor, 1) == Counts::query_heads &&
                               counts_along(tensor, 2) == Counts::tokens;
    return (tensor.is(TensorTrait::follows_layout) || is_row_figure) &&
           !variant_.updates_in_place(tensor.name);
  }

  bool is_named(const std::string& tensor) const {
    return contains(given_, tensor + "=bshd") || contains(given_, tensor + "=bhsd");
  }

  bool is_sequence_first(const std::string& tensor, const Names& more) const {
    Names items = given_;
    std::ranges::copy(more, std::back_inserter(items));
    return Layout::parse(items).is_sequence_first(tensor, variant_);
  }

  const Variant& variant_;
  Names given_;
  bool is_free_;
};

class FirstCaseFinder {
 public:
  FirstCaseFinder(Sampler& sampler, const Reader& reader)
      : sampler_(sampler), reader_(reader), layouts_(sampler) {}

  FirstCase find() {
    std::vector<Changes> axes = all_size_changes(sampler_);
    axes.insert(axes.end(),
                {value_changes(sampler_), tensor_changes(sampler_), type_changes(sampler_)});
    // Past this, the setups that are left outnumber those that may still be tried.
    constexpr int kHighestRank = 7;
    for (int rank = 0; rank <= kHighestRank; ++rank) {
      if (visit_setups(axes, rank, {}, [&](const Setup& setup) { return is_last(setup); })) {
        break;
      }
    }
    if (!best_) {
      refuse_kernel();
    }
    best_->sample.topic = kFirstCase;
    return *best_;
  }

 private:
  bool is_last(Setup setup) {
    setup.sizes = sampler_.nearest(setup.sizes);
    if (!seen_.insert(key_of(setup)).second) {
      return false;
    }
    const int64_t calls = sampler_.calls();
    if (const std::optional<FirstCase> found = try_layouts(setup)) {
      ++answered_;
      if (!best_ || found->is_explained || found->distance < best_->distance / 2) {
        best_ = found;
      }
    }
    if (sampler_.calls() > calls && ++setups_ == 1) {
      // From here, since the first call may compile.
      deadline_ = std::chrono::steady_clock::now() + kTimeForRefusals;
    }
    return (best_ && best_->is_explained) || answered_ == kMostUnexplained ||
           setups_ == kMostSetups || is_past(deadline_) || sampler_.was_cut_short();
  }

  std::optional<FirstCase> try_layouts(Setup setup) {
    std::vector<FirstCase> answered;
    for (const Names& inputs : layouts_.of_inputs()) {
      for (const Names& layout : layouts_.with_outputs(inputs)) {
        setup.layout = layout;
        Sample sample = sampler_.run(setup);
        if (!sample.outputs.empty()) {
          if (reader_.fit(sample, reader_.first_reading()) == Fit::right) {
            return FirstCase{sample, reader_.first_reading(), /*is_explained=*/true};
          }
          answered.push_back({sample, {}, false, reader_.rough_distance(sample)});
          if (answered.back().distance < kNearlyRight && explains(answered.back())) {
            return answered.back();
          }
          continue;
        }
        note_mishap(sample);
        // Only a result of the wrong shape may be mended by the order of an output.
        if (sample.result.kind != "result") {
          break;
        }
      }
    }
    if (answered.empty()) {
      return std::nullopt;
    }
    FirstCase& nearest = *std::ranges::min_element(answered, {}, &FirstCase::distance);
    if (nearest.distance >= kNearlyRight) {
      explains(nearest);
    }
    // Nothing speaks for another layout than the usual one, if that runs.
    constexpr double kUnrelated = 0.5;
    return nearest.distance < kUnrelated ? nearest : answered[0];
  }

  bool explains(FirstCase& first) const {
    const auto any = [](const Reading&) { return true; };
    const Reader::Found found = reader_.search(first.sample, reader_.first_reading(), kStarts, any);
    first.reading = found.accepted.value_or(found.nearest);
    first.distance = found.distance;
    first.is_explained = found.accepted.has_value();
    return first.is_explained;
  }

  void note_mishap(const Sample& sample) {
    if (sample.reception != Reception::untried && !mishap_) {
      mishap_ = sample;
    }
  }

  [[noreturn]] void refuse_kernel() const {
    const std::string& name = sampler_.access().opened.candidate.name();
    if (!mishap_) {
      refuse("no case of {} that the probe makes fits these options", sampler_.variant().name);
    }
    refuse(
        "{} answered none of {} calls, in the usual types, sizes and layouts. If it needs others, "
        "say so with --dim, --dtype, --param or --always. The first was {}, and {}: {}",
        name, sampler_.calls(), mishap_->description,
        mishap_->reception == Reception::refused ? "it refused" : "it failed",
        mishap_->result.message);
  }

  // An error of a seventh of the answer. No wrong layout comes as near, so the rest are not tried.
  static constexpr double kNearlyRight = 0.01;

  Sampler& sampler_;
  const Reader& reader_;
  Layouts layouts_;
  std::set<std::string> seen_;
  int setups_ = 0;
  int answered_ = 0;
  Deadline deadline_ = Deadline::max();
  std::optional<FirstCase> best_;
  std::optional<Sample> mishap_;
};

}  // namespace

std::vector<Params> handed_combinations(const Sampler& sampler) {
  std::vector<Params> all = {Params()};
  for (const Question& question : questions_about(sampler.variant())) {
    const std::string param = question.params()[0];
    const ParamSpec& spec = *std::ranges::find(sampler.variant().params, param, &ParamSpec::name);
    if (question.kind != Question::Kind::tangled || !sampler.hands(param) || spec.on_request ||
        values_of(spec).empty()) {
      continue;
    }
    // A case has the first answer anyway, where there is no default.
    const bool has_default = !needs_a_value(sampler.variant(), param);
    const std::vector<Params> plainer = all;
    for (size_t i = has_default ? 0 : 1; i < question.answers.size(); ++i) {
      for (const Params& others : plainer) {
        all.push_back(others.merged(question.answers[i]));
      }
    }
  }
  return all;
}

FirstCase find_first_case(Sampler& sampler, const Reader& reader) {
  sampler.assume(params_of(reader.first_reading()));
  return FirstCaseFinder(sampler, reader).find();
}

void report_layout(Sampler& sampler, const Reader& reader, const FirstCase& first,
                   Findings& findings) {
  if (!sampler.access().in_layout || !sampler.variant().has_layout()) {
    return;
  }
  const Layouts layouts(sampler);
  const Setup& setup = first.sample.setup;
  std::string text = layouts.describe(setup.layout, first.sample);
  const auto is_single_head = [&](const auto& size) {
    return size.second == 1 && sampler.variant().find_dim(size.first)->counts_heads();
  };
  if (!first.is_explained) {
    text = "not known for sure. The nearest is " + text;
  } else if (setup.layout.empty() && layouts.of_inputs().size() > 1 &&
             std::ranges::any_of(setup.sizes, is_single_head)) {
    Setup other = setup;
    other.layout = {"bshd"};
    const Sample sample = sampler.run(other);
    if (!sample.outputs.empty() && reader.fit(sample, first.reading) == Fit::right) {
      text = "the two orders cannot be told apart with one head";
    }
  }
  findings.lines.push_back({"layout", text});
  for (const std::string& item : setup.layout) {
    findings.state({"--layout", item});
  }
}

}  // namespace attncheck::conventions
