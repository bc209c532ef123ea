#include "properties/conventions/readings.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/weighting.h"
#include "judge/part.h"
#include "reference/empty_rows.h"

namespace attncheck::conventions {
namespace {

// A question with more answers has them in order, and they are searched from coarse to fine.
constexpr int64_t kMostAnswersTriedInTurn = 12;
// No variant has more questions that are not tangled and bear on one case.
constexpr int kMostSteps = 6;
// A step that leaves more of the distance has found nothing.
constexpr double kLeastProgress = 0.98;

Contract loosest_usual_contract(DType storage) {
  return Contract::parse(byte_size(storage) == 2 ? "eager,polynomial-exp2,truncated,flush-f16"
                                                 : "tf32,polynomial-exp2");
}

bool has_outputs_of(const Problem& problem, const Sample& sample) {
  return std::ranges::all_of(sample.outputs, [&](const auto& output) {
    return std::ranges::count(problem.output_specs, output.first, &TensorSpec::name) > 0;
  });
}

// Mostly the angle between the two, so that a wrong factor does not hide the right weights.
double row_distance(std::span<const double> got, std::span<const double> expected) {
  double both = 0;
  double got_squares = 0;
  double expected_squares = 0;
  double misplaced = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isfinite(got[i]) && std::isfinite(expected[i])) {
      both += got[i] * expected[i];
      got_squares += got[i] * got[i];
      expected_squares += expected[i] * expected[i];
    } else if (got[i] != expected[i]) {
      misplaced += 1 / static_cast<double>(got.size());
    }
  }
  if (!std::isnormal(got_squares) || !std::isnormal(expected_squares)) {
    return misplaced + (got_squares == expected_squares ? 0 : 1);
  }
  const double cosine = both / std::sqrt(got_squares) / std::sqrt(expected_squares);
  // A factor of 150 counts as much as a right angle.
  const double factor = std::log(got_squares / expected_squares) / 10;
  return misplaced + std::max(0.0, 1 - cosine) + factor * factor;
}

// A square of long lengths costs as much as a hundred plain cases, and its last rows see the most.
Part part_to_steer_by(const Problem& problem) {
  constexpr int64_t kRows = 128;
  const Names lengths = problem.variant->dims_counting({Counts::tokens, Counts::keys});
  const auto is_long = [&](const std::string& dim) {
    return problem.dims.contains(dim) && problem.dim(dim) > 2 * kRows;
  };
  if (problem.variant->dims_counting({Counts::keys}).empty() ||
      std::ranges::none_of(lengths, is_long)) {
    return {};
  }
  Part part{.heads = Range{0, 1}};
  if (std::ranges::all_of(lengths, is_long)) {
    const int64_t rows = problem.dim(row_dim(problem));
    part.rows = Range{rows - kRows, rows};
  }
  return part;
}

// It only steers the search. The judge decides.
double distance_under(const Sample& sample, const Params& conventions) {
  const std::optional<Problem> whole = sample.read_with(conventions);
  if (!whole || whole->variant->is_exact || !has_outputs_of(*whole, sample)) {
    return INFINITY;
  }
  Expectation expectation(oracle_part(*whole, part_to_steer_by(*whole)), /*digits50_work=*/0);
  const Problem& problem = expectation.problem();
  double sum = 0;
  for (const auto& [name, tensor] : result_part(problem, sample.outputs)) {
    const std::vector<double> got = tensor.values();
    const std::vector<double> expected = expectation.outputs().at(name).values();
    const auto width = static_cast<size_t>(problem.output_spec(name).row_width());
    for (size_t row = 0; row < got.size(); row += width) {
      sum += row_distance({&got[row], width}, {&expected[row], width}) *
             static_cast<double>(width) / static_cast<double>(got.size());
    }
  }
  return sum;
}

// Libraries leave zeros in such rows, or some mean of the values. Memory that was never written is
// as finite.
bool exceeds_values(const Problem& problem, const Tensor& out) {
  double largest = 0;
  for (const std::string& name : problem.variant->inputs_that_are(TensorTrait::values)) {
    for (const double value : problem.input(name).values()) {
      largest = std::max(largest, std::abs(value));
    }
  }
  // Twice, for rounding.
  return find_element(out, [&](double x) { return std::abs(x) > 2 * largest; }).has_value();
}

Reading with_answer(Reading reading, size_t question, const Params& answer) {
  if (answer.empty()) {
    reading.erase(question);
  } else {
    reading[question] = answer;
  }
  return reading;
}

Params answer_in(const Reading& reading, size_t question) {
  return reading.contains(question) ? reading.at(question) : Params();
}

}  // namespace

Params params_of(const Reading& reading) {
  Params params;
  for (const auto& [question, answer] : reading) {
    params = params.merged(answer);
  }
  return params;
}

