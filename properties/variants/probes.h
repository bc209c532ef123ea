// The probes that several variants have. Each variant gives them its own sizes and fills.
#pragma once

#include "properties/generators/probe.h"
#include "properties/variants/decisions.h"

namespace attncheck::suites {

inline const Probe kPacked{
    .name = "packed", .preferred = {prefer::cu_seqlens(true)}, .graded = true};
inline const Probe kReadout{.name = "readout", .largest = Size::large, .readout = true};
inline const Probe kEdgeReadout{.name = "edge readout", .readout = true, .tilted = true};
inline const Probe kOffsetValues{.name = "offset values", .largest = Size::large};
inline const Probe kTinyFeatures{.name = "tiny features", .largest = Size::small};

// Sizes that leave a tail after whole vectors or tiles, and the large ones that models use.
inline const Probe kAwkwardHeads{
    .name = "awkward heads",
    .largest = Size::tiny,
    .channels = {9, 20, 36, 48, 65, 72, 88, 100, 112, 120, 129, 136, 160, 192, 200, 255},
    .graded = true};

// At real shapes. They differ only in the sizes that each of their cases prefers.
inline const Probe kDecode{.name = "decode", .graded = true};
inline const Probe kPrefill{.name = "prefill", .graded = true};
inline const Probe kMixed{.name = "mixed batches", .graded = true};
inline const Probe kBatches{.name = "large batches", .graded = true};
inline const Probe kManyAndLong{.name = "many heads with long rows", .graded = true};
inline const Probe kWideAndLong{.name = "wide heads with long rows", .graded = true};
inline const Probe kLattices{.name = "large lattices", .graded = true};

}  // namespace attncheck::suites
