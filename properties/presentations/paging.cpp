#include "properties/presentations/paging.h"

#include <algorithm>

#include "core/error.h"
#include "core/hash.h"
#include "core/key_selection.h"
#include "core/presentations/page_pools.h"
#include "core/presentations/paged_cache.h"
#include "properties/presentations/paging_diagnosis.h"

namespace attncheck {
namespace {

constexpr int64_t kLargestUsualPage = 1024;
// A sixteenth of these ids, from which half of the pages are taken, lie past 65,536.
constexpr int64_t kFarPages = 70'000;
// In bytes. A pool of this size costs a few milliseconds.
constexpr double kCheapPool = 0x1p23;

double bytes_per_slot(const Draft& draft) {
  const Tensor& k = draft.drawn().inputs.at("k");
  const int64_t heads = draft.copied_to() ? draft.copied_to()->heads : k.dim(1);
  const TensorMap& inputs = draft.drawn().inputs;
  const int64_t channels = std::max(k.dim(3), inputs.contains("v") ? inputs.at("v").dim(3) : 0);
  return static_cast<double>(heads * channels * byte_size(k.dtype()));
}

int64_t draw_page_size(Draft& draft, const Shape& lengths) {
  const int64_t keys = lengths.empty() ? 0 : std::ranges::max(lengths);
  // Those of servers, and some that are no power of two. The last three leave the longest sequence
  // a full last page, or one with a single key.
  Shape sizes = {1, 2, 3, 4, 8, 16, 16, 16, 17, 32, 48, 64, 128, 256, 300, 512, 1024};
  sizes.insert(sizes.end(), {keys, keys / 2, keys - 1});
  const int64_t sequences = draft.copied_to() && !draft.drawn().inputs.contains("cu_seqlens")
                                ? draft.copied_to()->batch
                                : std::ssize(lengths);
  const double room =
      kCheapPool / bytes_per_slot(draft) /
      static_cast<double>(std::max<int64_t>({sequences, draft.dim_rules().least("P"), 1}));
  // Most cases should cross pages. A kernel that loops over them in Python takes 4,096 in time.
  const int64_t largest = draft.chance("a page larger than the keys", 0.1) ? INT64_MAX : keys;
  std::erase_if(sizes, [&](int64_t size) {
    return size < std::max<int64_t>(1, keys / 4096) ||
           size > std::min(largest, kLargestUsualPage) || static_cast<double>(size) > room;
  });
  return draft.dim("S", sizes.empty() ? Shape{1} : sizes);
}

// Each length is one that --dim allows for Lk, and the longest is Lk itself.
void draw_lengths(Draft& draft, int64_t page_size, Shape& lengths) {
  const bool was_drawn = draft.drawn().inputs.contains("kv_len");
  const int64_t keys = draft.drawn().inputs.at("k").dim(2);
  if (lengths.empty() ||
      (!was_drawn && (lengths.size() == 1 || draft.prefers("kv_len") || !draft.accepts("kv_len") ||
                      !draft.chance("ragged", 0.6)))) {
    return;
  }
  for (size_t n = 0; n < lengths.size(); ++n) {
    const uint64_t bits = mix(draft.seed_for("lengths in pages"), n);
    const int64_t any = was_drawn ? lengths[n] : static_cast<int64_t>(mix(bits, 0) % (keys + 1));
    const int64_t full = any / page_size * page_size;
    const int64_t kinds[] = {any, any, full > 0 ? full : any, std::min(full + 1, keys)};
    const int64_t length = kinds[bits % std::size(kinds)];
    lengths[n] = draft.allows("Lk", length) ? length : keys;
  }
  *std::ranges::max_element(lengths) = keys;
  draft.add("kv_len", {std::ssize(lengths)}, DType::i64,
            [&](const Element& e) { return static_cast<double>(lengths[e[0]]); });
  if (draft.drawn().inputs.contains("indices")) {
    Case shortened = draft.drawn();
    fit_selection(shortened);
    draft.drawn().inputs.at("indices").copy_from(shortened.inputs.at("indices"));
  }
}

// As a system prompt is, or all of the shorter sequence after a fork. The pager then finds the
// pages equal.
void share_prefixes(Draft& draft, int64_t page_size, const Shape& lengths) {
  const bool forks = draft.chance("forks", 0.4);
  const TensorMap& inputs = draft.drawn().inputs;
  for (const char* name : {"k", "v"}) {
    const auto sequences =
        keys_by_sequence(inputs.at(name), lengths, inputs.contains("cu_seqlens"));
    for (size_t n = 1; n < lengths.size(); ++n) {
      const int64_t common = std::min(lengths[n - 1], lengths[n]);
      const int64_t shared = forks ? common : (common / page_size + 1) / 2 * page_size;
      sequences[n].slice(1, 0, shared).copy_from(sequences[n - 1].slice(1, 0, shared));
    }
  }
}

int64_t draw_pool_size(Draft& draft, int64_t needed, int64_t page_size) {
  const double page_bytes = bytes_per_slot(draft) * static_cast<double>(page_size);
  Shape sizes = {needed, needed + 1, needed + 1, needed + 3, needed + 3};
  // The last two take ids past 8 and 16 bits.
  for (const int64_t size : {2 * needed + 5, 2 * needed + 5, needed + 300, kFarPages}) {
    if (size > needed && static_cast<double>(size) * page_bytes <= kCheapPool) {
      sizes.push_back(size);
    }
  }
  const int64_t pages = draft.dim("P", sizes, [&](int64_t size) { return size >= needed; });
  // 70,000 pages of 16 keys, for one head of 128 in 16 bits.
  constexpr double kLargestPool = 3e8;
  draft.require_room("bytes in a pool", static_cast<double>(pages) * page_bytes,
                     draft.limits().large ? kLargestCopiedPool : kLargestPool);
  return pages;
}

Presenter draw_paging(Draft& draft, const Spelling& spelling) {
  Shape lengths = key_counts(draft.drawn().inputs);
  const int64_t page_size = draw_page_size(draft, lengths);
  if (!draft.drawn().inputs.contains("cu_seqlens")) {
    draw_lengths(draft, page_size, lengths);
  }
  if (lengths.size() > 1 && draft.chance("shared pages", 0.4)) {
    share_prefixes(draft, page_size, lengths);
  }
  return [&draft, page_size, csr = spelling[0] == kKvIndptr](const Problem& plain) {
    Paging paging{.page_size = page_size, .csr = csr, .seed = draft.seed_for("pages")};
    paging.pages = draw_pool_size(draft, pages_needed(plain, page_size), page_size);
    const int64_t needed = width_needed(plain, page_size);
    if (!csr) {
      paging.width = draft.dim("M", {needed, needed + 1, needed + 3, 2 * needed + 1},
                               [&](int64_t width) { return width >= needed; });
    }
    paging.shuffled = draft.chance("pages in any order", 0.9);
    const bool is_loud = draft.chance("loud stale slots", 0.95);
    paging.stale = is_loud ? Paging::Stale::loud : Paging::Stale::zeros;
    return paged_case(plain, paging);
  };
}

int64_t allowed_from(const DimRules& rules, const std::string& dim, int64_t least, int64_t wanted) {
  Shape sizes = rules.landmarks(dim);
  std::ranges::sort(sizes);
  sizes.insert(sizes.begin(), {wanted, least});
  const auto size = std::ranges::find_if(
      sizes, [&](int64_t one) { return one >= least && rules.allows(dim, one, {}); });
  if (size == sizes.end()) {
    refuse("no size of {} from {} on fits --dim", dim, least);
  }
  return *size;
}

Case page_given(const Problem& plain, const Spelling& spelling, const DimRules& rules,
                uint64_t seed) {
  // Small enough for the few keys of a golden vector to cross pages.
  constexpr int64_t kSizes[] = {16, 1, 4, 3, 8};
  Paging paging{.csr = spelling[0] == kKvIndptr, .seed = seed};
  paging.page_size = allowed_from(rules, "S", 1, kSizes[seed % std::size(kSizes)]);
  const int64_t pages = pages_needed(plain, paging.page_size);
  const int64_t width = width_needed(plain, paging.page_size);
  paging.pages = allowed_from(rules, "P", pages, pages + 3);
  paging.width = allowed_from(rules, "M", width, width + 2);
  return paged_case(plain, paging);
}

std::vector<Restatement> vary_unused(const Problem& plain, std::string_view property) {
  const bool poisons = property == "unused-nan" || property == "hidden-nan";
  if (!poisons && property != "unused-entries") {
    return {};
  }
  Paging paging = paging_of(plain);
  const PageTable table = read_page_table(as_read(plain).inputs);
  const auto has_unused_entry = [&](const Shape& ids) { return std::ssize(ids) < paging.width; };
  const auto has_unused_slot = [&](int64_t keys) { return keys % table.page_size != 0; };
  if (poisons && (paging.pages > pages_needed(plain, table.page_size) ||
                  std::ranges::any_of(table.lengths, has_unused_slot))) {
    paging.stale = Paging::Stale::nan;
    return {{"with NaN in the pools' unused slots", paged_case(plain, paging, table)}};
  }
  if (!poisons && !paging.csr && std::ranges::any_of(table.pages, has_unused_entry)) {
    paging.wild_entries = true;
    return {{"with ids outside the pool in the table's unused entries",
             paged_case(plain, paging, table)}};
  }
  return {};
}

}  // namespace

PresentationSuite paging_suite() {
  return {.presentation = &paged_cache(),
          .draw = draw_paging,
          .present_given = page_given,
          .landmarks = {{"S", 1}, {"S", kLargestUsualPage}, {"P", kFarPages}},
          .variations = vary_unused,
          .misreadings = misread_tables,
          .find_stray_read = find_stray_slot,
          .describe_place = describe_slot,
          .picture = picture_page_table};
}

}  // namespace attncheck
