#include "judge/places.h"

#include <fmt/core.h>

#include <map>

namespace attncheck {
namespace {

// Further runs are only counted.
constexpr size_t kMostRunsListed = 4;

std::string with_commas(int64_t number) {
  std::string text = std::to_string(number);
  for (int64_t at = std::ssize(text) - 3; at > 0; at -= 3) {
    text.insert(at, ",");
  }
  return text;
}

std::string noun_for(const Variant& variant, const TensorSpec& output, size_t axis) {
  static const std::map<Counts, std::string> kNouns = {{Counts::batch_items, "batch item"},
                                                       {Counts::sequences, "sequence"},
                                                       {Counts::heads, "head"},
                                                       {Counts::query_heads, "head"},
                                                       {Counts::tokens, "row"},
                                                       {Counts::keys, "key"},
                                                       {Counts::frames, "frame"},
                                                       {Counts::pages, "page"},
                                                       {Counts::slots, "slot"},
                                                       {Counts::levels, "level"}};
  const Dimension* dim = variant.find_dim(output.axes[axis]);
  if (dim != nullptr && kNouns.contains(dim->counts)) {
    return kNouns.at(dim->counts);
  }
  if (axis + 1 == output.axes.size()) {
    return "channel";
  }
  return axis + 2 == output.axes.size() ? "row" : fmt::format("axis-{} position", axis);
}

std::string list_runs(const Runs& runs, int64_t first) {
  Names items;
  int64_t unlisted = 0;
  for (const auto& [begin, end] : runs) {
    if (items.size() >= kMostRunsListed) {
      unlisted += end - begin;
    } else if (end - begin > 2) {
      items.push_back(with_commas(first + begin) + " to " + with_commas(first + end - 1));
    } else {
      for (int64_t index = begin; index < end; ++index) {
        items.push_back(with_commas(first + index));
      }
    }
  }
  if (unlisted > 0) {
    items.push_back(with_commas(unlisted) + " more");
  }
  const std::string last = items.back();
  items.pop_back();
  return items.empty() ? last : join(items) + " and " + last;
}

// `first` is where the axis starts in the whole case.
std::string describe_runs(const std::string& noun, const Runs& runs, int64_t first, int64_t size) {
  const Range run = runs.front();
  if (runs.size() == 1 && run.size() == 1) {
    return noun + " " + with_commas(first + run.begin);
  }
  if (runs.size() == 1 && run.end == size && first + run.begin == 1) {
    return noun + "s past the first";
  }
  if (runs.size() == 1 && run.end == size) {
    return fmt::format("{}s from {} on", noun, with_commas(first + run.begin));
  }
  return noun + "s " + list_runs(runs, first);
}

}  // namespace

Place whole_of(const TensorSpec& output) {
  Place place;
  for (const int64_t size : output.shape) {
    place.push_back({{0, size}});
  }
  return place;
}

std::string describe_place(const Problem& problem, const TensorSpec& output, const Place& place) {
  Names parts;
  for (size_t axis = 0; axis < place.size(); ++axis) {
    if (place[axis].front().size() < output.shape[axis]) {
      parts.push_back(describe_runs(noun_for(*problem.variant, output, axis), place[axis],
                                    problem.first_along(output.axes[axis]), output.shape[axis]));
    }
  }
  return join(parts);
}

}  // namespace attncheck
