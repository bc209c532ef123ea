// The worker for lib:PATH.
#pragma once

#include <string>

namespace attncheck::adapters {

// The first argument with which the program becomes that worker.
inline constexpr const char* kLibraryFlag = "--serve-library";

int library_main(const std::string& path);

}  // namespace attncheck::adapters