std::vector<size_t> differences(const Reading& a, const Reading& b) {
  Reading either = a;
  either.insert(b.begin(), b.end());
  std::vector<size_t> differing;
  for (const auto& [question, answer] : either) {
    if (answer_in(a, question).describe() != answer_in(b, question).describe()) {
      differing.push_back(question);
    }
  }
  return differing;
}

bool has_empty_rows(const Problem& problem) {
  const auto is_empty = [](const auto& input) { return input.second.size() == 0; };
  // Sigmoid weights have no sum, and so nothing to differ in there.
  if (std::ranges::any_of(problem.inputs, is_empty) || has_sigmoid_weights(problem.params)) {
    return false;
  }
  Expectation expectation(problem, /*digits50_work=*/0);
  const std::vector<bool> empty = reference::empty_rows_in(expectation.outputs());
  return std::find(empty.begin(), empty.end(), true) != empty.end();
}

class Reader::Search {
 public:
  Search(const Reader& reader, const Sample& sample, Reading from)
      : reader_(reader), sample_(sample), from_(std::move(from)) {}

  double distance(const Reading& reading) {
    const Params params = params_of(reading);
    const std::string key = sample_.handed.params.merged(params).describe();
    if (!distances_.contains(key)) {
      distances_[key] = distance_under(sample_, params);
    }
    return distances_.at(key);
  }

  // The nearest first, and of those that are equally near, the one with the fewest changes.
  std::vector<Reading> combinations() {
    std::vector<Reading> all = {from_};
    for (const size_t question : of_kind(Question::Kind::tangled)) {
      std::vector<Reading> longer;
      for (const Params& answer : options(question)) {
        for (const Reading& reading : all) {
          longer.push_back(with_answer(reading, question, answer));
        }
      }
      all = longer;
    }
    std::ranges::stable_sort(all, {}, [&](const Reading& reading) {
      return std::pair(distance(reading), differences(from_, reading).size());
    });
    return all;
  }

  Found run(size_t starts, const Accepts& accepts) {
    found_ = {.nearest = from_, .distance = distance(from_)};
    std::vector<Reading> visited = {from_};
    double last_start = NAN;
    for (const Reading& start : combinations()) {
      // One that gives the same answer to this case may still suit the earlier ones better.
      if (distance(start) == last_start) {
        if (is_nearer(start) && settles(start, accepts)) {
          return found_;
        }
        continue;
      }
      if (starts-- == 0 || !std::isfinite(distance(start))) {
        break;
      }
      last_start = distance(start);
      std::optional<Reading> here = start;
      for (int step = 0; here && step < kMostSteps; ++step, here = step_from(*here)) {
        if (!differences(from_, *here).empty()) {
          visited.push_back(*here);
        }
        if (is_nearer(*here) && settles(*here, accepts)) {
          return found_;
        }
      }
    }
    // Last, so that it does not stand in for something more exact.
    for (const size_t question : of_kind(Question::Kind::leniency)) {
      for (const Reading& reading : visited) {
        const std::optional<Problem> problem = sample_.read_with(params_of(reading));
        const Params& answer = reader_.questions_[question].answers[0];
        if (problem && has_empty_rows(*problem) &&
            settles(with_answer(reading, question, answer), accepts)) {
          return found_;
        }
      }
    }
    return found_;
  }

 private:
  std::vector<size_t> of_kind(Question::Kind kind) const {
    std::vector<size_t> indices;
    for (size_t i = 0; i < reader_.questions_.size(); ++i) {
      const Question& question = reader_.questions_[i];
      if (question.kind == kind &&
          (question.output.empty() || sample_.outputs.contains(question.output))) {
        indices.push_back(i);
      }
    }
    return indices;
  }

  // The result is known to be wrong under the reading that the search starts from.
  bool is_nearer(const Reading& reading) { return distance(reading) < distance(from_); }

  std::vector<Params> options(size_t question) const {
    std::vector<Params> all = reader_.answers_to(reader_.questions_[question]);
    if (!reader_.first_reading().contains(question)) {
      all.insert(all.begin(), Params());
    }
    return all;
  }

  Reading best_answer(const Reading& here, size_t question) {
    const std::vector<Params> all = options(question);
    const int64_t count = std::ssize(reader_.questions_[question].answers);
    // Those before it are in no order.
    const int64_t first = std::ssize(all) - count;
    const auto at = [&](int64_t i) { return distance(with_answer(here, question, all[i])); };
    int64_t stride = count > kMostAnswersTriedInTurn ? (count + 4) / 5 : 1;
    int64_t best = first;
    for (int64_t i = first; i < std::ssize(all); i += stride) {
      best = at(i) < at(best) ? i : best;
    }
    while (stride > 1) {
      stride = (stride + 1) / 2;
      for (const int64_t i : {best - stride, best + stride}) {
        best = i >= first && i < std::ssize(all) && at(i) < at(best) ? i : best;
      }
    }
    for (int64_t i = first - 1; i >= 0; --i) {
      best = at(i) <= at(best) ? i : best;
    }
    return with_answer(here, question, all[best]);
  }

