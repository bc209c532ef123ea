#include "golden/generate.h"

#include <algorithm>
#include <mutex>
#include <sstream>

#include "core/error.h"
#include "core/hash.h"
#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "golden/answers.h"
#include "golden/designs/sketch.h"

namespace attncheck::golden {
namespace {

struct Job {
  const Family* family;
  const Design* design;
  DType dtype;
  Entry entry = {};
  std::string file = {};
  std::string objection = {};

  std::string id() const { return join({family->variant, design->name, name_of(dtype)}, "-"); }
};

std::vector<Job> plan_jobs(const GenerateOptions& options) {
  const std::vector<DType>& named = options.selection.dtypes;
  const auto is_selected = [&](DType dtype) {
    return named.empty() ? dtype != DType::f64 : std::ranges::count(named, dtype) > 0;
  };
  const Names& variants =
      options.selection.variants.empty() ? original_variants() : options.selection.variants;
  std::vector<Job> jobs;
  for (const Family& family : all_families()) {
    for (const Design& design : family.designs) {
      const bool is_asked_for = design.specialty.empty() ||
                                contains(options.selection.always, design.specialty) ||
                                options.selection.params.has(design.specialty);
      const bool wanted = contains(variants, family.variant) && is_asked_for &&
                          (design.promise.empty() || contains(options.promises, design.promise));
      for (const DType dtype : kFloatTypes) {
        if (wanted && is_selected(dtype) && std::ranges::count(design.not_in, dtype) == 0) {
          jobs.push_back({&family, &design, dtype});
        }
      }
    }
  }
  return jobs;
}

void make_vector(Job& job, const GenerateOptions& options) {
  const Selection& selection = options.selection;
  Sketch sketch(*job.family, *job.design, job.dtype, options.seed, selection.dims,
                selection.params_for(find_variant(job.family->variant)));
  job.family->draw(sketch);
  const Problem problem = selection.with_needs(sketch.finish(), mix(options.seed, job.id()));
  require_affordable(problem);
  Case vector = with_answers(problem, options.contract);
  const Problem& stored = as_read(problem);
  vector.inputs = stored.inputs;
  // The seed is text, because JavaScript would round a number past 2^53.
  vector.annotations = Params()
                           .with_word("id", job.id())
                           .with_word("exposes", job.design->exposes)
                           .with_word("dtype", name_of(job.dtype))
                           .with_word("contract", options.contract.name())
                           .with_word("seed", std::to_string(options.seed));
  for (const std::string& dim : problem.variant->dim_names()) {
    if (stored.dims.contains(dim)) {
      vector.annotations = vector.annotations.with_integer("dims." + dim, stored.dim(dim));
    }
  }
  std::ostringstream stream;
  write_safetensors(stream, file_from(vector));
  job.file = std::move(stream).str();
  job.entry = {job.id(), file_name_of(job.id()), sha256_of(job.file), description_of(vector)};
}

// Of the variant, or of any if the name is empty.
void require_a_vector(const std::vector<Job>& jobs, const std::string& variant) {
  const auto counts = [&](const Job& job) {
    return variant.empty() || job.family->variant == variant;
  };
  const auto is_made = [&](const Job& job) { return counts(job) && job.objection.empty(); };
  if (std::ranges::none_of(jobs, counts)) {
    refuse("there are no golden vectors of {}", variant);
  }
  if (std::ranges::none_of(jobs, is_made)) {
    const Job& first = *std::ranges::find_if(jobs, counts);
    refuse("no vector{} fits the options. For {}: {}", variant.empty() ? "" : " of " + variant,
           first.id(), first.objection);
  }
}

}  // namespace

Suite generate_suite(const GenerateOptions& options) {
  options.selection.require_valid();
  std::vector<Job> jobs = plan_jobs(options);
  std::mutex mutex;
  int64_t done = 0;
  parallel_for(std::ssize(jobs), [&](int64_t i) {
    try {
      make_vector(jobs[i], options);
    } catch (const InputError& error) {
      jobs[i].objection = error.what();
    }
    const std::lock_guard lock(mutex);
    if (options.progress) {
      options.progress(++done, std::ssize(jobs));
    }
  });
  for (const std::string& variant : options.selection.variants) {
    require_a_vector(jobs, variant);
  }
  require_a_vector(jobs, "");
  Suite suite;
  for (Job& job : jobs) {
    if (job.objection.empty()) {
      suite.entries.push_back(job.entry);
      suite.files.push_back(std::move(job.file));
    } else {
      suite.left_out.push_back(job.id() + ": " + job.objection);
    }
  }
  return suite;
}

}  // namespace attncheck::golden
