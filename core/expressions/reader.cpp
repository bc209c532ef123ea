#include "core/expressions/reader.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <utility>

#include "core/error.h"

namespace attncheck::expressions {
namespace {

struct Function {
  Op op;
  size_t operands = 1;
  DType format = DType::f32;  // of a conversion
};

const std::map<std::string, Function, std::less<>> kFunctions = {
    {"abs", {Op::abs}},
    {"bf16", {Op::convert, 1, DType::bf16}},
    {"ceil", {Op::ceil}},
    {"cos", {Op::cos}},
    {"exp", {Op::exp}},
    {"f16", {Op::convert, 1, DType::f16}},
    {"f32", {Op::convert, 1, DType::f32}},
    {"f64", {Op::convert, 1, DType::f64}},
    {"floor", {Op::floor}},
    {"int", {Op::to_integer}},
    {"log", {Op::log}},
    {"log10", {Op::log10}},
    {"log2", {Op::log2}},
    {"max", {Op::maximum, 2}},
    {"min", {Op::minimum, 2}},
    {"round", {Op::round}},
    {"sigmoid", {Op::sigmoid}},
    {"sin", {Op::sin}},
    {"sqrt", {Op::sqrt}},
    {"tanh", {Op::tanh}},
    {"where", {Op::where, 3}}};

struct Infix {
  Op op;
  int binding;  // as in Python
};

constexpr int kComparison = 1;
constexpr int kPrefix = 8;

const std::map<std::string, Infix, std::less<>> kInfixes = {{"<", {Op::less, kComparison}},
                                                            {">", {Op::less, kComparison}},
                                                            {"<=", {Op::less_equal, kComparison}},
                                                            {">=", {Op::less_equal, kComparison}},
                                                            {"==", {Op::equal, kComparison}},
                                                            {"!=", {Op::equal, kComparison}},
                                                            {"|", {Op::bit_or, 2}},
                                                            {"^", {Op::bit_xor, 3}},
                                                            {"&", {Op::bit_and, 4}},
                                                            {"<<", {Op::shift_left, 5}},
                                                            {">>", {Op::shift_right, 5}},
                                                            {"+", {Op::add, 6}},
                                                            {"-", {Op::subtract, 6}},
                                                            {"*", {Op::multiply, 7}},
                                                            {"/", {Op::divide, 7}},
                                                            {"//", {Op::floor_divide, 7}},
                                                            {"%", {Op::remainder, 7}},
                                                            {"**", {Op::power, kPrefix + 1}}};

bool is_digit(char letter) {
  return std::isdigit(static_cast<unsigned char>(letter)) != 0;
}

bool is_in_name(char letter) {
  return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_';
}

bool starts_number(std::string_view text) {
  return !text.empty() && (is_digit(text[0]) || text[0] == '.');
}

bool is_name(std::string_view token) {
  return !token.empty() && is_in_name(token[0]) && !is_digit(token[0]);
}

size_t token_length(std::string_view text) {
  if (!is_in_name(text[0]) && !starts_number(text)) {
    return text.size() > 1 && kInfixes.contains(text.substr(0, 2)) ? 2 : 1;
  }
  const auto continues = [&](size_t i) {
    const bool signs_exponent = (text[i] == '-' || text[i] == '+') && starts_number(text) &&
                                (text[i - 1] == 'e' || text[i - 1] == 'E');
    return is_in_name(text[i]) || text[i] == '.' || signs_exponent;
  };
  size_t length = 1;
  while (length < text.size() && continues(length)) {
    ++length;
  }
  return length;
}

template <class Map>
Names keys_of(const Map& map) {
  Names keys;
  for (const auto& [key, value] : map) {
    keys.push_back(key);
  }
  return keys;
}

class Reader {
 public:
  Reader(std::string_view text, Purpose purpose, const CapturedTensors& captured)
      : text_(text), tokens_(tokens_of(text)), purpose_(purpose), captured_(captured) {
    for (const Variable which : {kItem, kHead, kQuery, kKey}) {
      named_[kVariableNames[which]] = expression_.variable(which);
    }
    if (purpose == Purpose::score_mod) {
      named_[kVariableNames[kScore]] = expression_.variable(kScore);
    }
  }

  Expression read() {
    while (is_name(peek()) && peek(1) == "=") {
      const std::string name(take());
      if (named_.contains(name) || captured_.contains(name) || constant_named(name)) {
        refuse("the name '{}' is taken", name);
      }
      take();
      const int step = read_above(0);
      expect(";");
      named_[name] = step;
    }
    int result = read_above(0);
    if (next_ < tokens_.size()) {
      refuse_here("an operator or the end");
    }
    const Step& last = expression_[result];
    if (purpose_ == Purpose::mask_mod && last.type != Type::boolean) {
      refuse("its result is a number. It has to be a truth value, such as q_idx >= kv_idx");
    }
    if (purpose_ == Purpose::score_mod && last.type == Type::boolean) {
      refuse("its result is a truth value. That is for a mask_mod");
    }
    if (purpose_ == Purpose::score_mod && (last.type != Type::real || last.op == Op::number)) {
      result = expression_.convert(result, DType::f64);
    }
    expression_.result = result;
    return std::move(expression_);
  }

 private:
  std::string_view peek(size_t ahead = 0) const {
    return next_ + ahead < tokens_.size() ? tokens_[next_ + ahead] : "";
  }

  std::string_view take() { return tokens_[next_++]; }

  bool accept(std::string_view token) {
    const bool is_next = peek() == token;
    next_ += is_next ? 1 : 0;
    return is_next;
  }

  void expect(std::string_view token) {
    if (!accept(token)) {
      refuse_here(fmt::format("'{}'", token));
    }
  }

