// The steps of `attncheck probe`, in order.
#include <fmt/core.h>

#include <algorithm>

#include "properties/conventions/account.h"
#include "properties/conventions/arguments.h"
#include "properties/conventions/faults.h"
#include "properties/conventions/findings.h"
#include "properties/conventions/rehearsal.h"
#include "properties/conventions/sizes.h"
#include "properties/variants/suite.h"
#include "reports/text.h"

namespace attncheck::conventions {
namespace {

class Inquiry {
 public:
  explicit Inquiry(const Access& access)
      : sampler_(access),
        reader_(sampler_),
        first_(find_first_case(sampler_, reader_)),
        account_(sampler_, reader_, first_),
        base_(first_.sample.setup) {}

  Findings run() {
    report_layout(sampler_, reader_, first_, findings_);
    // The questions come before the sizes, of which a faulty kernel gets many wrong.
    Findings limits;
    survey_needs(sampler_, base_, limits);
    account_.update(/*are_telling=*/true);
    ask_questions();
    survey_types(sampler_, base_, limits);
    survey_features(sampler_, base_, limits);
    account_.update(/*are_telling=*/true);
    survey_sizes(sampler_, base_, limits);
    account_.update(/*are_telling=*/false);

    std::ranges::copy(limits.stated, std::back_inserter(findings_.stated));
    std::ranges::copy(limits.running, std::back_inserter(findings_.running));
    findings_.notes = limits.notes;
    const OptionList avoiding_errors = unstated_limits();
    account_.report(findings_);
    report_habits();
    std::ranges::copy(limits.lines, std::back_inserter(findings_.lines));
    report_faults_and_contract(avoiding_errors);
    findings_.calls = sampler_.calls();
    return findings_;
  }

 private:
  // Nothing if the kernel is not handed what it names, and it has none of that already.
  std::optional<Setup> setup_for(const Telling& telling) const {
    Setup setup = resized(sampler_, base_,
                          {{Counts::tokens, telling.queries},
                           {Counts::keys, telling.keys},
                           {Counts::channels, telling.channels},
                           {Counts::query_heads, telling.query_heads}});
    const Params params = Params::from_assignments(telling.params);
    for (const std::string& param : params.names()) {
      if (!sampler_.hands(param)) {
        return std::nullopt;
      }
    }
    for (const std::string& tensor : telling.always) {
      if (!sampler_.limits().accepts(tensor)) {
        return std::nullopt;
      }
      if (sampler_.hands(tensor) && !contains(setup.always, tensor)) {
        setup.always.push_back(tensor);
      }
    }
    const std::vector<Probe>& probes = suite_for(sampler_.variant().name).probes;
    if (const auto named = std::ranges::find(probes, telling.probe, &Probe::name);
        named != probes.end()) {
      setup.probe = *named;
    }
    setup.probe.preferred = setup.probe.preferred.with(telling.preferred);
    setup.gains = telling.gains;
    return setup.with(params);
  }

  // A program is told each value, since only that shows whether it has one of its own.
  std::vector<Params> values_to_hand(const Question& question) const {
    const std::string param = question.params()[0];
    const ParamSpec& spec = *std::ranges::find(sampler_.variant().params, param, &ParamSpec::name);
    const bool is_handed = sampler_.is_program() && sampler_.hands(param) && !spec.only_judges;
    return is_handed && !values_of(spec).empty() ? values_of(spec) : std::vector{Params()};
  }

  void ask_questions() {
    for (const Question& question : reader_.questions()) {
      if (!question.output.empty() && !first_.sample.outputs.contains(question.output)) {
        continue;
      }
      std::vector<Attempt> attempts;
      for (const Telling& telling : question.tellings) {
        for (const Params& value : values_to_hand(question)) {
          if (const auto setup = setup_for(telling)) {
            attempts.push_back({question.title, "", {setup->with(value)}});
          }
        }
      }
      sampler_.run(attempts);
      account_.update(/*are_telling=*/true);
    }
    for (const Habit& habit : habits_in(sampler_.variant())) {
      if (const auto setup = setup_for(habit.telling)) {
        sampler_.run(Attempt{habit.title, "", {*setup}});
      }
    }
  }

  // Empty if this result cannot show it.
  std::string habit_in(const Account::Entry& entry, const Habit& habit) const {
    const Problem problem = *entry.sample->read_with(params_of(account_.reading()));
    bool could_deviate = false;
    for (const Convention& other : suite_for(problem.variant->name).conventions(problem)) {
      for (const Habit::Deviation& deviation : habit.deviations) {
        if (other.description.find(deviation.reading) == std::string::npos) {
          continue;
        }
        could_deviate = true;
        Sample reread = *entry.sample;
        reread.handed = other.reading;
        if (entry.fit == Fit::wrong && reader_.fit(reread, {}) == Fit::right) {
          return deviation.meaning;
        }
      }
    }
    return could_deviate && entry.fit == Fit::right ? habit.usual_meaning : "";
  }

  void report_habits() {
    for (const Habit& habit : habits_in(sampler_.variant())) {
      for (const Account::Entry& entry : account_.entries()) {
        const bool shows_it = entry.sample->topic == habit.title && entry.fit != Fit::invalid;
        if (const std::string text = shows_it ? habit_in(entry, habit) : ""; !text.empty()) {
          findings_.lines.push_back({habit.title, text});
        }
      }
    }
  }

