#include "properties/conventions/account.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/conventions/arguments.h"

namespace attncheck::conventions {
namespace {

// A search takes some tenths of a second, and a fault makes many results wrong.
constexpr int kMostFutileSearchesInTopic = 2;
constexpr int kMostTopicsSearchedInVain = 5;
// An error of a third of the answer.
constexpr double kWorthAMention = 0.05;

bool is_limited(const Findings& findings, const std::string& param) {
  return std::ranges::any_of(findings.running, [&](const Option& option) {
    return (option.name == "--param" && option.value.starts_with(param + "=")) ||
           option == Option{"--without", param};
  });
}

}  // namespace

Account::Account(Sampler& sampler, const Reader& reader, const FirstCase& first)
    : sampler_(sampler),
      reader_(reader),
      has_footing_(first.is_explained),
      reading_(first.is_explained ? first.reading : reader.first_reading()) {
  sampler.start_from(first.sample);
  sampler.assume(params_of(reading_));
  taken_ = 1;
  entries_.push_back({&sampler.samples()[0], reader.fit(first.sample, reading_), true});
  if (!has_footing_ && first.distance < kWorthAMention &&
      !differences(reading_, first.reading).empty()) {
    Reading changes;
    for (const size_t question : differences(reading_, first.reading)) {
      changes[question] = first.reading.at(question);
    }
    entries_[0].remark =
        fmt::format("{} comes nearest, and does not explain it", params_of(changes).describe());
  }
}

void Account::update(bool are_telling) {
  // Without one right result, further wrong ones would say nothing new.
  for (; has_footing_ && taken_ < sampler_.samples().size(); ++taken_) {
    const Sample& sample = sampler_.samples()[taken_];
    if (!sample.outputs.empty()) {
      entries_.push_back({&sample, reader_.fit(sample, reading_), are_telling});
      if (entries_.back().fit == Fit::wrong) {
        explain(entries_.back());
      }
    }
  }
  sampler_.assume(params_of(reading_));
}

bool Account::may_search(const Sample& sample) const {
  if (sample.topic == kTypes || sample.topic == kEdges || reader_.questions().empty()) {
    return false;
  }
  const auto futile = futile_searches_.find(sample.topic);
  return futile != futile_searches_.end() ? futile->second < kMostFutileSearchesInTopic
                                          : futile_searches_.size() < kMostTopicsSearchedInVain;
}

void Account::explain(Entry& entry) {
  const Sample& sample = *entry.sample;
  std::optional<Reading> rival;
  if (may_search(sample)) {
    const auto accepts = [&](const Reading& other) { return first_refuting(other) == nullptr; };
    const Reader::Found found = reader_.search(sample, reading_, /*starts=*/1, accepts);
    if (found.accepted) {
      entry.is_telling = true;
      adopt(*found.accepted);
      return;
    }
    ++futile_searches_[sample.topic];
    rival = found.rejected;
  }
  // However many searches were futile, no answer may stand against a result that is right without
  // it.
  for (const auto& [question, answer] : rival ? Reading() : reading_) {
    Reading plainer = reading_;
    plainer.erase(question);
    if (!reader_.first_reading().contains(question) && reader_.fit(sample, plainer) == Fit::right) {
      rival = plainer;
    }
  }
  if (rival) {
    note_rival(entry, *rival);
  }
}

const Account::Entry* Account::first_refuting(const Reading& other) const {
  const auto refuting = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.fit == Fit::right && reader_.fit(*entry.sample, other) <= Fit::wrong;
  });
  return refuting == entries_.end() ? nullptr : &*refuting;
}

void Account::adopt(const Reading& other) {
  reading_ = other;
  for (Entry& entry : entries_) {
    if (entry.fit != Fit::right) {
      entry.fit = reader_.fit(*entry.sample, reading_);
    }
  }
}

