// Checking a suite's files, and judging results by the stored budgets alone.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>

#include "golden/selection.h"
#include "properties/checks/execution.h"
#include "properties/gate/examine.h"

namespace attncheck::golden {

// Results that were saved, such as by a port in another language.
struct ResultSource {
  std::string name;
  // Nothing if there is no result for that vector.
  std::function<std::optional<Execution>(const std::string& id, const Problem&)> read;
};

struct VerifyOptions {
  Selection selection;
  Names ids;
  std::vector<Candidate> candidates;
  std::vector<ResultSource> results;
  std::function<void(int64_t done, int64_t planned)> progress;
  const std::atomic<bool>* interrupted = nullptr;
};

// Sets the report's summaries and verdict. Every file's integrity is checked, selected or not. A
// damaged file or a missing result gives no verdict, unless something has failed.
void verify_suite(const std::filesystem::path& folder, const VerifyOptions& options,
                  Report& report);

}  // namespace attncheck::golden