  // Those that would leave out the calls that failed. Types are named all together or not at all.
  OptionList unstated_limits() const {
    const auto types_in = [](const OptionList& options) {
      return std::ranges::count(options, "--dtype", &Option::name);
    };
    const bool types_differ = types_in(findings_.stated) != types_in(findings_.running);
    OptionList unstated = findings_.running;
    std::erase_if(unstated, [&](const Option& option) {
      return option.name == "--dtype" ? !types_differ
                                      : std::ranges::count(findings_.stated, option) > 0;
    });
    return unstated;
  }

  void add_faults(const std::vector<LikelyFault>& faults) {
    std::ranges::copy(faults, std::back_inserter(findings_.faults));
  }

  void explain_errors(const OptionList& avoiding_errors) {
    std::string note =
        "`check` counts an error, a crash and a hang as failures, so the command leaves those "
        "cases in. A kernel refuses a case by raising attncheck.Unsupported, returning "
        "ATTNCHECK_UNSUPPORTED or exiting with 77.";
    if (!avoiding_errors.empty() && std::ranges::none_of(sampler_.samples(), &Sample::is_lost)) {
      note += " If it was never meant to take them, you can also state that yourself:\n ";
      for (const Option& option : avoiding_errors) {
        note += fmt::format(" {} {}", option.name, shell_word(option.value));
      }
    }
    findings_.notes.push_back(note);
  }

  void explain_programs_duty() {
    const auto is_wrong_with_feature = [&](const Account::Entry& entry) {
      return entry.fit == Fit::wrong && contains(sampler_.features(), entry.sample->label);
    };
    if (sampler_.is_program() && std::ranges::any_of(account_.entries(), is_wrong_with_feature)) {
      findings_.notes.emplace_back(
          "A program declares nothing, so it has to exit with 77 on a case with a tensor or a "
          "parameter that it does not implement.");
    }
  }

  // No contract lets f64 be computed in less, and those failures would bury the rehearsal's others.
  void leave_out_wrong_f64() {
    const auto is_wrong_f64 = [](const Account::Entry& entry) {
      return entry.sample->setup.dtype == DType::f64 && entry.fit == Fit::wrong;
    };
    if (!first_.is_explained || std::ranges::none_of(account_.entries(), is_wrong_f64) ||
        base_.dtype == DType::f64) {
      return;
    }
    findings_.notes.emplace_back(
        "No contract lets a kernel compute f64 in a narrower type. If it is not meant for f64, let "
        "it refuse that, or name its types with --dtype.");
    if (sampler_.access().types_are_given) {
      return;
    }
    std::erase_if(findings_.running, [](const Option& option) { return option.name == "--dtype"; });
    for (const Account::Entry& entry : account_.entries()) {
      if (entry.sample->topic == kTypes && !is_wrong_f64(entry)) {
        findings_.running.push_back({"--dtype", entry.sample->label});
      }
    }
  }

  std::string describe_contract(const Rehearsal& rehearsal, bool has_wrong_results) {
    const std::string& name = rehearsal.contract.name();
    const Contract& own = sampler_.access().opened.candidate.contract;
    if (rehearsal.is_looser && has_wrong_results) {
      return fmt::format(
          "it seems to round as {} allows. That is not stated while other results are wrong", name);
    }
    if (rehearsal.is_looser) {
      findings_.stated.push_back({"--precision", name});
      return fmt::format("{}: it rounds more than {} allows. {}", name, own.name(),
                         cost_of(rehearsal.contract, sampler_, params_of(account_.reading())));
    }
    if (has_wrong_results || !rehearsal.tightest) {
      return "not known while results are wrong";
    }
    if (rehearsal.is_tighter) {
      findings_.stated.push_back({"--precision", name});
    }
    std::string text = *rehearsal.tightest + " is the tightest that every case met";
    if (!sampler_.access().contract_is_open && own.name() != *rehearsal.tightest) {
      text += fmt::format(". It stays held to {}", own.name());
    }
    return text;
  }

  void report_faults_and_contract(const OptionList& avoiding_errors) {
    const std::vector<LikelyFault> failed = failed_calls(sampler_, params_of(account_.reading()));
    if (!failed.empty()) {
      explain_errors(avoiding_errors);
    }
    explain_programs_duty();
    leave_out_wrong_f64();
    if (std::ranges::any_of(sampler_.samples(), &Sample::is_lost)) {
      add_faults(failed);
      add_faults(wrong_results(account_, sampler_.access().opened.candidate.contract));
      findings_.lines.push_back({"contract", "not known while it crashes or hangs"});
      if (sampler_.was_cut_short()) {
        findings_.notes.emplace_back(
            "Its crashes and hangs took too long to go on, so some limits were not looked for.");
      }
      return;
    }
    const Rehearsal rehearsal = rehearse(sampler_, base_.sizes, findings_.running);
    findings_.rehearsed_cases = rehearsal.cases;
    add_faults(wrong_results(account_, rehearsal.contract));
    bool has_wrong_results = !findings_.faults.empty();
    add_faults(failed);
    for (const Failure& failure : rehearsal.failures) {
      findings_.faults.push_back(fault_in(failure));
      has_wrong_results = has_wrong_results || !failure.symptom.starts_with("crash");
    }
    findings_.lines.push_back({"contract", describe_contract(rehearsal, has_wrong_results)});
    if (!rehearsal.obstacle.empty()) {
      findings_.notes.push_back(
          fmt::format("`check` may give no verdict. In the rehearsal, {}.", rehearsal.obstacle));
    }
  }

  Sampler sampler_;
  Reader reader_;
  FirstCase first_;
  Account account_;
  Setup base_;
  Findings findings_;
};

}  // namespace

Findings find_conventions(const Access& access) {
  return Inquiry(access).run();
}

}  // namespace attncheck::conventions
