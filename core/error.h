#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace attncheck {

// Bad usage or bad input. The message is for the user and names the cause.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw InputError(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace attncheck
