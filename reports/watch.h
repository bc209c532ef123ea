// The report on a watched model: adding up its calls, its verdict, and its table and map.
#pragma once

#include "reports/digest.h"
#include "reports/report.h"

namespace attncheck {

// Whether a call of this layer, in its type and under its contract, has failed.
bool has_failed(const WatchSummary& watch, const WatchedLayer& layer);

// Of the failures in `later`, only a layer's first is kept.
void add_calls(WatchSummary& watch, const WatchSummary& later);

// Fails if any call failed, and passes only if there were calls and all of them did.
void decide_watch(Report& report);

Section watch_section(const WatchSummary& watch);

Cell cell_of_layer(const WatchedLayer& layer);

}  // namespace attncheck
