#include "tools/python/native_own.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "core/contract.h"
#include "core/error.h"
#include "judge/sampled.h"
#include "reports/json.h"
#include "reports/views.h"
#include "tools/cli/session.h"

namespace attncheck::cli {
namespace {

namespace nb = nanobind;

using Doubles = nb::ndarray<const double, nb::c_contig, nb::device::cpu>;
// Name, type, got, expected, budget, sigma, magnitude and the number of independent rows.
using LentOutput =
    std::tuple<std::string, std::string, Doubles, Doubles, Doubles, Doubles, Doubles, double>;

Judgement judge_lent(const std::vector<LentOutput>& lent, bool graded) {
  std::vector<SampledOutput> outputs;
  for (const auto& [name, dtype, got, expected, budget, sigma, magnitude, rows] : lent) {
    const auto span_of = [size = expected.size()](const Doubles& array) {
      if (array.size() != size) {
        throw std::invalid_argument("an output and its allowance differ in size");
      }
      return std::span(array.data(), size);
    };
    const auto copy_of = [&](const Doubles& array) {
      return std::vector(span_of(array).begin(), span_of(array).end());
    };
    outputs.push_back({.name = name,
                       .dtype = parse_float_type(dtype),
                       .shape = Shape(expected.shape_ptr(), expected.shape_ptr() + expected.ndim()),
                       .got = span_of(got),
                       .expected = span_of(expected),
                       .allowance = {.budget = copy_of(budget),
                                     .sigma = copy_of(sigma),
                                     .magnitude = copy_of(magnitude),
                                     .independent_rows = rows,
                                     .may_lean = true}});
  }
  const nb::gil_scoped_release unlocked;
  return judge_sampled(outputs, graded);
}

// A gate's report, filled in by a run that Python drives.
class Tally {
 public:
  Tally(const std::string& command, const Names& arguments, uint64_t seed,
        std::map<std::string, Names> words, const std::string& variant,
        const std::string& implementation)
      : session_(options_of(command, arguments, seed, std::move(words))),
        variant_(variant),
        implementation_(implementation) {
    session_.report().gate = GateSummary{.seed = seed, .notes = Names()};
  }

  void count(const std::string& dtype, const std::string& property, const Judgement& judgement) {
    auto& cells = gate().cells;
    auto cell = std::ranges::find_if(
        cells, [&](const Cell& one) { return one.dtype == dtype && one.property == property; });
    if (cell == cells.end()) {
      cell = cells.insert(cell, Cell{variant_, implementation_, dtype, property});
    }
    ++cell->counts[judgement.outcome];
    if (judgement.outcome == Outcome::skipped && cell->skip_reason.empty()) {
      cell->skip_reason = judgement.reason;
    }
    double share = 0;
    for (const OutputScore& score : judgement.scores) {
      share = std::max(share, score.worst_share);
      cell->worst_grade = std::max(cell->worst_grade, score.grade.value_or(0));
    }
    if (!judgement.scores.empty()) {
      cell->worst_share = std::max(cell->worst_share, share);
      add_share(cell->shares, share);
    }
  }

  void count_case(const std::string& probe) {
    gate().planned_cases = ++gate().cases;
    ++gate().exercised[variant_][probe];
    ++gate().oracles["the reference function in f64"];
    gate().budget_kinds[variant_] = "ensemble";
  }

  void add_failure(Failure failure) {
    failure.variant = variant_;
    failure.implementation = implementation_;
    failure.all_dtypes = {failure.dtype};
    gate().failures.push_back(std::move(failure));
  }

  void show_progress(int64_t done, int64_t planned) { session_.show_progress(done, planned); }

  // The report as text and as JSON.
  std::pair<std::string, std::string> finish(Verdict verdict, const std::string& reason,
                                             const Names& notes, const std::string& contract,
                                             const std::string& device) {
    Report& report = session_.report();
    report.verdict = verdict;
    report.reason = reason;
    report.implementations = {{implementation_, contract, device, std::nullopt}};
    gate().notes = notes;
    session_.clear_progress();
    session_.stop_clock();
    session_.write_views();
    return {as_utf8(to_terminal_text(report)), to_json_text(report)};
  }

 private:
  static Options options_of(const std::string& command, const Names& arguments, uint64_t seed,
                            std::map<std::string, Names> words) {
    const auto last = [&](const char* name) {
      return words[name].empty() ? "" : words[name].back();
    };
    Options options;
    options.command = command;
    options.arguments = arguments;
    options.seed = seed;
    options.inputs = words["input"];
    options.properties = words["property"];
    options.required = words["require"];
    options.precision = last("precision");
    options.gradients = last("gradients") == "True";
    options.untrusted = last("untrusted") == "True";
    options.report = last("report");
    options.junit = last("junit");
    options.markdown = last("markdown");
    options.html = last("html");
    return options;
  }

