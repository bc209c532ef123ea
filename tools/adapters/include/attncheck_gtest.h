// Checks a C++ callable in one GoogleTest assertion. Link attncheck::attncheck.
//
//   EXPECT_TRUE(attncheck::passes(my_kernel, {.variants = "softmax", .dtypes = "f32"}));
//
// Like a death test, the callable runs in a second copy of the test program, which repeats the test
// up to the assertion. So a crash or a hang fails the assertion, and the other tests still run.
#pragma once

#include <attncheck.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

namespace attncheck {
namespace detail {

// Runs the gate on the current test, started again with `earlier` in ATTNCHECK_EARLIER. Returns the
// exit status, and leaves the report in `text`.
int check_test(const std::string& program, const std::string& test, const std::string& earlier,
               const std::vector<std::string>& options, std::string& text);

// A letter for each earlier check of the current test: p if it passed, f if not.
inline std::string& earlier_checks(const testing::TestInfo& test) {
  static std::pair<const testing::TestInfo*, int64_t> owner;
  static std::string letters;
  const std::pair<const testing::TestInfo*, int64_t> current(&test,
                                                             test.result()->start_timestamp());
  if (owner != current) {
    owner = current;
    letters.clear();
  }
  return letters;
}

}  // namespace detail

// `kernel` takes a `const attncheck_call*` and returns nothing or a status. An exception is a
// failure. `supports` is read from `variants` on, and `options` are those of `attncheck check`.
template <class Kernel>
testing::AssertionResult passes(Kernel&& kernel, attncheck_kernel supports,
                                const std::vector<std::string>& options = {}) {
  const testing::TestInfo* test = testing::UnitTest::GetInstance()->current_test_info();
  if (test == nullptr) {
    return testing::AssertionFailure() << "attncheck::passes works only inside a test";
  }
  std::string& earlier = detail::earlier_checks(*test);
  if (const char* known = std::getenv("ATTNCHECK_EARLIER")) {
    if (const char letter = known[earlier.size()]) {
      earlier += letter;
      return testing::AssertionResult(letter == 'p');
    }
    using Function = std::function<int(const attncheck_call*)>;
    Function function = [&](const attncheck_call* call) -> int {
      if constexpr (std::is_void_v<decltype(kernel(call))>) {
        kernel(call);
        return ATTNCHECK_OK;
      } else {
        return kernel(call);
      }
    };
    supports.abi_version = ATTNCHECK_ABI_VERSION;
    supports.context = &function;
    supports.run = [](const attncheck_call* call, void* context) {
      return (*static_cast<Function*>(context))(call);
    };
    std::exit(attncheck_serve(&supports));
  }
  std::string text;
  const std::string name = std::string(test->test_suite_name()) + "." + test->name();
  const bool passed = detail::check_test(ATTNCHECK_PROGRAM, name, earlier, options, text) == 0;
  earlier += passed ? 'p' : 'f';
  return testing::AssertionResult(passed) << "\n" << text;
}

}  // namespace attncheck