std::string Account::describe_answer(const Reading& reading, size_t question) const {
  if (reading.contains(question)) {
    return reading.at(question).describe();
  }
  const Question& asked = reader_.questions()[question];
  if (sampler_.is_program()) {
    return "the case's own " + asked.params()[0];
  }
  return asked.usual.empty() ? "the default " + asked.params()[0] : asked.usual.describe();
}

void Account::note_rival(Entry& entry, const Reading& rival) {
  const Entry* refuting = first_refuting(rival);
  if (refuting == nullptr) {
    return;
  }
  Names here;
  Names there;
  for (const size_t question : differences(reading_, rival)) {
    here.push_back(describe_answer(rival, question));
    there.push_back(describe_answer(reading_, question));
    conflicts_.emplace(
        question, fmt::format("{} in some cases, and {} in others", there.back(), here.back()));
  }
  entry.remark = fmt::format("it matches {} here, but {} on {}", join(here, " with "),
                             join(there, " with "), refuting->sample->description);
}

// Zeros pass under it too, so the results that are right do not contradict it by themselves.
void Account::test_leniency(size_t question) {
  Reading exact = reading_;
  if (exact.erase(question) == 0) {
    return;
  }
  const Entry* exactly_right = nullptr;
  std::vector<Entry*> excused;
  for (Entry& entry : entries_) {
    if (entry.fit != Fit::right || !has_empty_rows(*entry.sample->read_with(params_of(exact)))) {
      continue;
    }
    if (reader_.fit(*entry.sample, exact) == Fit::right) {
      exactly_right = &entry;
    } else {
      excused.push_back(&entry);
    }
  }
  if (exactly_right == nullptr) {
    return;
  }
  conflicts_.emplace(question, "as defined in some cases, and not in others");
  reading_ = exact;
  for (Entry* entry : excused) {
    entry->fit = Fit::wrong;
    entry->remark = "rows that see no key are as defined on " + exactly_right->sample->description;
  }
}

bool Account::depends_on(size_t question) const {
  Reading without = reading_;
  without.erase(question);
  return std::ranges::any_of(sampler_.samples(), [&](const Sample& sample) {
    return !sample.handed.inputs.empty() && sample.read_with(params_of(reading_)) &&
           !sample.read_with(params_of(without));
  });
}

bool Account::is_returned(const Question& question) const {
  return question.output.empty() || std::ranges::any_of(entries_, [&](const Entry& entry) {
           return entry.sample->outputs.contains(question.output);
         });
}

std::optional<bool> Account::is_told(size_t question) const {
  const Question& asked = reader_.questions()[question];
  std::vector<const Sample*> samples;
  for (const Entry& entry : entries_) {
    if (entry.is_telling && entry.fit == Fit::right) {
      samples.push_back(entry.sample);
    }
  }
  if (asked.kind == Question::Kind::leniency) {
    return std::ranges::any_of(samples, [&](const Sample* sample) {
      return has_empty_rows(*sample->read_with(params_of(reading_)));
    });
  }
  // Of many answers, the furthest stands for all.
  std::vector<Params> rivals = reader_.answers_to(asked);
  rivals.resize(asked.answers.size() > 2 ? 1 : rivals.size());
  bool can_differ = false;
  for (const Params& answer : rivals) {
    Reading rival = reading_;
    rival[question] = answer;
    if (differences(reading_, rival).empty()) {
      continue;
    }
    const bool is_refuted = std::ranges::any_of(samples, [&](const Sample* sample) {
      const Fit fit = reader_.fit(*sample, rival);
      can_differ = can_differ || fit != Fit::invalid;
      return fit == Fit::wrong;
    });
    if (!is_refuted) {
      return can_differ ? std::optional(false) : std::nullopt;
    }
  }
  return true;
}

bool Account::is_wrong_where_it_matters(const Question& question) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    const Sample& sample = *entry.sample;
    return entry.fit == Fit::wrong && (question.kind == Question::Kind::leniency
                                           ? has_empty_rows(*sample.read_with(params_of(reading_)))
                                           : sample.topic == question.title);
  });
}

