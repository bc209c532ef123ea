// What a probe can prefer, as in {Hq(32), Lk(8192), causal(true)}. A variant's file may define
// more.
#pragma once

#include "properties/generators/preferences.h"

namespace attncheck::suites::prefer {

// Dimensions, and decisions among so many.
inline constexpr Decision<int64_t> B{"B"};
inline constexpr Decision<int64_t> N{"N"};
inline constexpr Decision<int64_t> H{"H"};
inline constexpr Decision<int64_t> Hq{"Hq"};
inline constexpr Decision<int64_t> Hkv{"Hkv"};
inline constexpr Decision<int64_t> L{"L"};
inline constexpr Decision<int64_t> Lq{"Lq"};
inline constexpr Decision<int64_t> Lk{"Lk"};
inline constexpr Decision<int64_t> P{"P"};
inline constexpr Decision<int64_t> D{"D"};
inline constexpr Decision<int64_t> Dv{"Dv"};
inline constexpr Decision<int64_t> C{"C"};
inline constexpr Decision<int64_t> F{"F"};
inline constexpr Decision<int64_t> rank{"rank"};
inline constexpr Decision<int64_t> A0{"A0"};
inline constexpr Decision<int64_t> A1{"A1"};
inline constexpr Decision<int64_t> A2{"A2"};
inline constexpr Decision<int64_t> axis{"axis"};

// Whether a case has an optional tensor.
inline constexpr Decision<bool> mask{"mask"};
inline constexpr Decision<bool> bias{"bias"};
inline constexpr Decision<bool> kv_len{"kv_len"};
inline constexpr Decision<bool> sinks{"sinks"};
inline constexpr Decision<bool> alibi_slopes{"alibi_slopes"};
inline constexpr Decision<bool> cu_seqlens{"cu_seqlens"};
inline constexpr Decision<bool> cu_seqlens_k{"cu_seqlens_k"};
inline constexpr Decision<bool> state_s{"state_s"};
inline constexpr Decision<bool> state_z{"state_z"};
inline constexpr Decision<bool> log_decay{"log_decay"};
inline constexpr Decision<bool> beta{"beta"};
inline constexpr Decision<bool> positions{"positions"};
inline constexpr Decision<bool> past_k{"past_k"};
inline constexpr Decision<bool> valid{"valid"};

// Parameters.
inline constexpr Decision<Preference::Value> causal{"causal"};
inline constexpr Decision<Preference::Value> align{"align"};
inline constexpr Decision<Preference::Value> scale{"scale"};
inline constexpr Decision<Preference::Value> softcap{"softcap"};
inline constexpr Decision<Preference::Value> window_left{"window_left"};
inline constexpr Decision<Preference::Value> window_right{"window_right"};
inline constexpr Decision<Preference::Value> feature_map{"feature_map"};
inline constexpr Decision<Preference::Value> normalize{"normalize"};
inline constexpr Decision<Preference::Value> offset{"offset"};
inline constexpr Decision<Preference::Value> epsilon{"epsilon"};
inline constexpr Decision<Preference::Value> base{"base"};
inline constexpr Decision<Preference::Value> rotary_dim{"rotary_dim"};
inline constexpr Decision<Preference::Value> time{"time"};
inline constexpr Decision<Preference::Value> layers{"layers"};
inline constexpr Decision<Preference::Value> per_line{"per_line"};
inline constexpr Decision<Preference::Value> gate{"gate"};
inline constexpr Decision<Preference::Value> mixer{"mixer"};

// The generators' own decisions.
inline constexpr Decision<bool> lengths_differ{"lengths differ"};
inline constexpr Decision<bool> more_queries_than_keys{"more queries than keys"};
inline constexpr Decision<bool> Dv_differs{"Dv differs"};
inline constexpr Decision<bool> empty_rows{"empty rows"};
inline constexpr Decision<bool> left_padding{"left padding"};
inline constexpr Decision<bool> an_empty_sequence{"an empty sequence"};
inline constexpr Decision<bool> decodes{"decodes"};
inline constexpr Decision<bool> short_keys{"short keys"};
inline constexpr Decision<bool> decay_per_channel{"channel-decay"};
inline constexpr Decision<bool> loud_ends{"loud ends"};
inline constexpr Decision<bool> lasting{"lasting"};
inline constexpr Decision<bool> a_kernel_per_line{"a kernel per line"};

}  // namespace attncheck::suites::prefer
