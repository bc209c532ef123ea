#include "properties/conventions/sizes.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "properties/conventions/size_rules.h"

namespace attncheck::conventions {
namespace {

// Both lengths at once stop here, where a kernel on the CPU takes a second.
constexpr int64_t kLongestSquare = 2048;
// Just past the widest usual tile.
constexpr int64_t kLargestOfLayers = 129;

struct SizeLists {
  Shape first;
  Shape further;  // once one of the first is not taken
};

SizeLists sizes_for(Counts counts) {
  switch (counts) {
    case Counts::batch_items:
      return {{0, 1, 2, 3, 9}, {4, 8, 16, 32, 64}};
    case Counts::heads:
    case Counts::query_heads:
      return {{1, 3, 4, 8}, {2, 5, 6, 12, 16, 24, 32, 64, 128}};
    case Counts::channels:
      return {{1, 8, 17, 32, 80, 128, 256, 576},
              {2, 3, 4, 12, 16, 24, 40, 48, 64, 72, 96, 100, 112, 160, 192, 512, 1024}};
    case Counts::slots:
      return {{1, 3, 16, 64, 256}, {2, 4, 8, 24, 32, 48, 128, 512, 1024}};
    default:
      // The last two are multiples of 256 past windows of 1,024 and 4,096.
      return {{0, 1, 7, 33, 64, 100, 129, 256, 1280, 4352},
              {2, 4, 8, 16, 32, 48, 96, 192, 384, 512, 1024, 2048}};
  }
}

// A survey is read twice. The command leaves out only what the kernel refuses, and the rehearsal
// also what it fails on.
enum class Excluding { refusals, failures_too };

bool is_left_in(Reception reception, Excluding excluding) {
  return reception == Reception::answered ||
         (reception == Reception::failed && excluding == Excluding::refusals);
}

using Receptions = std::map<int64_t, Reception>;

TriedSizes tried_in(const Receptions& receptions, Excluding excluding) {
  TriedSizes tried;
  for (const auto& [size, reception] : receptions) {
    if (reception != Reception::untried) {
      tried[size] = is_left_in(reception, excluding);
    }
  }
  return tried;
}

class SizeSurvey {
 public:
  SizeSurvey(Sampler& sampler, const Setup& base, Findings& findings)
      : sampler_(sampler), variant_(sampler.variant()), base_(base), findings_(findings) {}

  void run() {
    const Names channels = among_fixed(variant_.dims_counting({Counts::channels}));
    survey_group({channels.rbegin(), channels.rend()});
    survey_group(among_fixed(variant_.dims_counting({Counts::query_heads, Counts::heads})));
    survey_group(among_fixed(variant_.dims_counting({Counts::tokens, Counts::keys})));
    survey_group(among_fixed(variant_.dims_counting({Counts::batch_items})));
    survey_pages();
    Names rules;
    for (const Option& option : findings_.stated) {
      if (option.name == "--dim") {
        rules.push_back(option.value);
      }
    }
    findings_.lines.push_back(
        {"sizes", rules.empty() ? "no limit to state" : join(rules, " ") + ". It refuses others"});
  }

 private:
  Names among_fixed(Names dims) const {
    std::erase_if(dims, [&](const std::string& dim) { return !contains(sampler_.dims(), dim); });
    return dims;
  }

  bool has_own_rule(const std::string& dim) const {
    return std::ranges::any_of(sampler_.limits().dims.items(), [&](std::string item) {
      std::erase(item, ' ');
      return item.starts_with(dim + "=");
    });
  }

  bool is_too_large(const Dims& sizes) const {
    int64_t long_ones = 0;
    for (const auto& [dim, size] : sizes) {
      const int64_t first = base_.sizes.at(dim);
      if (sampler_.is_layer() && size > std::max(kLargestOfLayers, 4 * first)) {
        return true;
      }
      long_ones += size > std::max(first, kLongestSquare) ? 1 : 0;
    }
    return long_ones > 1;
  }

