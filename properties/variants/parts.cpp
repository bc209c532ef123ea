#include "properties/variants/parts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "properties/variants/magnitudes.h"

namespace attncheck::suites {
namespace {

Fill cell_mask(Draft& draft, const Shape& shape) {
  const uint64_t seed = draft.seed_for("cells");
  const int rank = static_cast<int>(shape.size());
  const int dead_axis = static_cast<int>(seed % rank);
  // One cell is always present.
  const auto is_lone = [=](const Element& e) {
    for (int axis = 0; axis < rank; ++axis) {
      if (e[axis] != static_cast<int64_t>(mix(seed, axis) % shape[axis])) {
        return false;
      }
    }
    return true;
  };
  const auto on_dead_line = [=](const Element& e) {
    uint64_t line = seed;
    for (int axis = 0; axis < rank; ++axis) {
      line = mix(line, axis == dead_axis ? 0 : e[axis]);
    }
    return line % 3 == 0;
  };
  enum Kind { kMostCells, kHalfOfThem, kDeadLines, kOneCell, kAllCells, kKinds };
  const int64_t kind = draft.below("kind of valid", kKinds);
  const double share = std::vector{0.75, 0.5, 0.9, 0.0, 1.0}[kind];
  return [=](const Element& e) {
    return is_lone(e) || (e.uniform() < share && !(kind == kDeadLines && on_dead_line(e))) ? 1 : 0;
  };
}

}  // namespace

Shape head_sizes(Size size) {
  switch (size) {
    case Size::tiny:
      return {1, 2, 3, 4, 5, 8, 16};
    case Size::small:
      return {1, 3, 7, 8, 16, 24, 32, 33, 40, 64, 80, 96, 128, 256};
    case Size::medium:
      return {4, 8, 16, 17, 32, 64, 80, 128};
    default:
      return {4, 8, 16, 32};
  }
}

int64_t draw_key_heads(Draft& draft, const std::string& name, const Shape& usual) try {
  const Shape named = draft.dim_rules().landmarks("Hq");
  return draft.dim(name, usual, [&](int64_t heads) {
    // Twice the largest group in use.
    constexpr int64_t kLargestGroup = 256;
    bool fits = std::ranges::any_of(named, [&](int64_t hq) { return hq > 0 && hq % heads == 0; });
    for (int64_t group = 1; !fits && group <= kLargestGroup; ++group) {
      fits = draft.allows("Hq", group * heads);
    }
    return fits;
  });
} catch (const InputError& error) {
  refuse("{}. Hq has to be a multiple of {}", error.what(), name);
}

int64_t draw_value_size(Draft& draft, int64_t d, const Shape& usual, double probability,
                        const Draft::Fits& fits) {
  probability = !draft.is_real() ? probability : draft.prefers("Dv") ? 1 : 0;
  const bool differs = draft.chance("Dv differs", probability) || (fits && !fits(d));
  return differs ? draft.dim("Dv", usual, fits) : draft.same_length("Dv", d);
}

double most_tokens(const Draft& draft, double elements_per_token) {
  // A quarter of the capacity takes a few tenths of a second to judge.
  return draft.capacity().outputs / 4 / elements_per_token;
}

Extras with_each(const std::vector<Edge>& edges) {
  Extras extras;
  for (const Edge edge : edges) {
    extras.push_back({kEdgeValues, {edge}});
  }
  return extras;
}

Fill tilted_one_hot(int64_t width, int64_t length, bool growing) {
  // From 2^-10 to 2^6, which f16 holds with room for the sums.
  constexpr double kLowest = -10;
  constexpr double kBinades = 16;
  const auto span = static_cast<double>(std::max(length, width * 16));
  return [=, hot = one_hot(width)](const Element& e) {
    const double progress = static_cast<double>(e[-2]) / span;
    const double exponent = kLowest + kBinades * (growing ? progress : 1 - progress);
    const double whole = std::floor(exponent);
    return hot(e) * std::ldexp(1 + exponent - whole, static_cast<int>(whole));
  };
}

Shape broadcast_shape(Draft& draft, const std::string& name, Shape full) {
  for (size_t axis = 0; axis < full.size(); ++axis) {
    // Masks are mostly shared by heads and batch items, and rarely by keys.
    const double probability = std::vector{0.5, 0.4, 0.8, 0.95}.at(axis);
    full[axis] =
        draft.chance(fmt::format("{} spans axis {}", name, axis), probability) ? full[axis] : 1;
  }
  while (full.size() > 2 && full[0] == 1 &&
         draft.chance(fmt::format("{} drops {}", name, full.size()), 0.3)) {
    full.erase(full.begin());
  }
  return full;
}

void add_mask(Draft& draft, const Shape& full) {
  const Shape shape = broadcast_shape(draft, "mask", full);
  const double share = draft.one_of("mask density", {0.75, 0.5, 0.1});
  const bool empty_rows = draft.chance("empty rows", 0.4);
  // Left padding hides whole tiles before the first visible key.
  const int64_t padding = draft.chance("left padding", 0.25) ? shape.back() * 2 / 3 : 0;
  const uint64_t seed = draft.seed_for("empty rows");
  draft.add("mask", shape, DType::boolean, [=](const Element& e) {
    const bool row_is_empty =
        empty_rows && mix(seed, e[-2]) % 4 == 0 && shape[shape.size() - 2] > 1;
    return e.uniform() < share && e[-1] >= padding && !row_is_empty ? 1 : 0;
  });
}

std::vector<Probe> layer_probes(Size largest) {
  return {kRandom.up_to(largest),
          kRandom.up_to(Size::small),
          // The mean square is then about the norms' epsilon.
          {.name = "small inputs",
           .largest = Size::small,
           .graded = true,
           .fills = LayerFills{.x = gaussian(0x1p-9)}},
          {.name = "large inputs", .largest = Size::small, .fills = LayerFills{.x = gaussian(2.5)}},
          {.name = "offset inputs",
           .largest = Size::small,
           .fills = LayerFills{.x = gaussian(0.5, 1.5)}},
          kConstants.filling(LayerFills{.x = constant(0.7)})};
}

Fill layer_input(Draft& draft) {
  const Fill own = draft.fills<LayerFills>().x;
  return own ? own : with_edges(draft, gaussian(), value_size(draft));
}

Heads draw_heads(Draft& draft, bool even_size, const std::string& param) {
  const bool is_long = draft.size() > Size::small;
  const auto fits_param = [&](int64_t count) {
    return !draft.is_fixed(param) || draft.fixed().text(param) == std::to_string(count);
  };
  const int64_t count = draft.dim("H", is_long ? Shape{1, 2} : Shape{1, 2, 2, 3}, fits_param);
  if (!param.empty()) {
    draft.set(param, count);
  }
  const auto fits = [&](int64_t size) {
    return (!even_size || size % 2 == 0) && draft.allows("C", count * size);
  };
  const Shape sizes = draft.size() == Size::small ? Shape{3, 4, 4, 6, 8, 8, 16} : Shape{2, 4, 4, 8};
  return {count, draft.dim("D", sizes, fits)};
}

void add_norm_weight(Draft& draft, const std::string& name, int64_t channels) {
  draft.add(name, {channels}, gaussian(0.25, 1));
}

Shape LatticeDraft::x_shape(int64_t channels) const {
  Shape result = frames;
  result.insert(result.end(), shape.begin(), shape.end());
  result.push_back(channels);
  return result;
}

LatticeDraft draw_lattice(Draft& draft, int64_t cells, int64_t least_rank,
                          double time_probability) {
  LatticeDraft lattice{{draft.batch()}};
  if (draft.flag("time", time_probability)) {
    // Past the first chunk of a time mixer, at the cost of the lattice's size.
    const int64_t steps =
        draft.length("T", draft.size() >= Size::medium ? Size::small : Size::tiny, INFINITY);
    lattice.frames.push_back(steps);
    cells = std::max<int64_t>(4, cells / std::max<int64_t>(1, steps / 2));
  }
  const auto is_rank = [&](int64_t rank) { return rank >= least_rank && rank <= 6; };
  const int64_t rank = draft.dim("rank", {1, 2, 2, 2, 3, 3, 3, 4, 5, 6}, is_rank);
  lattice.shape.resize(rank);
  const int64_t first = draft.below("longest axis", rank);
  auto room = static_cast<double>(cells);
  for (int64_t i = 0; i < rank; ++i) {
    // Leave each later axis a size of about 2.
    const double most = std::max(room > 1.5 ? 2.0 : 1.0, room / std::pow(2.0, rank - 1 - i));
    Shape sizes = {1};
    for (const int64_t size : {2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 31, 33, 64, 65, 129}) {
      if (static_cast<double>(size) <= most) {
        sizes.push_back(size);
      }
    }
    const int64_t axis = (first + i) % rank;
    lattice.shape[axis] = draft.dim(fmt::format("A{}", axis), sizes);
    room /= static_cast<double>(lattice.shape[axis]);
  }
  if (draft.uses("valid", 0.65)) {
    lattice.valid =
        draft.add("valid", lattice.shape, DType::boolean, cell_mask(draft, lattice.shape));
  }
  return lattice;
}

}  // namespace attncheck::suites
