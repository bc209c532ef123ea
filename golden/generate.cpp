#include "golden/generate.h"

#include <algorithm>
#include <mutex>
#include <sstream>

#include "core/error.h"
#include "core/hash.h"
#include "core/parallel.h"
#include "core/presentations/presentation.h"
#include "core/stored/requests.h"
#include "core/stored/stored.h"
#include "golden/answers.h"
#include "golden/designs/sketch.h"
#include "properties/gate/specialties.h"

namespace attncheck::golden {
namespace {

struct Job {
  const Family* family;
  const Design* design;
  DType dtype;
  const TypesByName* types;
  Entry entry = {};
  std::string file = {};
  std::string objection = {};

  std::string id() const {
    Names words = {family->variant, design->name, name_of(dtype)};
    for (const auto& [tensor, type] : *types) {
      words.insert(words.end(), {tensor, stored_name_of(type)});
    }
    return join(words, "-");
  }
};

// Whether --dtype gives one of its tensors a quantized type.
bool has_codes_for(const Specialty& specialty, const TypesByName& types) {
  return std::ranges::any_of(specialty.arguments, [&](const std::string& name) {
    return types.contains(name) && is_quantized(types.at(name));
  });
}

std::vector<Job> plan_jobs(const GenerateOptions& options) {
  const std::vector<DType>& named = options.selection.dtypes;
  const TypesByName& types = options.selection.types;
  const auto is_selected = [&](DType dtype) {
    if (named.empty() && types.contains("q")) {
      return dtype == storage_for(types.at("q"), types);
    }
    return named.empty() ? dtype != DType::f64 : std::ranges::count(named, dtype) > 0;
  };
  const Names& variants =
      options.selection.variants.empty() ? original_variants() : options.selection.variants;
  std::vector<Job> jobs;
  for (const Family& family : all_families()) {
    const Variant& variant = find_variant(family.variant);
    if (!has_types(variant, types)) {
      continue;
    }
    const Limits limits{.params = with_type_params(variant, types, options.selection.params),
                        .needed = options.selection.always};
    for (const Design& design : family.designs) {
      if (design.gradients && always_stores(variant, limits)) {
        continue;
      }
      const bool is_asked_for =
          design.specialty.empty() ||
          has_codes_for(*variant.find_specialty(design.specialty), types) ||
          variant.is_requested(design.specialty, limits.needed, limits.params);
      const bool wanted = contains(variants, family.variant) && is_asked_for &&
                          (design.promise.empty() || contains(options.promises, design.promise));
      for (const DType dtype : kFloatTypes) {
        if (wanted && is_selected(dtype) && std::ranges::count(design.not_in, dtype) == 0) {
          jobs.push_back({&family, &design, dtype, &types});
        }
      }
    }
  }
  return jobs;
}

Problem with_float_types(const Problem& problem, TypesByName types) {
  std::erase_if(types, [&](const auto& asked) {
    const bool is_absent = contains(problem.absent, asked.first);
    return is_absent || is_quantized(asked.second);
  });
  return types.empty() ? problem : with_types(problem, {.by_name = types});
}

void make_vector(Job& job, const GenerateOptions& options) {
  const Selection& selection = options.selection;
  const Variant& variant = find_variant(job.family->variant);
  Sketch sketch(*job.family, *job.design, job.dtype, options.seed, selection.dims,
                with_type_params(variant, selection.types, selection.params_for(variant)));
  job.family->draw(sketch);
  sketch.store(selection.always, selection.types);
  const Problem problem = selection.with_needs(with_float_types(sketch.finish(), selection.types),
                                               mix(options.seed, job.id()));
  require_affordable(problem);
  Case vector = with_answers(problem, options.contract);
  const Problem stored = as_stored(as_read(problem));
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
    } catch (const Unsupported& obstacle) {
      jobs[i].objection = obstacle.what();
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
