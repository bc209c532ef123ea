// What a run judged and what it did not: adding it up, and saying it.
#pragma once

#include "reports/report.h"

namespace attncheck {

// The kinds of Topic.
namespace topic {
inline constexpr const char* kType = "type";
inline constexpr const char* kSize = "size";
// Sizes past a bound. Past that of kLarge lie whole kinds of use, such as long contexts.
inline constexpr const char* kRange = "range";
inline constexpr const char* kLarge = "large";
inline constexpr const char* kProbe = "probe";
inline constexpr const char* kFeature = "feature";
inline constexpr const char* kEdge = "edge";
inline constexpr const char* kPromise = "promise";
// A feature that changes nothing in this case, such as a window longer than it. Never saved.
inline constexpr const char* kIdle = "idle";
}  // namespace topic

// Past this, a row has more than one of the largest tiles and splits that kernels use.
inline constexpr int64_t kLongInTokens = 1024;
// Among the largest sizes, the query heads on one key head.
inline constexpr const char* kGroupSize = "group";

CaseCounts counts_of(Outcome outcome, bool declared);

const Topic* find_topic(const Coverage& coverage, const std::string& kind, const std::string& name);

// The entry of the same variant, pass and implementation, which is made if there is none.
Coverage& entry_for(std::vector<Coverage>& all, const Coverage& like);

// Sums, maxima and minima only, so the order of adding does not matter.
void add_coverage(std::vector<Coverage>& all, const Coverage& more);
// Reasons that differ only in their numbers are one.
void add_skip_reason(std::vector<SkipReason>& all, const SkipReason& more);

// One entry for each variant and pass, over all implementations.
std::vector<Coverage> pooled(std::vector<Coverage> all);

// "softmax", or "the backward pass of softmax"
std::string pass_name(const Coverage& coverage);

// What was judged and what never was, the declared limits, and every reason for skips.
Names coverage_notes(const GateSummary& gate);

}  // namespace attncheck
