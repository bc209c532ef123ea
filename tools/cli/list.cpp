#include <fmt/core.h>

#include <algorithm>

#include "golden/designs/design.h"
#include "properties/checks/properties.h"
#include "properties/generators/edges.h"
#include "properties/models/model.h"
#include "reference/table.h"
#include "reports/table.h"
#include "selftest/faults/catalogue.h"
#include "tools/cli/commands.h"
#include "tools/cli/implementations.h"

namespace attncheck::cli {
namespace {

// The optional parts that a variant lacks.
Names absent_parts(const std::string& variant) {
  static const Names kWithOutsideVectors = {
#define ATTNCHECK_VARIANT(name) #name,
#include "testdata/vectors/variants.inc"
  };
  Names absent;
  const auto note = [&](bool is_present, const std::string& part) {
    if (!is_present) {
      absent.push_back(part);
    }
  };
  note(find_variant(variant).is_exact || reference::entry_for(variant).closed_form != nullptr,
       "closed-form budget");
  for (const ImplementationPtr& implementation : listed_implementations()) {
    note(contains(implementation->traits().variants, variant), implementation->name());
  }
  note(std::ranges::count(faulty_kernels(), variant, &FaultyKernel::variant) > 0, "planted faults");
  note(std::ranges::count(golden::all_families(), variant, &golden::Family::variant) > 0,
       "golden vectors");
  note(contains(kWithOutsideVectors, variant), "outside vectors");
  return absent;
}

void print_variants() {
  fmt::print("Variants\n");
  for (const Variant& variant : all_variants()) {
    Names params;
    for (const ParamSpec& spec : variant.params) {
      std::string value = spec.default_value;
      std::erase(value, '"');
      params.push_back(spec.name + (value.empty() ? " (required)" : "=" + value));
    }
    fmt::print("  {}: {}\n    dimensions: {}\n    parameters: {}\n", variant.name, variant.summary,
               join(variant.dim_names(), " "), params.empty() ? "none" : join(params, " "));
    if (const Names absent = absent_parts(variant.name); !absent.empty()) {
      fmt::print("    absent: {}\n", join(absent));
    }
  }
}

void print_implementations() {
  std::vector<Names> rows;
  for (const ImplementationPtr& implementation : listed_implementations()) {
    const Traits& traits = implementation->traits();
    rows.push_back({"", traits.name, traits.contract.name(),
                    traits.unavailable ? "unavailable: " + *traits.unavailable : traits.summary});
  }
  rows.push_back({"", "py:FILE:FUNCTION", "fused", "your Python function"});
  rows.push_back({"", "lib:PATH", "fused", "your shared library, written against attncheck.h"});
  rows.push_back({"", "exec:COMMAND", "fused", "your program, as COMMAND CASE_FILE RESULT_FILE"});
  fmt::print("\nImplementations\n{}", format_table(rows));
}

void print_properties() {
  fmt::print("\nProperties\n");
  for (const Property& property : all_properties()) {
    Names variants;
    for (const Variant& variant : all_variants()) {
      if (property.applies_to(variant)) {
        variants.push_back(variant.name);
      }
    }
    fmt::print("  {}{}: {}\n", property.name, property.is_promise ? " (optional promise)" : "",
               property.summary);
    if (variants.size() < all_variants().size()) {
      fmt::print("    for {}\n", join(variants));
    }
  }
}

void print_models() {
  std::vector<Names> rows;
  for (const Model& model : known_models()) {
    const ModelLayer& attention = model.layers[0];
    rows.push_back({"", model.name,
                    fmt::format("Hq={} Hkv={} D={} Dv={}", attention.heads.at("Hq")[0],
                                attention.heads.at("Hkv")[0], attention.widths.at("D"),
                                attention.widths.at("Dv")),
                    join(model.variants())});
  }
  fmt::print("\nModels, for --model\n{}", format_table(rows));
}

}  // namespace

int list_command(const Options& /*options*/) {
  print_variants();
  print_implementations();
  print_properties();
  print_models();
  fmt::print("\nEdge values, for --without\n  {}\n", join(edge_names()));
  return 0;
}

}  // namespace attncheck::cli
