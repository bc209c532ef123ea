#include "selftest/faults/table.h"

namespace attncheck::faults {
namespace {

using enum Fault;

constexpr Entry kPageLookups[] = {
    {"paged-table-ignored",
     "each sequence is taken to own the next pages of the pool",
     {table_ignored}},
    {"paged-table-ignored-for-values",
     "keys follow the table, and values do not",
     {table_ignored_for_values}},
    {"paged-pages-taken-as-consecutive",
     "only a sequence's first entry is looked up",
     {pages_taken_as_consecutive}},
    {"paged-page-turns-a-key-early",
     "the last slot of each page is read from the next page",
     {page_turns_a_key_early}},
    {"paged-full-pages-sorted",
     "full pages are visited in the order of their ids, which gives keys wrong positions",
     {full_pages_sorted}},
    {"paged-page-zero-absent", "the id 0 is taken to mean no page", {page_zero_taken_as_absent}},
    {"paged-32-entries-held",
     "a warp holds 32 entries of the table, and never loads the next ones",
     {late_entries_wrap, 32}},
    {"paged-512-entries-held",
     "the copy of a table's row in shared memory has 512 entries",
     {late_entries_wrap, 512}},
    {"paged-window-starts-at-page",
     "when decoding, a window shows the whole of its first page",
     {window_starts_at_page}},
};

constexpr Entry kLastPages[] = {
    {"paged-last-page-read-whole",
     "the unused slots of the last page count as keys",
     {last_page_read_whole}},
    {"paged-partial-last-page-dropped",
     "the number of pages is rounded down, to one at least",
     {partial_last_page_dropped}},
    {"paged-full-last-page-dropped",
     "the last of several pages holds kv_len mod S keys, and so none when it is full",
     {full_last_page_dropped}},
    {"paged-one-key-page-dropped",
     "pages are counted before the new token, which is lost if it opens a page",
     {one_key_page_dropped}},
    {"paged-empty-sequence-reads-a-slot",
     "the loop over keys runs at least once",
     {empty_sequence_reads_a_slot}},
};

constexpr Entry kTableStrides[] = {
    {"paged-table-width-from-longest",
     "the table is taken to be as wide as the longest sequence needs",
     {table_width_from_longest}},
    {"paged-table-row-of-first-sequence",
     "every sequence reads the table's first row",
     {table_row_of_first_sequence}},
    {"paged-table-row-by-query-token",
     "in a packed batch, the index of a sequence's first query picks its row",
     {table_row_by_query_token}},
    {"paged-table-strides-ignored",
     "a view of a wider table is read as contiguous",
     {table_strides_ignored}},
};

constexpr Entry kNarrowIds[] = {
    {"paged-ids-in-8-bits", "page ids keep 8 bits", {page_id_narrowed, 1 << 8}},
    {"paged-ids-in-15-bits", "page ids keep 15 bits", {page_id_narrowed, 1 << 15}},
    {"paged-ids-in-16-bits", "page ids keep 16 bits", {page_id_narrowed, 1 << 16}},
    {"paged-slot-numbers-in-16-bits",
     "page·S + offset keeps 16 bits",
     {slot_number_narrowed, 1 << 16}},
};

constexpr Entry kSharedPages[] = {
    {"paged-shared-page-visited-once",
     "only the first sequence that lists a page reads it",
     {shared_page_visited_once}},
    {"paged-shared-prefix-overrun",
     "neighbours that share their first page are taken to share all that both have",
     {shared_prefix_overrun}},
};

constexpr Entry kPageSizes[] = {
    {"paged-tile-covers-page",
     "each page gets one tile of 64 keys, however large it is",
     {one_tile_for_each_page}},
    {"paged-page-covers-16-keys",
     "the table is read once for each tile of 16 keys",
     {one_lookup_for_each_tile, 16}},
    {"paged-size-taken-as-power-of-two",
     "a shift and a mask stand in for the division by S",
     {page_size_taken_as_power_of_two}},
    {"paged-offsets-in-7-bits",
     "slots from 128 on are read from the start of their page",
     {late_slots_wrap, 128}},
    {"paged-offsets-in-8-bits",
     "slots from 256 on are read from the start of their page",
     {late_slots_wrap, 256}},
};

constexpr Entry kPoolStrides[] = {
    {"paged-pool-strides-ignored", "the pools are read as contiguous", {pool_strides_ignored}},
    {"paged-pool-slots-before-heads",
     "a page is always read as [S,Hkv,D]",
     {pool_slots_before_heads}},
    {"paged-pages-taken-as-adjacent",
     "a page's size serves as its stride, though k and v may alternate in one buffer",
     {pages_taken_as_adjacent}},
    {"paged-value-pages-use-key-stride",
     "the stride between pages of k serves for v too",
     {value_pages_use_key_stride}},
};

constexpr Entry kMixedBatches[] = {
    {"paged-positions-from-longest-query",
     "queries are placed as if each sequence had as many as the longest",
     {positions_from_longest_query}},
    {"paged-prefill-ignores-context",
     "beside a decoding sequence, a chunk of prefill starts at position 0",
     {prefill_ignores_context}},
    {"paged-decode-chosen-by-first-sequence",
     "if the first sequence has one query, no sequence gets the causal mask",
     {decode_chosen_by_first_sequence}},
    {"paged-idle-sequence-takes-no-row",
     "a sequence without queries does not advance the table's row",
     {idle_sequence_takes_no_row}},
};

constexpr Entry kIndexLists[] = {
    {"csr-start-ignored", "every sequence reads kv_indices from its start", {indptr_start_ignored}},
    {"csr-taken-as-uniform",
     "every list is taken to be as long as the first, to find the next",
     {indptr_taken_as_uniform}},
    {"csr-query-offsets-as-indptr",
     "cu_seqlens says where a sequence's list starts",
     {query_offsets_as_indptr}},
    {"csr-empty-list-taken-as-one-page",
     "a sequence without pages reads the next one's first",
     {empty_list_taken_as_one_page}},
    {"csr-last-page-len-modulo",
     "kv_last_page_len is taken modulo S, so a full page is empty",
     {last_page_len_modulo}},
    {"csr-last-page-len-as-index",
     "kv_last_page_len is taken as the last slot in use",
     {last_page_len_as_index}},
    {"csr-last-page-len-of-first-sequence",
     "the first kv_last_page_len serves for every sequence",
     {last_page_len_of_first_sequence}},
};

constexpr Entry kUnusedMemory[] = {
    {"paged-unused-values-times-zero",
     "values in the last page's unused slots are multiplied by a weight of 0",
     {unused_values_times_zero},
     {.required = "unused-nan"}},
    {"paged-unused-keys-masked-by-adding",
     "-inf is added to the scores of the last page's unused slots, which leaves a NaN there",
     {unused_keys_masked_by_adding},
     {.required = "unused-nan"}},
    {"paged-unused-pages-times-zero",
     "the last tile also loads the pages of unused entries, and weighs their values by 0",
     {unused_pages_times_zero},
     {.required = "unused-nan"}},
    {"paged-next-page-loaded-ahead",
     "the page of the entry after the last one is loaded, and never used",
     {next_page_loaded_ahead},
     {.required = "unused-entries"}},
    {"paged-only-negative-entries-guarded",
     "that page is loaded unless its id is negative",
     {only_negative_entries_guarded},
     {.required = "unused-entries"}},
};

}  // namespace

std::vector<Group> paging_faults() {
  const auto paged = [](const char* kind, std::span<const Entry> entries) {
    return Group{"softmax", kind, entries, /*paged=*/true};
  };
  return {paged("page lookups", kPageLookups),   paged("last pages", kLastPages),
          paged("table strides", kTableStrides), paged("narrow ids", kNarrowIds),
          paged("shared pages", kSharedPages),   paged("page sizes", kPageSizes),
          paged("pool strides", kPoolStrides),   paged("mixed batches", kMixedBatches),
          paged("index lists", kIndexLists),     paged("unused pages", kUnusedMemory)};
}

}  // namespace attncheck::faults
