#include "properties/conventions/size_rules.h"

#include <gtest/gtest.h>

#include <bit>
#include <functional>

#include "properties/generators/dim_rules.h"

namespace attncheck::conventions {
namespace {

using TakesSize = std::function<bool(int64_t)>;

// As the survey of sizes goes about it.
std::string rule_found_for(const TakesSize& takes) {
  TriedSizes tried;
  Shape sizes = {0,   1,   2,   4,   7,   8,   16,  32,   33,   48,   64,  96,
                 100, 128, 129, 192, 256, 384, 512, 1024, 1280, 2048, 4352};
  for (; !sizes.empty(); sizes = sizes_to_confirm(tried)) {
    for (const int64_t size : sizes) {
      tried[size] = takes(size);
    }
  }
  return rule_for(tried).value_or("");
}

TEST(SizeRules, AllowJustTheSizesThatAKernelTakes) {
  const std::pair<std::string, TakesSize> kernels[] = {
      {"1n", [](int64_t n) { return n > 0; }},
      {"1", [](int64_t n) { return n == 1; }},
      {"64,128", [](int64_t n) { return n == 64 || n == 128; }},
      {"128n", [](int64_t n) { return n > 0 && n % 128 == 0; }},
      {"0,64n", [](int64_t n) { return n % 64 == 0; }},
      {"0..3000", [](int64_t n) { return n <= 3000; }},
      {"5..77", [](int64_t n) { return n >= 5 && n <= 77; }},
      {"20..1000000", [](int64_t n) { return n >= 20; }},
      {"8,16,24,32,40", [](int64_t n) { return n > 0 && n <= 40 && n % 8 == 0; }},
      {"1,128n", [](int64_t n) { return n == 1 || (n > 0 && n % 128 == 0); }},
      {"1,2,3,4,5,64n", [](int64_t n) { return n > 0 && (n <= 5 || n % 64 == 0); }},
      {"16,32,64,128,256",
       [](int64_t n) { return n >= 16 && n <= 256 && std::has_single_bit<uint64_t>(n); }}};
  for (const auto& [rule, takes] : kernels) {
    ASSERT_EQ(rule_found_for(takes), rule);
    const DimRules rules = DimRules::parse({"L=" + rule});
    for (int64_t size = 0; size < 5000; ++size) {
      ASSERT_EQ(rules.allows("L", size, {}), takes(size)) << rule << " at " << size;
    }
  }
}

TEST(SizeRules, RuleNothingOutForAnIsolatedRefusal) {
  EXPECT_EQ(rule_found_for([](int64_t) { return true; }), "");
  EXPECT_EQ(rule_found_for([](int64_t n) { return n != 96; }), "");
}

TEST(SizeRules, LeaveTheEndOfALongSeriesToSkips) {
  EXPECT_EQ(rule_found_for([](int64_t n) { return n > 0 && n % 16 == 0 && n <= 4096; }), "16n");
}

}  // namespace
}  // namespace attncheck::conventions
