#include "reports/watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <tuple>

namespace attncheck {
namespace {

// A back end that is wrong everywhere has one fault. The table and the JSON report show the rest.
constexpr size_t kMostWrongCallsShown = 3;

// Past this many, a row of the map is no longer read head by head.
constexpr size_t kMostHeadsInMap = 128;
constexpr size_t kHeadsInGroup = 8;

auto identity_of(const WatchedLayer& layer) {
  return std::tie(layer.module, layer.implementation, layer.dtype, layer.contract);
}

std::string module_name(const std::string& module) {
  return module.empty() ? "(the model)" : module;
}

std::string calls_text(int64_t calls) {
  return fmt::format("{} attention {}", calls, calls == 1 ? "call" : "calls");
}

int64_t calls_in(const Cell& cell) {
  int64_t calls = 0;
  for (const auto& [outcome, number] : cell.counts) {
    calls += number;
  }
  return calls;
}

int64_t undecided_in(const Cell& cell) {
  return calls_in(cell) - cell.count(Outcome::pass) - cell.count(Outcome::fail);
}

Cell total_of_layers(const WatchSummary& watch) {
  Cell total;
  for (const WatchedLayer& layer : watch.layers) {
    total.add(cell_of_layer(layer));
  }
  return total;
}

Outcome worse_of(Outcome a, Outcome b) {
  return a == Outcome::fail || b == Outcome::pass ? a : b;
}

void add_to_head(WatchedHead& head, const WatchedHead& later) {
  head.worst_share = std::max(head.worst_share, later.worst_share);
  head.outcome = worse_of(head.outcome, later.outcome);
}

void add_to_layer(WatchedLayer& layer, const WatchedLayer& later) {
  for (const auto& [outcome, number] : later.counts) {
    layer.counts[outcome] += number;
  }
  layer.most_queries = std::max(layer.most_queries, later.most_queries);
  layer.most_keys = std::max(layer.most_keys, later.most_keys);
  layer.worst_grade = std::max(layer.worst_grade, later.worst_grade);
  layer.heads.resize(std::max(layer.heads.size(), later.heads.size()));
  for (size_t h = 0; h < later.heads.size(); ++h) {
    add_to_head(layer.heads[h], later.heads[h]);
  }
  if (!layer.doubt) {
    layer.doubt = later.doubt;
  }
}

std::string map_row(const std::vector<WatchedHead>& heads) {
  std::string row;
  for (size_t h = 0; h < std::min(heads.size(), kMostHeadsInMap); ++h) {
    row += h > 0 && h % kHeadsInGroup == 0 ? " " : "";
    row += heads[h].outcome == Outcome::fail ? 'X' : heads[h].outcome == Outcome::pass ? '.' : '?';
  }
  return heads.empty() ? "-" : heads.size() > kMostHeadsInMap ? row + " and more" : row;
}

Names layer_row(size_t place, const WatchedLayer& layer) {
  const Cell cell = cell_of_layer(layer);
  const bool judged = !layer.heads.empty();
  const auto if_judged = [&](const std::string& text) { return judged ? text : "-"; };
  return {std::to_string(place),
          module_name(layer.module),
          layer.implementation,
          if_judged(layer.dtype),
          if_judged(layer.contract),
          if_judged(fmt::format("{}x{}", layer.most_queries, layer.most_keys)),
          std::to_string(cell.count(Outcome::pass)),
          std::to_string(cell.count(Outcome::fail)),
          std::to_string(undecided_in(cell)),
          if_judged(figure(cell.worst_share)),
          layer.worst_grade > 0 ? fmt::format("{:.2f}", layer.worst_grade) : "-",
          map_row(layer.heads)};
}

Picture map_picture(const WatchSummary& watch) {
  size_t heads = 0;
  for (const WatchedLayer& layer : watch.layers) {
    heads = std::max(heads, std::min(layer.heads.size(), kMostHeadsInMap));
  }
  Picture picture{.title = "Error over budget, by layer and head",
                  .kind = "share",
                  .rows = {.name = "# in the table", .count = std::ssize(watch.layers)},
                  .columns = {.name = "head", .count = static_cast<int64_t>(heads)}};
  for (const WatchedLayer& layer : watch.layers) {
    std::vector<double>& row = picture.values.emplace_back(heads);
    for (size_t h = 0; h < std::min(heads, layer.heads.size()); ++h) {
      row[h] = layer.heads[h].worst_share;
    }
  }
  return picture;
}

Incident incident_of_call(const WrongCall& wrong) {
  const char* noun = wrong.heads.size() == 1 ? "head" : "heads";
  const std::string heads =
      wrong.heads.empty() ? "" : fmt::format(" · {} {}", noun, fmt::join(wrong.heads, ", "));
  Names lines = wrong.diagnosis;
  lines.push_back(wrong.message);
  lines.push_back("case: " + wrong.description);
  return {Outcome::fail,
          module_name(wrong.module),
          wrong.implementation,
          "agreement",
          fmt::format("call {} · {}{} · {} · {}", wrong.call, module_name(wrong.module), heads,
                      wrong.implementation, wrong.dtype),
          lines,
          wrong.replay.value_or(""),
          wrong.pictures};
}

// One line for each reason, since the layers of a model mostly share theirs.
Names doubt_notes(const WatchSummary& watch) {
  std::vector<std::pair<std::string, Names>> groups;
  for (const WatchedLayer& layer : watch.layers) {
    if (!layer.doubt) {
      continue;
    }
    auto group = std::ranges::find(groups, *layer.doubt, &std::pair<std::string, Names>::first);
    if (group == groups.end()) {
      group = groups.insert(group, {*layer.doubt, {}});
    }
    group->second.push_back(module_name(layer.module));
  }
  Names notes;
  for (const auto& [doubt, modules] : groups) {
    const std::string others =
        modules.size() > 1 ? fmt::format(" and {} more", modules.size() - 1) : "";
    notes.push_back(fmt::format("no verdict in {}{}: {}", modules.front(), others, doubt));
  }
  return notes;
}

}  // namespace

bool has_failed(const WatchSummary& watch, const WatchedLayer& layer) {
  return std::ranges::any_of(watch.layers, [&](const WatchedLayer& known) {
    return identity_of(known) == identity_of(layer) &&
           cell_of_layer(known).count(Outcome::fail) > 0;
  });
}

void add_calls(WatchSummary& watch, const WatchSummary& later) {
  for (const std::string& oracle : later.oracles) {
    if (!contains(watch.oracles, oracle)) {
      watch.oracles.push_back(oracle);
    }
  }
  for (const WatchedLayer& layer : later.layers) {
    if (!later.failures.empty() && !has_failed(watch, layer)) {
      std::ranges::copy_if(later.failures, std::back_inserter(watch.failures),
                           [&](const WrongCall& wrong) { return wrong.module == layer.module; });
    }
    const auto known = std::ranges::find(watch.layers, identity_of(layer), identity_of);
    if (known == watch.layers.end()) {
      watch.layers.push_back(layer);
    } else {
      add_to_layer(*known, layer);
    }
  }
}

void decide_watch(Report& report) {
  const Cell total = total_of_layers(*report.watch);
  report.verdict = Verdict::inconclusive;
  report.reason.clear();
  if (total.count(Outcome::fail) > 0) {
    report.verdict = Verdict::fail;
  } else if (calls_in(total) == 0) {
    report.reason = "no attention call was seen";
  } else if (undecided_in(total) > 0) {
    report.reason =
        fmt::format("no verdict on {} of {}", undecided_in(total), calls_text(calls_in(total)));
  } else {
    report.verdict = Verdict::pass;
  }
}

Section watch_section(const WatchSummary& watch) {
  const Cell total = total_of_layers(watch);
  Section section{"Attention calls"};
  section.intro = {fmt::format("{}: {}", watch.model, calls_text(calls_in(total)))};
  if (watch.layers.empty()) {
    return section;
  }
  section.table = {{"#", "module", "back end", "dtype", "contract", "queries x keys", "passed",
                    "failed", "no verdict", "error/budget", "grade", "heads"}};
  for (size_t place = 0; place < watch.layers.size(); ++place) {
    section.table.push_back(layer_row(place, watch.layers[place]));
  }
  if (!watch.oracles.empty()) {
    section.notes = {"heads, from 0: . right, X wrong, ? the budget said little in some call"};
    section.pictures = {map_picture(watch)};
  }
  std::ranges::copy(doubt_notes(watch), std::back_inserter(section.notes));
  const size_t shown = std::min(watch.failures.size(), kMostWrongCallsShown);
  for (size_t i = 0; i < shown; ++i) {
    section.incidents.push_back(incident_of_call(watch.failures[i]));
  }
  if (shown < watch.failures.size()) {
    section.notes.push_back(
        fmt::format("{} layers failed; the first {} follow", watch.failures.size(), shown));
  }
  return section;
}

Cell cell_of_layer(const WatchedLayer& layer) {
  Cell cell{module_name(layer.module), layer.implementation, layer.dtype, "agreement",
            layer.counts};
  for (const WatchedHead& head : layer.heads) {
    cell.worst_share = std::max(cell.worst_share, head.worst_share);
  }
  cell.worst_grade = layer.worst_grade;
  cell.skip_reason = layer.doubt.value_or("");
  return cell;
}

}  // namespace attncheck