  std::optional<Reading> step_from(const Reading& here) {
    std::optional<Reading> best;
    for (const size_t question : of_kind(Question::Kind::single)) {
      const Reading next = best_answer(here, question);
      if (distance(next) < kLeastProgress * distance(best.value_or(here))) {
        best = next;
      }
    }
    return best;
  }

  // A loose contract lets a number pass for a listed one that is a percent away.
  bool has_exact_numbers(const Reading& reading) {
    constexpr double kNudge = 0.004;
    constexpr double kClearlyNearer = 0.8;
    for (const size_t question : differences(from_, reading)) {
      const Params answer = answer_in(reading, question);
      for (const ParamSpec& spec : reader_.sampler_.variant().params) {
        const bool is_real = spec.kind == ParamSpec::Kind::real && answer.is_set(spec.name);
        for (const double factor : {1 - kNudge, 1 + kNudge}) {
          if (is_real &&
              distance(with_answer(reading, question,
                                   answer.with_real(spec.name, factor * answer.real(spec.name)))) <
                  kClearlyNearer * distance(reading)) {
            return false;
          }
        }
      }
    }
    return true;
  }

  // Without the changes that this result does not call for.
  Reading pruned(Reading reading) {
    // Another answer that is as near but for rounding.
    constexpr double kAsNear = 1.02;
    for (const size_t question : differences(from_, reading)) {
      const Reading plainer = with_answer(reading, question, answer_in(from_, question));
      if (distance(plainer) <= kAsNear * distance(reading) &&
          reader_.fit(sample_, plainer) == Fit::right) {
        reading = plainer;
      }
    }
    return reading;
  }

  bool settles(const Reading& reading, const Accepts& accepts) {
    if (distance(reading) < found_.distance) {
      found_.nearest = reading;
      found_.distance = distance(reading);
    }
    if (reader_.fit(sample_, reading) != Fit::right || !has_exact_numbers(reading)) {
      return false;
    }
    const Reading least = pruned(reading);
    if (accepts(least)) {
      found_.accepted = least;
    } else if (!found_.rejected) {
      found_.rejected = least;
    }
    return found_.accepted.has_value();
  }

  const Reader& reader_;
  const Sample& sample_;
  Reading from_;
  std::map<std::string, double> distances_;
  Found found_;
};

Reader::Reader(const Sampler& sampler)
    : questions_(questions_about(sampler.variant())), sampler_(sampler) {
  std::erase_if(questions_, [&](const Question& question) {
    return !std::ranges::all_of(question.params(),
                                [&](const std::string& param) { return sampler.is_open(param); });
  });
}

Reading Reader::first_reading() const {
  Reading reading;
  for (size_t i = 0; i < questions_.size(); ++i) {
    if (!sampler_.is_program() && needs_a_value(sampler_.variant(), questions_[i].params()[0])) {
      reading[i] = questions_[i].answers[0];
    }
  }
  return reading;
}

std::vector<Params> Reader::answers_to(const Question& question) const {
  std::vector<Params> answers = question.answers;
  if (sampler_.is_program() && !question.usual.empty()) {
    answers.insert(answers.begin(), question.usual);
  }
  return answers;
}

Fit Reader::fit(const Sample& sample, const Reading& reading) const {
  const std::optional<Problem> problem = sample.read_with(params_of(reading));
  if (!problem || !has_outputs_of(*problem, sample)) {
    return Fit::invalid;
  }
  const auto is_lenient = [&](const auto& answer) {
    return questions_[answer.first].kind == Question::Kind::leniency;
  };
  if (std::ranges::any_of(reading, is_lenient) && has_empty_rows(*problem) &&
      exceeds_values(*problem, sample.outputs.at("out"))) {
    return Fit::wrong;
  }
  Expectation expectation(*problem, /*digits50_work=*/0);
  const auto under = [&](const Contract& contract) {
    return judge(expectation, sample.outputs, contract, {sample.grading(), /*find_tightest=*/false})
        .outcome;
  };
  const Outcome claimed = under(sampler_.access().opened.candidate.contract);
  if (claimed != Outcome::fail) {
    return claimed == Outcome::pass ? Fit::right : Fit::unclear;
  }
  return under(loosest_usual_contract(problem->storage)) == Outcome::pass ? Fit::right : Fit::wrong;
}

double Reader::rough_distance(const Sample& sample) const {
  Search search(*this, sample, first_reading());
  return search.distance(search.combinations()[0]);
}

Reader::Found Reader::search(const Sample& sample, const Reading& from, size_t starts,
                             const Accepts& accepts) const {
  return Search(*this, sample, from).run(starts, accepts);
}

}  // namespace attncheck::conventions
