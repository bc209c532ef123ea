#include "properties/gate/gate.h"

#include <gtest/gtest.h>

#include "core/parallel.h"
#include "core/testing.h"
#include "optimized/builtins.h"
#include "properties/gate/counterexample.h"
#include "properties/gate/explain.h"
#include "reports/text.h"

namespace attncheck {
namespace {

using testing::mentions;

const Implementation& loop() {
  return **std::ranges::find(builtin_implementations(), "loop", &Implementation::name);
}

// `loop`, with `before` changing what it is given and `after` what it returns.
Candidate tampered(const std::function<void(Case&)>& before, const Kernel& after = {}) {
  KernelTable kernels;
  for (const std::string& variant : variant_names()) {
    kernels[variant] = [=](const Problem& problem, const TensorMap& outputs) {
      Case changed = problem.to_case();
      changed.params = problem.params;
      if (before) {
        before(changed);
      }
      loop().run(validate(changed), outputs);
      if (after) {
        after(problem, outputs);
      }
    };
  }
  return {make_implementation({.name = "my kernel"}, kernels), Contract::fused()};
}

Report run(const std::vector<Candidate>& candidates, GateOptions options) {
  options.dtypes = {DType::f32};
  options.cases = options.cases.value_or(40);
  Report report{.gate = run_gate(candidates, options)};
  decide(report, options, {candidates[0].name()});
  return report;
}

std::map<std::string, int64_t> counts_of(const Report& report) {
  std::map<std::string, int64_t> counts;
  for (const Cell& cell : report.gate->cells) {
    for (const auto& [outcome, count] : cell.counts) {
      counts[cell.variant + cell.property + name_of(outcome)] += count;
    }
  }
  return counts;
}

void scale_one_percent_off(Case& given) {
  given.params = given.params.with_real("scale", 1.01 * given.params.real("scale"));
}

TEST(Gate, TheBuiltInsTakeANegativeScale) {
  GateOptions options{.variants = {"softmax"}, .dtypes = {DType::f32, DType::bf16}, .cases = 24};
  options.params = Params::from_assignments({"scale=-0.25"});
  options.dims = DimRules::parse({"Lq=1..100", "Lk=1..100"});
  std::vector<Candidate> candidates;
  for (const ImplementationPtr& implementation : builtin_implementations()) {
    candidates.push_back({implementation, Contract::strict()});
  }
  std::erase_if(candidates, [](const Candidate& candidate) { return candidate.name() == "cuda"; });
  const GateSummary summary = run_gate(candidates, options);
  EXPECT_GE(summary.cases, 64);
  EXPECT_TRUE(summary.failures.empty()) << summary.failures.front().message;
}

TEST(Gate, ThreadsAndShardsDoNotChangeTheCases) {
  const std::vector<Candidate> kernel = {tampered(scale_one_percent_off)};
  GateOptions options{.variants = {"linear"}, .explains = [](const Candidate&) { return false; }};
  set_thread_count(1);
  const auto whole = counts_of(run(kernel, options));
  set_thread_count(3);
  std::map<std::string, int64_t> merged;
  options.shards = 3;
  for (options.shard = 1; options.shard <= 3; ++options.shard) {
    for (const auto& [key, count] : counts_of(run(kernel, options))) {
      merged[key] += count;
    }
  }
  EXPECT_GT(whole.at("linearagreementfail"), 0);
  EXPECT_EQ(merged, whole);
}

TEST(Gate, AShardSeesEveryProbe) {
  GateOptions options{.variants = {"fractal"}, .dims = DimRules::parse({"L=1..4"})};
  options.properties = {"agreement"};
  options.cases = 400;
  const std::vector<Probe>& probes = suite_for("fractal").probes;
  // Dealing in turn would then give each shard one probe.
  options.shards = std::ssize(probes);
  const Report report = run({tampered({})}, options);
  for (const Probe& probe : probes) {
    EXPECT_TRUE(report.gate->exercised.at("fractal").contains("probe: " + probe.name))
        << probe.name;
  }
}

TEST(Gate, ForcedCausalityFindsATwoTokenCounterexampleThatReplays) {
  const testing::ScratchFolder folder;
  const Candidate kernel = tampered({});
  GateOptions options{.variants = {"hybrid"},
                      .properties = {"causality"},
                      .params = Params::parse(R"({"linear_scope": "all"})"),
                      .failure_folder = folder.path()};
  const Report report = run({kernel}, options);
  ASSERT_EQ(report.gate->failures.size(), 1);
  const Failure& failure = report.gate->failures[0];
  EXPECT_TRUE(mentions(failure.replay, "--impl 'my kernel'"));
  const Counterexample example = load_counterexample(failure.file);
  EXPECT_EQ(example.problem.dim("L") + example.problem.dim("P"), 2);
  EXPECT_EQ(rerun(example, {&kernel})[0].checks.at(0).message, failure.message);

  options.properties.clear();
  EXPECT_EQ(run({kernel}, options).verdict, Verdict::pass);
}

TEST(Gate, PoolingOverAbsentCellsBreaksTheMaskedLattice) {
  const GateOptions options{.variants = {"axial"},
                            .properties = {"masked-lattice"},
                            .params = Params::parse(R"({"pooling": "all"})")};
  EXPECT_TRUE(mentions(run({tampered({})}, options).gate->failures.at(0).message, "padding"));
}

TEST(Gate, EachPropertyFailsAKernelThatBreaksIt) {
  const auto scale_out = [](double factor, double shift) -> Kernel {
    return [=](const Problem&, const TensorMap& outputs) {
      std::vector<double> values = outputs.at("out").values();
      std::ranges::transform(values, values.begin(), [=](double x) { return factor * x + shift; });
      outputs.at("out").assign(values);
    };
  };
  const auto drop = [](const char* input) {
    return [=](Case& given) { given.inputs.erase(input); };
  };
  const Kernel mix_batch = [](const Problem& problem, const TensorMap& outputs) {
    if (problem.dim("B") > 1) {
      outputs.at("out").select(0, 0).copy_from(outputs.at("out").select(0, 1));
    }
  };
  const Kernel scale_lse = [](const Problem&, const TensorMap& outputs) {
    outputs.at("lse").fill(0);
  };
  const auto join_sequences = [](Case& given) {
    given.inputs.erase("cu_seqlens");
    given.inputs.erase("cu_seqlens_k");
  };
  const std::tuple<const char*, const char*, Candidate> broken[] = {
      {"softmax", "weights-sum", tampered({}, scale_out(1.001, 0))},
      {"softmax", "linearity", tampered({}, scale_out(1, 0.001))},
      {"softmax", "hidden-keys", tampered(drop("mask"))},
      {"softmax", "state-carry", tampered({}, scale_lse)},
      {"softmax", "equivalence", tampered(scale_one_percent_off)},
      {"linear", "state-carry", tampered(drop("state_z"))},
      {"gated_delta", "state-carry", tampered(drop("state_s"))},
      {"softmax", "packing", tampered(join_sequences)},
      {"fractal", "state-carry", tampered(drop("state_s"))},
      {"rope", "rotation", tampered({}, scale_out(1.001, 0))},
      {"rmsnorm", "independence", tampered({}, mix_batch)},
      {"axial_contract", "masked-lattice", tampered({}, scale_out(1.001, 0))},
      {"axial", "masked-lattice", tampered({}, scale_out(1, 1e-9))}};
  // eigen, which asks for no pages and no specialties.
  const Candidate right{builtin_implementations()[1], Contract::strict()};
  for (const auto& [variant, property, kernel] : broken) {
    const Report report =
        run({kernel, right}, {.variants = {variant},
                              .properties = {property},
                              .cases = 20,
                              .explains = [](const Candidate&) { return false; }});
    ASSERT_EQ(report.gate->failures.size(), 1) << variant << " " << property;
    EXPECT_EQ(report.gate->failures[0].implementation, "my kernel");
    EXPECT_EQ(report.gate->failures[0].property, property);
  }
}

TEST(Gate, ChecksPackingInAKernelThatTakesNothingElse) {
  const Candidate kernel = tampered([](Case& given) {
    if (!given.inputs.contains("cu_seqlens")) {
      throw Unsupported("it needs cu_seqlens");
    }
  });
  const GateOptions options{.variants = {"gated_delta"}, .properties = {"packing"}, .cases = 12};
  EXPECT_EQ(run({kernel}, options).verdict, Verdict::pass);
}

TEST(Gate, ABrokenPromiseIsAFindingUnlessRequired) {
  Candidate kernel = tampered({}, [](const Problem& problem, const TensorMap& outputs) {
    const Tensor& out = outputs.at("out");
    if (problem.dim("B") > 1 && out.size() > 0) {
      const Shape last = unravel(out.size() - 1, out.shape());
      out.set(last, out.at(last) + ulp_of(DType::f32, out.at(last)));
    }
  });
  const GateOptions options{.variants = {"swiglu"}, .properties = {"batch-invariance"}};
  const Report report = run({kernel}, options);
  EXPECT_EQ(report.verdict, Verdict::pass);
  EXPECT_FALSE(report.gate->failures.at(0).fails_gate);
  kernel.required = {"batch-invariance"};
  EXPECT_EQ(run({kernel}, options).verdict, Verdict::fail);
}

TEST(Gate, ShrinksInsideTheLimitsGroupsRepeatsAndNamesTheScale) {
  std::atomic<bool> outside = false;
  const Candidate kernel =
      tampered(scale_one_percent_off, [&](const Problem& problem, const TensorMap&) {
        outside = outside || problem.dim("D") % 8 != 0 || problem.dim("Lq") % 4 != 0;
      });
  const Report report =
      run({kernel}, {.variants = {"softmax"}, .dims = DimRules::parse({"D=8,16", "Lq=4n"})});
  EXPECT_FALSE(outside);
  ASSERT_EQ(report.gate->failures.size(), 1);
  const Failure& failure = report.gate->failures[0];
  EXPECT_GT(failure.count, 10);
  EXPECT_TRUE(mentions(failure.smallest, "Lq=4 "));
  EXPECT_TRUE(mentions(join(failure.diagnosis), "scale 1.01 times"));
}

TEST(Gate, GivesNoVerdictWhenInterruptedOrWhenNothingWasJudged) {
  const Candidate declines = tampered([](Case&) { throw Unsupported("not today"); });
  EXPECT_EQ(run({declines}, {.variants = {"rope"}}).verdict, Verdict::inconclusive);

  std::atomic<bool> interrupted = false;
  const Report report =
      run({tampered({})}, {.variants = {"rope"},
                           .progress = [&](int64_t done, int64_t) { interrupted = done >= 5; },
                           .interrupted = &interrupted});
  EXPECT_EQ(report.verdict, Verdict::inconclusive);
  EXPECT_LT(report.gate->cases, report.gate->planned_cases);
}

TEST(Gate, AnExceptionIsAFailureWithTheKernelsMessage) {
  const Candidate throws = tampered([](Case&) { throw std::runtime_error("illegal address"); });
  EXPECT_TRUE(mentions(run({throws}, {.variants = {"rope"}}).gate->failures.at(0).message,
                       "illegal address"));
}

TEST(Gate, QuotesWhatAShellWouldInterpret) {
  EXPECT_EQ(shell_word("py:a/b.py:f"), "py:a/b.py:f");
  EXPECT_EQ(shell_word("it's $HOME"), R"('it'\''s $HOME')");
}

}  // namespace
}  // namespace attncheck