  GateSummary& gate() { return *session_.report().gate; }

  Session session_;
  std::string variant_;
  std::string implementation_;
};

// The members of an ensemble in Python follow these fields, and would ignore any other.
Precision roundings_of(const std::string& contract, const std::string& storage) {
  const Precision whole = Contract::parse(contract).for_storage(parse_float_type(storage));
  const Precision known = {.storage = whole.storage,
                           .formats = whole.formats,
                           .truncates_outputs = whole.truncates_outputs,
                           .flushes_f16 = whole.flushes_f16};
  if (known != whole) {
    refuse("precision: '{}' is for the built-in variants, and not for a PyTorch reference",
           contract);
  }
  return known;
}

void bind_contracts(nb::module_& module) {
  nb::class_<Format>(module, "Format")
      .def_ro("unit", &Format::unit)
      .def_ro("tiny", &Format::tiny)
      .def_ro("largest", &Format::largest)
      .def_ro("truncates", &Format::truncates)
      .def_ro("flushes", &Format::flushes);
  nb::enum_<Role>(module, "Role")
      .value("operand", Role::operand)
      .value("query", Role::query)
      .value("summand", Role::summand)
      .value("score", Role::score)
      .value("accumulator", Role::accumulator)
      .value("state", Role::state)
      .value("tanh", Role::tanh)
      .value("intermediate", Role::intermediate)
      .value("exp", Role::exp)
      .value("values", Role::values);
  nb::class_<Precision>(module, "Precision")
      .def("__init__",
           [](Precision* self, const std::string& contract, const std::string& storage) {
             new (self) Precision(roundings_of(contract, storage));
           })
      .def("of_role", [](const Precision& self, Role role) { return self[role]; })
      .def("of_type", [](const Precision& self, const std::string& dtype) {
        return self.of_output(parse_float_type(dtype));
      });
  module.def("ladder", [](const std::string& storage) {
    Names names;
    for (const Contract& rung : Contract::ladder(parse_float_type(storage))) {
      names.push_back(rung.name());
    }
    return names;
  });
}

void bind_findings(nb::module_& module) {
  nb::enum_<Verdict> verdicts(module, "Verdict");
  for (const Verdict verdict : {Verdict::pass, Verdict::fail, Verdict::inconclusive}) {
    verdicts.value(name_of(verdict).c_str(), verdict);
  }
  nb::class_<Judgement>(module, "Judgement")
      .def("__init__",
           [](Judgement* self, const std::string& outcome, const std::string& reason,
              const std::string& symptom) {
             const auto* found =
                 std::ranges::find(kOutcomes, outcome, [](Outcome one) { return name_of(one); });
             if (found == std::end(kOutcomes)) {
               throw std::invalid_argument("unknown outcome " + outcome);
             }
             new (self) Judgement{.outcome = *found, .reason = reason, .symptom = symptom};
           })
      .def_prop_ro("outcome", [](const Judgement& self) { return name_of(self.outcome); })
      .def_ro("reason", &Judgement::reason)
      .def_ro("symptom", &Judgement::symptom);
  nb::class_<PictureAxis>(module, "PictureAxis")
      .def(nb::init<std::string, int64_t, int64_t, int64_t>());
  nb::class_<Picture>(module, "Picture")
      .def(nb::init<std::string, std::string, PictureAxis, PictureAxis,
                    std::vector<std::vector<double>>>());
  nb::class_<Failure>(module, "Failure")
      .def(nb::init<>())
      .def_rw("fails_gate", &Failure::fails_gate)
      .def_rw("property", &Failure::property)
      .def_rw("probe", &Failure::probe)
      .def_rw("dtype", &Failure::dtype)
      .def_rw("count", &Failure::count)
      .def_rw("first_case", &Failure::first_case)
      .def_rw("message", &Failure::message)
      .def_rw("diagnosis", &Failure::diagnosis)
      .def_rw("smallest", &Failure::smallest)
      .def_rw("file", &Failure::file)
      .def_rw("replay", &Failure::replay)
      .def_rw("symptom", &Failure::symptom)
      .def_rw("pictures", &Failure::pictures)
      .def_rw("warning", &Failure::warning)
      .def_rw("advised_contract", &Failure::advised_contract);
}

}  // namespace

void bind_own_variants(nb::module_& module) {
  bind_contracts(module);
  bind_findings(module);
  module.def("judge_sampled", &judge_lent);
  nb::class_<Tally>(module, "Tally")
      .def(nb::init<const std::string&, const Names&, uint64_t, std::map<std::string, Names>,
                    const std::string&, const std::string&>())
      .def("count", &Tally::count)
      .def("count_case", &Tally::count_case)
      .def("add_failure", &Tally::add_failure)
      .def("show_progress", &Tally::show_progress)
      .def("finish", &Tally::finish);
}

}  // namespace attncheck::cli