// Empty if it is not worth a line.
std::string Account::meaning_of(size_t question) const {
  const Question& asked = reader_.questions()[question];
  const std::string param = asked.params()[0];
  const bool is_handed =
      sampler_.is_program() && sampler_.hands(param) && asked.kind != Question::Kind::leniency;
  const bool is_adopted =
      std::ranges::count(differences(reader_.first_reading(), reading_), question) > 0;
  if (conflicts_.contains(question)) {
    return "no convention: " + conflicts_.at(question);
  }
  if (is_adopted) {
    return asked.meaning(reading_.at(question)) +
           (is_handed ? fmt::format(". It ignores the case's {}", param) : "");
  }
  const bool has_default = !needs_a_value(sampler_.variant(), param);
  const auto lacks_tensor = [&](const Telling& telling) {
    return !telling.always.empty() && !sampler_.limits().accepts(telling.always[0]);
  };
  const bool is_idle = !asked.tellings.empty() && std::ranges::all_of(asked.tellings, lacks_tensor);
  const std::optional<bool> told =
      (has_default && asked.usual_meaning.empty()) || is_idle ? std::nullopt : is_told(question);
  if (!told) {
    return "";
  }
  if (!*told && is_wrong_where_it_matters(asked)) {
    return "no convention: the results that depend on it are wrong";
  }
  if (!*told) {
    Names answers;
    for (const Params& answer : asked.answers) {
      answers.push_back(answer.describe());
    }
    answers.resize(answers.size() > 2 ? 0 : answers.size());
    if (has_default) {
      answers = {"the default", answers.empty() ? "other values" : join(answers, " or ")};
    }
    return fmt::format("{} cannot be told from {} on the cases that it takes", answers[0],
                       answers[1]);
  }
  return is_handed     ? "as each case says"
         : has_default ? asked.usual_meaning
                       : asked.meaning(reading_.at(question));
}

void Account::report(size_t question, Findings& findings) {
  const Question& asked = reader_.questions()[question];
  if (!is_returned(asked) || is_limited(findings, asked.params()[0])) {
    return;
  }
  std::string meaning = has_footing_ ? meaning_of(question) : "";
  // Leaving this one out would leave out the very cases that are wrong.
  const bool is_needed = reader_.first_reading().contains(question) && depends_on(question);
  const bool is_adopted =
      reading_.contains(question) && !reader_.first_reading().contains(question);
  if (is_needed && (conflicts_.contains(question) || !has_footing_ || is_told(question) != true)) {
    meaning =
        fmt::format("{}. The command has {} only so that `check` tries such cases",
                    meaning.empty() ? "not known" : meaning, reading_.at(question).describe());
  }
  if (!meaning.empty()) {
    findings.lines.push_back({asked.title, meaning});
  }
  if (!is_needed && !is_adopted) {
    return;
  }
  const Params& answer = reading_.at(question);
  for (const std::string& param : answer.names()) {
    const Option option{"--param", param + "=" + params_of(reading_).text(param)};
    if (std::ranges::count(findings.running, option) > 0) {
      continue;
    }
    findings.running.push_back(option);
    if (is_needed || !conflicts_.contains(question)) {
      findings.stated.push_back(option);
    }
  }
}

void Account::report(Findings& findings) {
  for (size_t question = 0; question < reader_.questions().size(); ++question) {
    if (reader_.questions()[question].kind == Question::Kind::leniency) {
      test_leniency(question);
    }
  }
  Names unreturned;
  for (size_t question = 0; question < reader_.questions().size(); ++question) {
    const Question& asked = reader_.questions()[question];
    if (!is_returned(asked) && !contains(unreturned, asked.output)) {
      unreturned.push_back(asked.output);
      findings.lines.push_back({asked.output, "not returned, and so not judged"});
    }
    report(question, findings);
  }
}

}  // namespace attncheck::conventions