  // How wide a head may be often depends on the type.
  Attempt attempt_at(const std::string& topic, const std::string& label,
                     const std::vector<Dims>& forms) const {
    std::vector<DType> types = {base_.dtype};
    const bool is_width = variant_.find_dim(forms[0].begin()->first)->counts == Counts::channels;
    if (const auto narrow = narrow_type(); narrow && is_width) {
      types.push_back(*narrow);
    }
    Attempt attempt{topic, label, {}};
    for (const DType dtype : types) {
      for (const Dims& form : forms) {
        Setup setup = base_;
        setup.dtype = dtype;
        setup.sizes = form;
        setup.sizes.insert(base_.sizes.begin(), base_.sizes.end());
        if (!is_too_large(form)) {
          attempt.setups.push_back(setup);
        }
      }
    }
    return attempt;
  }

  // One of 16 bits that it has answered in, if the first case has a wider one.
  std::optional<DType> narrow_type() const {
    for (const Sample& sample : sampler_.samples()) {
      if (sample.reception == Reception::answered &&
          byte_size(sample.setup.dtype) < byte_size(base_.dtype)) {
        return sample.setup.dtype;
      }
    }
    return std::nullopt;
  }

  // By itself, then with its partner equal to it, and then in their first ratio.
  std::vector<Dims> forms_of(const std::string& dim, int64_t size, const std::string& partner,
                             bool is_tied) const {
    if (partner.empty()) {
      return {{{dim, size}}};
    }
    const int64_t own = base_.sizes.at(dim);
    const int64_t other = base_.sizes.at(partner);
    std::vector<Dims> forms;
    for (const int64_t its : {is_tied ? size : other, size, size * other / own}) {
      const Dims form = {{dim, size}, {partner, its}};
      if (std::ranges::count(forms, form) == 0 && (its > 0 || size == 0)) {
        forms.push_back(form);
      }
    }
    return forms;
  }

  Receptions survey(const std::string& dim, const std::string& partner, bool is_tied) {
    Receptions receptions = {{base_.sizes.at(dim), Reception::answered}};
    const auto try_sizes = [&](Shape sizes) {
      std::erase_if(sizes, [&](int64_t size) {
        return !receptions.emplace(size, Reception::untried).second;
      });
      std::vector<Attempt> attempts;
      for (const int64_t size : sizes) {
        const std::string label = fmt::format("{}{}={}", is_tied ? partner + "=" : "", dim, size);
        attempts.push_back(attempt_at(dim, label, forms_of(dim, size, partner, is_tied)));
      }
      const std::vector<Reception> got = sampler_.run(attempts);
      for (size_t i = 0; i < sizes.size(); ++i) {
        receptions[sizes[i]] = got[i];
      }
      return !sizes.empty();
    };
    const SizeLists lists = sizes_for(variant_.find_dim(dim)->counts);
    try_sizes(lists.first);
    if (has_own_rule(dim) || !sampler_.limits().dims.landmarks(dim).empty()) {
      try_sizes(sampler_.limits().dims.landmarks(dim));
      return receptions;
    }
    const auto is_turned_down = [](const auto& tried) { return tried.first > 0 && !tried.second; };
    for (const Excluding excluding : exclusions()) {
      if (std::ranges::any_of(tried_in(receptions, excluding), is_turned_down)) {
        try_sizes(lists.further);
        for (bool is_new = true; is_new;) {
          is_new = try_sizes(sizes_to_confirm(tried_in(receptions, excluding)));
        }
      }
    }
    return receptions;
  }

  // Where a kernel crashes is not worth many more crashes.
  std::vector<Excluding> exclusions() const {
    if (std::ranges::any_of(sampler_.samples(), &Sample::is_lost)) {
      return {Excluding::refusals};
    }
    return {Excluding::refusals, Excluding::failures_too};
  }

  void add(const std::string& rule, Excluding excluding) {
    (excluding == Excluding::refusals ? findings_.stated : findings_.running)
        .push_back({"--dim", rule});
  }

