#include <gtest/gtest.h>

#include "core/expressions/domain.h"
#include "core/expressions/reader.h"
#include "core/testing.h"

namespace attncheck::expressions {
namespace {

Expression mask_from(const std::string& text) {
  const Params params = with_captured_tensors(
      {}, {{"ids", Tensor::from_values(DType::i64, {6}, {{0, 0, 1, 1, 1, 2}})},
           {"starts", Tensor::from_values(DType::i64, {3}, {{0, 2, 5}})},
           {"grid", Tensor::zeros(DType::boolean, {2, 3})}});
  return read_expression(text, Purpose::mask_mod, params.captured());
}

std::string repeated(const std::string& text, int times) {
  return join(Names(times, text), "");
}

double constant_value(const std::string& text) {
  const Expression expression = read_expression(text, Purpose::score_mod, {});
  std::vector<double> values(expression.size());
  for (const int number : expression.needed_by({expression.result}, /*through_exact=*/true)) {
    Operands x = {};
    std::ranges::transform(expression[number].operands, x.begin(),
                           [&](int i) { return values[i]; });
    values[number] = expressions::apply(expression[number], x);
  }
  return values[expression.result];
}

TEST(Expression, HasPythonsPrecedenceAndIntegers) {
  const std::pair<const char*, double> cases[] = {{"-2 ** 2", -4},
                                                  {"2 ** 3 ** 2", 512},
                                                  {"2. ** -1 * 3", 1.5},
                                                  {"7 - 2 - 1", 4},
                                                  {"-7 // 2", -4},
                                                  {"-7 % 3", 2},
                                                  {"7 % -3", -2},
                                                  {"1 + 2 << 3", 24},
                                                  {"6 & 3 | 8 ^ 1", 11},
                                                  {"~5", -6},
                                                  {"int(-2.7)", -2},
                                                  {"round(2.5)", 2},
                                                  {"1e-1+.4", 0.5},
                                                  {"-9 >> 1", -5},
                                                  {"7 / 2", 3.5},
                                                  {"x = 3; x * x", 9},
                                                  {"where(1 < 2 | 1, 4, 5)", 4}};
  for (const auto& [text, value] : cases) {
    EXPECT_EQ(constant_value(text), value) << text;
  }
}

TEST(Expression, NamesWhatItRefuses) {
  const std::pair<std::string, const char*> cases[] = {
      {"erf(q_idx) > 0", "unknown operation 'erf'"},
      {"__import__('os')", "unknown operation '__import__'"},
      {"score > 0", "unknown name 'score'"},
      {"doc[q_idx] > 0", "--captured doc=FILE"},
      {"grid[h]", "takes 2 indices and not 1"},
      {"ids[q_idx / 2] > 0", "an index of 'ids' is no integer"},
      {"q_idx - kv_idx", "has to be a truth value"},
      {"0 < q_idx < 4", "follows another comparison"},
      {"(q_idx > 1) and (h > 1)", "found \"and\" at character 13"},
      {"(q_idx & 0.5) > 0", "no real number"},
      {"h = 1; h > 0", "'h' is taken"},
      {"q_idx > 1e999", "a number that f64 holds"},
      {"min(h) > 0", "takes 2 operands"},
      {"", "found the end"},
      {repeated("(", 8000) + "h" + repeated(")", 8000), "limit of 64 levels"},
      {repeated("~", 8000) + "True", "limit of 64 levels"},
      {repeated("h + ", 2000) + "h > 0", "limit of 1024 operations"},
      {repeated(" ", 20000) + "True", "past the limit of 16384"}};
  for (const auto& one : cases) {
    EXPECT_TRUE(testing::refused([&] { mask_from(one.first); }, one.second));
  }
  EXPECT_TRUE(testing::refused([] { constant_value("floor(score)"); }, "'floor' at character 1"));
}

TEST(Expression, FindsTheFirstPositionWithoutAValue) {
  const auto gap = [](const char* text, int64_t last) {
    return survey(mask_from(text), {{}, {0, 1, last, last}}).gap.value_or("none");
  };
  EXPECT_EQ(gap("ids[q_idx - kv_idx] > 0", 5), "none");
  EXPECT_EQ(gap("ids[kv_idx] > 0", 9),
            "at b=0 h=0 q_idx=0 kv_idx=6, the index 6 is outside axis 0 of 'ids' [6]");
  // No single interval shows this one.
  EXPECT_EQ(gap("grid[h, q_idx - starts[ids[q_idx]]]", 5), "none");
  EXPECT_NE(gap("grid[h, q_idx - starts[ids[q_idx]] + 1]", 5).find("q_idx=4"), std::string::npos);
  EXPECT_NE(gap("5 % (kv_idx - 700) > 0", 999).find("kv_idx=700, an integer is divided by 0"),
            std::string::npos);
  EXPECT_NE(gap("2 ** q_idx > 5", 99).find("q_idx=53"), std::string::npos);
}

}  // namespace
}  // namespace attncheck::expressions
