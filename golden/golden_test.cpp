#include <gtest/gtest.h>

#include <fstream>
#include <set>

#include "core/parallel.h"
#include "core/testing.h"
#include "golden/designs/design.h"
#include "golden/folder.h"
#include "golden/stored_vector.h"
#include "golden/verify.h"
#include "optimized/builtins.h"
#include "selftest/faults/catalogue.h"
#include "selftest/faults/selection.h"

namespace attncheck::golden {
namespace {

using testing::mentions;
using testing::refused;

// A suite on disk.
class Written {
 public:
  explicit Written(const GenerateOptions& options) : suite(generate_suite(options)) {
    write_suite(path(), suite);
  }

  const std::filesystem::path& path() const { return folder_.path(); }

  std::vector<StoredVector> vectors() const {
    std::vector<StoredVector> loaded;
    loaded.reserve(suite.entries.size());
    for (const Entry& entry : suite.entries) {
      loaded.push_back(load_vector(path(), entry));
    }
    return loaded;
  }

  Report verify(const VerifyOptions& options = {}) const {
    Report report;
    verify_suite(path(), options, report);
    return report;
  }

  Suite suite;

 private:
  testing::ScratchFolder folder_;
};

TEST(Golden, MatchesTheCommittedManifest) {
  const Suite suite = generate_suite({});
  const auto folder = std::filesystem::path(ATTNCHECK_TEST_DATA) / "../golden";
  const std::vector<Entry> committed = read_manifest(folder);
  Names changed;
  for (const Entry& entry : suite.entries) {
    if (std::ranges::count(committed, entry.sha256, &Entry::sha256) == 0) {
      changed.push_back(entry.id);
    }
  }
  EXPECT_TRUE(to_manifest_text(suite.entries) == Bytes::map(folder / kManifestName).text())
      << changed.size() << " vectors differ: " << join(changed).substr(0, 2000)
      << "\nIf the reference, a budget or a design was meant to change, run\n"
         "  cmake --build build --target refresh_golden_manifest";
}

TEST(Golden, GivesTheSameBytesOnAnyNumberOfThreads) {
  const GenerateOptions options{.selection = {.dtypes = {DType::f32}}, .seed = 5};
  set_thread_count(1);
  const Suite alone = generate_suite(options);
  set_thread_count(3);
  EXPECT_TRUE(generate_suite(options).files == alone.files);
}

TEST(Golden, HasEveryVariantAndOptionInEveryType) {
  const Written written({});
  EXPECT_EQ(written.suite.left_out, Names());
  EXPECT_GE(written.suite.entries.size(), 200U);
  EXPECT_LT(join(written.suite.files, "").size(), 20U << 20);

  std::map<std::string, std::set<std::string>> values;
  for (const StoredVector& vector : written.vectors()) {
    const std::string where = vector.problem.variant->name + name_of(vector.problem.storage);
    for (const ParamSpec& spec : vector.problem.variant->params) {
      if (!spec.only_judges) {
        values[where + spec.name].insert(vector.problem.params.text(spec.name));
      }
    }
    for (const TensorSpec& spec : vector.problem.input_specs) {
      values[where].insert(spec.name);
    }
  }
  // The outside cases use every optional tensor.
  for (const auto& file : testing::vector_files()) {
    const Problem outside = validate(load_case(file));
    for (const std::string dtype : {"f32", "f16", "bf16"}) {
      const std::string where = outside.variant->name + dtype;
      for (const ParamSpec& spec : outside.variant->params) {
        const size_t wanted =
            spec.only_judges || spec.on_request ? 0 : std::max<size_t>(2, spec.words.size());
        EXPECT_GE(values[where + spec.name].size(), wanted) << where << " " << spec.name;
      }
      for (const TensorSpec& spec : outside.input_specs) {
        EXPECT_TRUE(!spec.optional || values[where].contains(spec.name))
            << where << " " << spec.name;
      }
    }
  }
}

TEST(Golden, HasAFamilyForEachOriginalVariant) {
  Names families;
  for (const Family& family : all_families()) {
    families.push_back(family.variant);
  }
  for (const std::string& variant : original_variants()) {
    EXPECT_TRUE(contains(families, variant)) << variant;
  }
}

// It asks for no specialty, since those have vectors of their own.
bool is_paged(const Implementation& kernel) {
  const Names& forms = kernel.traits().asks_for;
  const auto is_specialty = [](const std::string& name) {
    return contains(specialty_names(), name);
  };
  return contains(forms, "block_table") && std::ranges::none_of(forms, is_specialty);
}

TEST(Golden, PassesCorrectKernelsUnderTheirContracts) {
  uint64_t seed = 0;
  for (const std::string name : {"strict", "fused", "tf32", "eager"}) {
    const Contract contract = Contract::parse(name);
    VerifyOptions options;
    for (const auto& kernels : {builtin_implementations(), control_kernels()}) {
      for (const ImplementationPtr& kernel : kernels) {
        const Traits& traits = kernel->traits();
        const bool has_other_vectors =
            (!traits.asks_for.empty() && std::ranges::count(control_kernels(), kernel) > 0) ||
            traits.variants == Names{"cache_append"};
        if (traits.contract.name() == name && !traits.unavailable && !has_other_vectors) {
          options.candidates.push_back({kernel, contract});
        }
      }
    }
    ASSERT_FALSE(options.candidates.empty());
    const Report report =
        Written({.contract = contract, .promises = {kHiddenNan}, .seed = seed++}).verify(options);
    EXPECT_EQ(report.verdict, Verdict::pass) << name << ": " << report.reason;
    for (const Failure& failure : report.gate->failures) {
      ADD_FAILURE() << failure.implementation << " " << failure.probe << ": " << failure.message;
    }
  }
}

// A file of results shows no strides, no memory and no second run, and its vectors are small and
// read no NaN.
bool shows_in_a_result(const FaultyKernel& fault) {
  const Names in_memory = {"short-query-strides-ignored",   "value-uses-key-strides",
                           "query-scaled-in-place",         "writes-past-output",
                           "linear-state-updated-in-place", "softmax-backward-strides-ignored"};
  return contains(original_variants(), fault.variant) && fault.kind != "repeatability" &&
         fault.kind != "memory" && fault.kind != "real shapes" && fault.kind != "visible NaN" &&
         !fault.implementation->traits().contract.quantization().any() &&
         fault.name != "softmax-backward-order-varies" && !contains(in_memory, fault.name);
}

bool is_caught(const FaultyKernel& fault, const std::vector<StoredVector>& vectors) {
  return std::ranges::all_of(fault.dtypes, [&](DType dtype) {
    return std::ranges::any_of(vectors, [&](const StoredVector& vector) {
      if (vector.problem.storage != dtype || vector.problem.variant->name != fault.variant) {
        return false;
      }
      const Execution execution = execute(*fault.implementation, vector.problem);
      return execution.done() && mark_outputs(vector, execution.outputs).outcome == Outcome::fail;
    });
  });
}

TEST(Golden, CatchesMostFaults) {
  const GenerateOptions keeping_all{.contract = Contract::strict(), .promises = {kHiddenNan}};
  for (const GenerateOptions& options : {GenerateOptions(), keeping_all}) {
    const std::vector<StoredVector> vectors = Written(options).vectors();
    Names missed;
    size_t faults = 0;
    for (const FaultyKernel& fault : faulty_kernels()) {
      // Pages and specialties have vectors of their own.
      const bool counts =
          shows_in_a_result(fault) && fault.implementation->traits().asks_for.empty();
      faults += counts ? 1 : 0;
      if (counts && !is_caught(fault, vectors)) {
        missed.push_back(fault.name);
      }
    }
    fmt::print("{}: caught {} of {} ({} in the catalogue). Missed: {}\n", options.contract.name(),
               faults - missed.size(), faults, faulty_kernels().size(), join(missed));
    EXPECT_LE(100 * missed.size(), 15 * faults);
  }
}

TEST(Golden, SpecialtyVectorsPassTheirControlsAndCatchMostSelectionFaults) {
  VerifyOptions options;
  for (const ImplementationPtr& control : faults::selection_controls()) {
    options.candidates.push_back({control, Contract::fused()});
  }
  std::vector<FaultyKernel> uncaught = faults::selection_faults();
  const size_t total = uncaught.size();
  for (const std::string& specialty : options.candidates[0].implementation->traits().asks_for) {
    const Written written(
        {.selection = {.variants = {"softmax"}, .dtypes = {DType::bf16}, .always = {specialty}}});
    EXPECT_EQ(written.verify(options).verdict, Verdict::pass) << specialty;
    const std::vector<StoredVector> vectors = written.vectors();
    std::erase_if(uncaught, [&](FaultyKernel fault) {
      fault.dtypes = {DType::bf16};
      return is_caught(fault, vectors);
    });
  }
  Names missed;
  std::ranges::transform(uncaught, std::back_inserter(missed), &FaultyKernel::name);
  fmt::print("caught {} of {}. Missed: {}\n", total - missed.size(), total, join(missed));
  EXPECT_LE(100 * missed.size(), 15 * total);
}

TEST(Golden, PagedVectorsPassThePagedControlsAndCatchHalfOfThePagingFaults) {
  const Written written(
      {.selection = {.variants = {"softmax"}, .dtypes = {DType::bf16}, .always = {"block_table"}}});
  VerifyOptions options;
  for (const ImplementationPtr& control : control_kernels()) {
    if (is_paged(*control)) {
      options.candidates.push_back({control, Contract::fused()});
    }
  }
  ASSERT_FALSE(options.candidates.empty());
  EXPECT_EQ(written.verify(options).verdict, Verdict::pass);
  const std::vector<StoredVector> vectors = written.vectors();
  Names missed;
  size_t faults = 0;
  for (FaultyKernel fault : faulty_kernels()) {
    fault.dtypes = {DType::bf16};
    faults += is_paged(*fault.implementation) ? 1 : 0;
    if (is_paged(*fault.implementation) && !is_caught(fault, vectors)) {
      missed.push_back(fault.name);
    }
  }
  fmt::print("caught {} of {}. Missed: {}\n", faults - missed.size(), faults, join(missed));
  EXPECT_LE(2 * missed.size(), faults);
}

TEST(Golden, StaysInsideTheShapesAndParametersThatAreAskedFor) {
  const Selection selection{.dtypes = {DType::f64},
                            .dims = DimRules::parse({"D=8", "Dv=D", "Lq=4n", "Hq=2", "B=1", "A0=5",
                                                     "Lk=1..64", "L=1..40"}),
                            .params = Params::from_assignments({"align=bottom_right", "layers=2"})};
  std::set<std::string> variants;
  for (const StoredVector& vector : Written({selection}).vectors()) {
    variants.insert(vector.problem.variant->name);
    EXPECT_TRUE(selection.dims.allows_all(vector.problem.dims)) << vector.entry.id;
    EXPECT_EQ(selection.params.conflicts(vector.entry.description.nested("params")), Names());
  }
  EXPECT_EQ(variants.size(), original_variants().size());
}

TEST(Golden, HasVectorsOfCacheAppendThatCatchItsFaults) {
  const Written written({.selection = {.variants = {"cache_append"}, .dtypes = {DType::bf16}}});
  EXPECT_EQ(written.suite.left_out, Names());
  const std::vector<StoredVector> vectors = written.vectors();
  Names missed;
  for (FaultyKernel fault : faulty_kernels()) {
    fault.dtypes = {DType::bf16};
    if (fault.kind == "cache writes" && !is_caught(fault, vectors)) {
      missed.push_back(fault.name);
    }
  }
  // Vectors are short and contiguous, and hold only one NaN.
  EXPECT_EQ(missed, (Names{"append-one-grid-of-tokens", "append-token-strides-ignored",
                           "append-stale-nan-rewritten"}));
}

TEST(Golden, HasVectorsOfQuantizedPoolsThatCatchTheirFaults) {
  std::vector<StoredVector> vectors;
  for (const Names& always : {Names(), Names{"k_descale", "v_descale"}}) {
    Selection selection{.variants = {"cache_append"}, .dtypes = {DType::bf16}, .always = always};
    selection.types = {{"k_cache", DType::e4m3}, {"v_cache", DType::e4m3fnuz}};
    std::ranges::move(Written({.selection = selection}).vectors(), std::back_inserter(vectors));
  }
  for (FaultyKernel fault : faulty_kernels()) {
    fault.dtypes = {DType::bf16};
    EXPECT_TRUE(fault.kind != "quantizing writes" || is_caught(fault, vectors)) << fault.name;
  }
}

TEST(Golden, RefusesShapesThatLeaveNoVector) {
  const Selection selection{{"softmax"}, {}, DimRules::parse({"Lq=65536", "Lk=65536", "D=128"})};
  EXPECT_TRUE(refused([&] { generate_suite({selection}); }, "past the limit"));
}

TEST(Golden, NamesTheFileWhicheverBitIsFlipped) {
  const Selection one_variant{{"transformer_layer"}, {DType::f16}};
  Written written({one_variant});
  written.suite.entries.resize(1);
  write_suite(written.path(), written.suite);
  for (const std::string& name : {written.suite.entries[0].file, std::string(kManifestName)}) {
    const std::string whole(Bytes::map(written.path() / name).text());
    // Every bit of the manifest. For a vector, every bit is the same to SHA-256.
    const size_t step = name == kManifestName ? 1 : 397;
    for (size_t bit = 0; bit < 8 * whole.size(); bit += step) {
      std::string flipped = whole;
      flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
      std::fstream(written.path() / name) << flipped;
      std::string complaint;
      try {
        complaint = written.verify().reason;
      } catch (const InputError& error) {
        complaint = error.what();
      }
      ASSERT_TRUE(mentions(complaint, name)) << "bit " << bit;
    }
    std::fstream(written.path() / name) << whole;
    EXPECT_EQ(written.verify().verdict, Verdict::pass);
  }
}

TEST(Golden, JudgesNaNAndInfinityByClass) {
  const Written written({.selection = {{"softmax"}, {DType::f32}, DimRules::parse({"Lk=7"})}});
  const auto entry = std::ranges::find(written.suite.entries, "softmax-empty-rows-f32", &Entry::id);
  const StoredVector vector = load_vector(written.path(), *entry);
  const auto outcome_with = [&](const std::string& output, const Shape& index, double value) {
    TensorMap outputs = vector.expected;
    outputs[output] = outputs[output].clone();
    outputs[output].set(index, value);
    return mark_outputs(vector, outputs).outcome;
  };
  EXPECT_EQ(outcome_with("lse", {0, 0, 1}, -INFINITY), Outcome::pass);
  for (const double wrong : {double{INFINITY}, double{NAN}, -1e30}) {
    EXPECT_EQ(outcome_with("lse", {0, 0, 1}, wrong), Outcome::fail);
    EXPECT_EQ(outcome_with("out", {0, 0, 0, 0}, wrong), Outcome::fail);
  }
}

}  // namespace
}  // namespace attncheck::golden