  // A second rule for a dimension would allow more, and so the user's own stands alone.
  void add_rule(const std::string& dim, const Receptions& receptions, bool is_limited) {
    Names refused;
    for (const auto& [size, reception] : receptions) {
      if (reception == Reception::refused) {
        refused.push_back(std::to_string(size));
      }
    }
    bool is_stated = false;
    for (const Excluding excluding : {Excluding::refusals, Excluding::failures_too}) {
      const auto rule = rule_for(tried_in(receptions, excluding));
      if (rule && !is_limited && !sampler_.was_cut_short()) {
        add(dim + "=" + *rule, excluding);
        is_stated = is_stated || excluding == Excluding::refusals;
      }
    }
    if (!is_stated && !refused.empty()) {
      findings_.notes.push_back(
          fmt::format("It refuses {}={}, {}. `check` skips such cases, and shows that.", dim,
                      join(refused, ","),
                      is_limited ? "though --dim allows that" : "for which no rule was found"));
    }
  }

  Reception try_unequal(const std::string& follower, const std::string& leader,
                        const std::set<std::pair<int64_t, int64_t>>& pairs) {
    const std::string topic = fmt::format("{} other than {}", follower, leader);
    Attempt attempt{topic, topic, {}};
    for (const auto& [own, other] : pairs) {
      if (own != other && own > 0 && other > 0) {
        const Attempt one = attempt_at(topic, topic, {{{follower, own}, {leader, other}}});
        std::ranges::copy(one.setups, std::back_inserter(attempt.setups));
      }
    }
    return sampler_.run(attempt);
  }

  // One dimension, or two of which the first may have to equal the second.
  void survey_group(const Names& dims) {
    if (dims.size() == 2 && survey_if_tied(dims[0], dims[1])) {
      return;
    }
    for (const std::string& dim : dims) {
      const std::string partner = dims.size() != 2 ? "" : dim == dims[0] ? dims[1] : dims[0];
      add_rule(dim, survey(dim, partner, /*is_tied=*/false), has_own_rule(dim));
    }
  }

  bool survey_if_tied(const std::string& follower, const std::string& leader) {
    const int64_t a = base_.sizes.at(leader);
    if (base_.sizes.at(follower) != a) {
      return false;
    }
    // The last has the widths of latent attention, or a group of four.
    Reception unequal = try_unequal(
        follower, leader,
        {{2 * a, a}, {a, 2 * a}, {a / 2, a}, {a, a / 2}, {1, a}, {2 * a, 3 * a}, {4 * a, a}});
    if (unequal == Reception::answered) {
      return false;
    }
    const Receptions receptions = survey(leader, follower, /*is_tied=*/true);
    // Sizes that it takes may be far apart.
    constexpr size_t kMostPairs = 6;
    std::set<std::pair<int64_t, int64_t>> pairs;
    for (const auto& [size, reception] : receptions) {
      if (reception == Reception::answered && size > a / 4 && pairs.size() < kMostPairs) {
        pairs.insert({{size, a}, {a, size}});
      }
    }
    unequal = std::max(unequal, try_unequal(follower, leader, pairs));
    if (unequal == Reception::answered) {
      return false;
    }
    const bool is_limited = !sampler_.limits().dims.landmarks(leader).empty();
    add_rule(leader, receptions, is_limited);
    const std::string tie =
        has_own_rule(follower) ? leader + "=" + follower : follower + "=" + leader;
    const bool can_state = !(has_own_rule(follower) && has_own_rule(leader)) &&
                           unequal != Reception::untried && !sampler_.was_cut_short();
    for (const Excluding excluding : {Excluding::refusals, Excluding::failures_too}) {
      if (can_state && !is_left_in(unequal, excluding)) {
        add(tie, excluding);
      }
    }
    return true;
  }

  // In the first case that has any.
  void survey_pages() {
    for (const std::string& dim : among_fixed(variant_.dims_counting({Counts::slots}))) {
      const auto has_it = [&](const Sample& sample) {
        return sample.reception == Reception::answered &&
               sample.description.find(" " + dim + "=") != std::string::npos;
      };
      const auto paged = std::ranges::find_if(sampler_.samples(), has_it);
      if (paged != sampler_.samples().end()) {
        base_ = paged->setup;
        survey_group({dim});
      }
    }
  }

  Sampler& sampler_;
  const Variant& variant_;
  Setup base_;
  Findings& findings_;
};

}  // namespace

void survey_sizes(Sampler& sampler, const Setup& base, Findings& findings) {
  SizeSurvey(sampler, base, findings).run();
}

}  // namespace attncheck::conventions