  size_t column_of(std::string_view token) const { return token.data() - text_.data() + 1; }

  [[noreturn]] void refuse_here(const std::string& expected) const {
    if (next_ == tokens_.size()) {
      refuse("expected {}, found the end", expected);
    }
    refuse("expected {}, found {:?} at character {}", expected, peek(), column_of(peek()));
  }

  int operation(std::string_view token, Op op, const std::vector<int>& operands) try {
    return expression_.operation(op, operands);
  } catch (const InputError& error) {
    refuse("'{}' at character {}: {}", token, column_of(token), error.what());
  }

  int within_limit(int step) const {
    if (expression_.size() > kMostSteps) {
      refuse("it is past the limit of {} operations", kMostSteps);
    }
    return step;
  }

  // As far as the operators bind more tightly than `binding`.
  int read_above(int binding) {
    if (++depth_ > kMostDepth) {
      refuse("it is nested past the limit of {} levels", kMostDepth);
    }
    int left = within_limit(read_operand());
    bool has_compared = false;
    for (auto infix = kInfixes.find(peek());
         infix != kInfixes.end() && infix->second.binding > binding;
         infix = kInfixes.find(peek())) {
      const auto [op, own] = infix->second;
      if (own == kComparison && std::exchange(has_compared, true)) {
        refuse("'{}' at character {} follows another comparison. Write (a < b) & (b < c)", peek(),
               column_of(peek()));
      }
      const std::string_view token = take();
      const int right = read_above(op == Op::power ? kPrefix : own);
      const bool is_swapped = token == ">" || token == ">=";
      left = operation(token, op, is_swapped ? std::vector{right, left} : std::vector{left, right});
      left = within_limit(token == "!=" ? operation(token, Op::invert, {left}) : left);
    }
    --depth_;
    return left;
  }

  int read_operand() {
    const std::string_view token = peek();
    if (accept("-") || accept("~")) {
      return operation(token, token == "-" ? Op::negate : Op::invert, {read_above(kPrefix)});
    }
    if (accept("+")) {
      return read_above(kPrefix);
    }
    if (accept("(")) {
      const int inner = read_above(0);
      expect(")");
      return inner;
    }
    if (starts_number(token)) {
      return read_number();
    }
    if (!is_name(token)) {
      refuse_here("a number, a name or '('");
    }
    take();
    return accept("(") ? read_call(token) : read_name(token);
  }

  int read_number() {
    const std::string_view token = peek();
    double value = 0;
    const auto [end, error] = std::from_chars(token.data(), token.data() + token.size(), value);
    if (error != std::errc() || end != token.data() + token.size()) {
      refuse_here("a number that f64 holds");
    }
    const bool is_integer = std::ranges::all_of(token, is_digit);
    if (is_integer && value >= kLargestInteger) {
      refuse_here("an integer below 2^53");
    }
    take();
    return expression_.number(value, is_integer ? Type::integer : Type::real);
  }

  std::vector<int> read_list(std::string_view end) {
    std::vector<int> items = {read_above(0)};
    while (accept(",")) {
      items.push_back(read_above(0));
    }
    expect(end);
    return items;
  }

  int read_call(std::string_view name) {
    const auto found = kFunctions.find(name);
    if (found == kFunctions.end()) {
      refuse_unknown("operation", name, keys_of(kFunctions));
    }
    const Function& function = found->second;
    const std::vector<int> operands = read_list(")");
    if (operands.size() != function.operands) {
      refuse("'{}' at character {} takes {} operands, found {}", name, column_of(name),
             function.operands, operands.size());
    }
    return function.op == Op::convert ? expression_.convert(operands[0], function.format)
                                      : operation(name, function.op, operands);
  }

  // A parameter's value is typed in Python's spelling or in JSON's.
  static std::optional<double> constant_named(std::string_view name) {
    if (name == "True" || name == "true" || name == "False" || name == "false") {
      return name == "True" || name == "true" ? 1 : 0;
    }
    return name == "inf" ? std::optional<double>(INFINITY) : std::nullopt;
  }

  int read_name(std::string_view name) {
    if (const auto constant = constant_named(name)) {
      return expression_.number(*constant, name == "inf" ? Type::real : Type::boolean);
    }
    if (const auto found = named_.find(name); found != named_.end()) {
      return found->second;
    }
    if (const auto found = captured_.find(name); found != captured_.end()) {
      return expression_.lookup(found->first, found->second,
                                accept("[") ? read_list("]") : std::vector<int>());
    }
    if (peek() == "[") {
      refuse("there is no captured tensor '{0}'. Give it as --captured {0}=FILE", name);
    }
    Names known = keys_of(named_);
    std::ranges::copy(keys_of(captured_), std::back_inserter(known));
    refuse_unknown("name", name, known);
  }

  std::string_view text_;
  std::vector<std::string_view> tokens_;
  Purpose purpose_;
  const CapturedTensors& captured_;
  size_t next_ = 0;
  int depth_ = 0;
  Expression expression_;
  std::map<std::string, int, std::less<>> named_;
};

}  // namespace

std::vector<std::string_view> tokens_of(std::string_view text) {
  std::vector<std::string_view> tokens;
  while (!text.empty()) {
    const size_t length = token_length(text);
    if (std::isspace(static_cast<unsigned char>(text[0])) == 0) {
      tokens.push_back(text.substr(0, length));
    }
    text.remove_prefix(length);
  }
  return tokens;
}

Expression read_expression(std::string_view text, Purpose purpose,
                           const CapturedTensors& captured) {
  if (text.size() > kMostCharacters) {
    refuse("its {} characters are past the limit of {}", text.size(), kMostCharacters);
  }
  return Reader(text, purpose, captured).read();
}

}  // namespace attncheck::expressions
