// With v = 1 in some slots of the pool and 0 in the others, a row of `out` is the weight that the
// kernel gives to those slots. Halving them finds one.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "core/presentations/paged_cache.h"
#include "core/stored/stored.h"
#include "properties/presentations/paging_diagnosis.h"

namespace attncheck {
namespace {

// A pool of a million slots takes 40 runs.
constexpr std::chrono::seconds kSlotSearchTime(5);

// Slots are numbered page·S + offset.
class SlotSearch {
 public:
  SlotSearch(const Problem& plain, const Shape& row, const Implementation& implementation,
             const Contract& contract)
      : paged_(as_read(plain)),
        table_(read_page_table(paged_.inputs)),
        where_(plain, row),
        element_{row[0], row[1], row[2], 0},
        implementation_(implementation),
        contract_(contract) {
    for (int64_t key = 0; key < table_.lengths[where_.sequence]; ++key) {
      own_.push_back(pages()[key / table_.page_size] * table_.page_size + key % table_.page_size);
    }
  }

  std::optional<std::string> run() const {
    const Shape foreign = foreign_slots();
    const auto total = weigh(foreign);
    if (!total || total->excess <= 0) {
      return std::nullopt;
    }
    const auto missing = narrow(own_, /*sign=*/-1);
    const auto stray = narrow(foreign, /*sign=*/1);
    const std::string query = fmt::format("query {} of sequence {}", where_.query, where_.sequence);
    std::string line = stray ? fmt::format("{} gives weight {:.3g} to {}", query, stray->weight.got,
                                           describe_foreign(stray->slot))
                             : fmt::format("{} gives weight {:.3g} to slots that are not its own",
                                           query, total->got);
    // Stray slots take their share from every key, and a key that is left out loses far more.
    const bool is_in_last_page =
        stray && !pages().empty() && stray->slot / table_.page_size == pages().back();
    const double left = std::max(0.0, 1 - total->got);
    if (missing && !is_in_last_page && missing->weight.got <= missing->weight.expected * left / 8) {
      const int64_t key = std::ranges::find(own_, missing->slot) - own_.begin();
      line += fmt::format(". It leaves out its key {}, at {}: {}", key,
                          table_.entry_name(where_.sequence, key / table_.page_size),
                          name_of_slot(missing->slot));
    }
    return line;
  }

 private:
  struct Weight {
    double got;
    double expected;
    double excess;  // got − expected, or 0 inside the budget
  };

  struct Culprit {
    int64_t slot;
    Weight weight;
  };

  const Shape& pages() const { return table_.pages[where_.sequence]; }

  Shape foreign_slots() const {
    Shape slots(paged_.dim("P") * table_.page_size);
    std::iota(slots.begin(), slots.end(), 0);
    std::ranges::for_each(own_, [&](int64_t slot) { slots[slot] = -1; });
    std::erase(slots, -1);
    return slots;
  }

  Tensor marked_pool(const Shape& slots) const {
    const Tensor& v = paged_.input("v");
    std::vector<float> marks(v.dim(0) * v.dim(2));
    std::ranges::for_each(slots, [&](int64_t slot) { marks[slot] = 1; });
    const Tensor column = Tensor::zeros(v.dtype(), {v.dim(0), 1, v.dim(2), 1});
    column.assign(marks);
    return column.broadcast_to(v.shape());
  }

  std::optional<Weight> weigh(const Shape& slots) const {
    if (slots.empty() || std::chrono::steady_clock::now() > deadline_) {
      return std::nullopt;
    }
    Case marked = paged_.to_case();
    marked.inputs["v"] = marked_pool(slots);
    use_unit_scales(marked, "v");
    Expectation expectation(validate(marked), /*digits50_work=*/0);
    const Execution execution = execute(implementation_, expectation.problem());
    if (!execution.done()) {
      return std::nullopt;
    }
    const Tensor& expected = expectation.outputs().at("out");
    const int64_t position = std::inner_product(element_.begin(), element_.end(),
                                                expected.strides().begin(), int64_t{0});
    const double budget = slack(expectation.allowances(contract_).outputs.at("out"), position);
    const double got = execution.outputs.at("out").at(element_);
    const double error = got - expected.at(element_);
    return Weight{got, expected.at(element_), std::abs(error) > budget ? error : 0};
  }

  // A slot with too much weight, or for a negative sign too little.
  std::optional<Culprit> narrow(Shape slots, int sign) const {
    std::optional<Weight> kept = slots.size() == 1 ? weigh(slots) : std::nullopt;
    while (slots.size() > 1) {
      const auto middle = slots.begin() + std::ssize(slots) / 2;
      const Shape low(slots.begin(), middle);
      const Shape high(middle, slots.end());
      const auto of_low = weigh(low);
      const auto of_high = weigh(high);
      if (!of_low || !of_high) {
        return std::nullopt;
      }
      // Relative to what was due, so that a dropped key wins over a heavy one that is diluted.
      const auto fault = [&](const Weight& weight) {
        return sign > 0 || weight.excess == 0 ? weight.excess : -weight.excess / weight.expected;
      };
      const bool is_low = fault(*of_low) >= fault(*of_high);
      kept = is_low ? of_low : of_high;
      slots = is_low ? low : high;
    }
    return kept && sign * kept->excess > 0 ? std::optional(Culprit{slots[0], *kept}) : std::nullopt;
  }

  std::string name_of_slot(int64_t slot) const {
    return fmt::format("page {}, slot {}", slot / table_.page_size, slot % table_.page_size);
  }

  std::string describe_foreign(int64_t slot) const {
    const int64_t page = slot / table_.page_size;
    const int64_t n = where_.sequence;
    const int64_t used = std::ssize(pages());
    if (used > 0 && pages().back() == page) {
      return fmt::format("{}, which lies past its length of {} in its last page, {}",
                         name_of_slot(slot), table_.lengths[n], table_.entry_name(n, used - 1));
    }
    for (int64_t other = 0; other < table_.sequences(); ++other) {
      const Shape& ids = table_.pages[other];
      if (const auto found = std::ranges::find(ids, page); found != ids.end()) {
        return fmt::format("{}, which is {} of sequence {}", name_of_slot(slot),
                           table_.entry_name(other, found - ids.begin()), other);
      }
    }
    const Tensor* rows = paged_.find(kBlockTable);
    if (rows != nullptr && used < rows->dim(1) &&
        rows->at({n, used}) == static_cast<double>(page)) {
      return fmt::format("{}, a stale page that unused entries such as {} point to",
                         name_of_slot(slot), table_.entry_name(n, used));
    }
    return name_of_slot(slot) + ", which no sequence uses";
  }

  const Problem& paged_;
  PageTable table_;
  SequenceRow where_;
  Shape element_;
  const Implementation& implementation_;
  const Contract& contract_;
  Shape own_;  // by key
  std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + kSlotSearchTime;
};

}  // namespace

std::optional<std::string> find_stray_slot(const Problem& plain, const Shape& row,
                                           const Implementation& implementation,
                                           const Contract& contract) {
  // The kernel would not get such a pool as it is.
  if (as_read(plain).input("k").byte_count() > kLargestCopiedPool) {
    return std::nullopt;
  }
  // Blocks and latent values cannot be marked by themselves.
  const Tensor* values = as_read(plain).find("v");
  if (values == nullptr || values->dtype() == DType::u8) {
    return std::nullopt;
  }
  return SlotSearch(plain, row, implementation, contract).run();
}

}  // namespace attncheck
