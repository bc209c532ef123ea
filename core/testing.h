// Helpers for tests only.
#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "core/case.h"
#include "core/error.h"
#include "core/hash.h"

namespace attncheck::testing {

// The cases whose answers were computed outside the project.
inline std::vector<std::filesystem::path> vector_files(const std::string& kind = "vectors") {
  const std::filesystem::directory_iterator folder(ATTNCHECK_TEST_DATA "/" + kind);
  std::vector<std::filesystem::path> files;
  for (const auto& entry : folder) {
    if (entry.path().extension() == ".safetensors") {
      files.push_back(entry.path());
    }
  }
  std::sort(files.begin(), files.end());
  return files;
}

inline Case load_vector(const std::string& name) {
  return load_case(ATTNCHECK_TEST_DATA "/vectors/" + name + ".safetensors");
}

// Uniform in ±√3·deviation.
inline Tensor noise(DType dtype, const Shape& shape, uint64_t seed, double deviation = 1) {
  std::vector<double> values(element_count(shape));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = 1.732 * deviation * signed_unit(mix(mix(0, seed), i));
  }
  return Tensor::from_values(dtype, shape, values);
}

inline Case softmax_case(DType dtype, int64_t heads, int64_t queries, int64_t keys, int64_t d,
                         const std::string& params = "{}") {
  return {"softmax",
          Params::parse(params),
          {{"q", noise(dtype, {1, heads, queries, d}, 1)},
           {"k", noise(dtype, {1, heads, keys, d}, 2)},
           {"v", noise(dtype, {1, heads, keys, d}, 3)}}};
}

// Within `share` of the largest finite value; NaN and Inf must be the same.
inline ::testing::AssertionResult matches(const Tensor& got, const Tensor& expected, double share) {
  const std::vector<double> a = got.values();
  const std::vector<double> b = expected.values();
  if (got.shape() != expected.shape()) {
    return ::testing::AssertionFailure() << "shape " << to_string(got.shape());
  }
  double largest = 0;
  for (const double value : b) {
    largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  }
  for (size_t i = 0; i < a.size(); ++i) {
    const bool same = a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]));
    if (!same && !(std::abs(a[i] - b[i]) <= share * largest)) {
      return ::testing::AssertionFailure() << "element " << i << ": " << a[i] << " for " << b[i];
    }
  }
  return ::testing::AssertionSuccess();
}

inline ::testing::AssertionResult mentions(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "'" << text << "' lacks '" << part << "'";
}

inline ::testing::AssertionResult refused(const std::function<void()>& action,
                                          const std::string& cause) {
  try {
    action();
  } catch (const InputError& error) {
    return mentions(error.what(), cause);
  }
  return ::testing::AssertionFailure() << "accepted, in place of a refusal with '" << cause << "'";
}

class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directories(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_ =
      std::filesystem::temp_directory_path() /
      fmt::format("attncheck-test-{}-{}", getpid(), static_cast<void*>(this));
};

}  // namespace attncheck::testing
