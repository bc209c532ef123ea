#include "reports/charts.h"

#include <fmt/core.h>

#include <algorithm>

#include "reports/digest.h"
#include "reports/text.h"

namespace attncheck {
namespace {

// Sizes are in pixels.
constexpr int kBarWidth = 38;
constexpr int kBarHeight = 90;
constexpr int kLineHeight = 16;
constexpr int kPictureSide = 264;
constexpr int kLargestCell = 33;
constexpr int kMargin = 52;
constexpr int kLetterWidth = 7;

// Weights get a shade for each factor of 2, and the last shade for all that is smaller.
constexpr int kWeightShades = 9;

std::string weight_class(double weight) {
  if (!std::isfinite(weight)) {
    return "nan";
  }
  const int halvings = weight == 0 ? 0 : -std::ilogb(weight) - 1;
  return weight == 0 ? "zero" : fmt::format("w{}", std::clamp(halvings, 0, kWeightShades - 1));
}

std::string share_class(double share) {
  return std::isfinite(share) ? fmt::format("s{}", share_bin(share)) : "nan";
}

std::string text_at(double x, double y, const std::string& text, const char* attributes = "") {
  return fmt::format(R"(<text x="{:g}" y="{:g}"{}>{}</text>)", x, y, attributes,
                     escape_markup(text));
}

constexpr const char* kOwnPage = "s3";
constexpr const char* kSharedPage = "s7";

std::string page_class(const Picture& table, double id) {
  int64_t users = 0;
  for (const std::vector<double>& row : table.values) {
    users += std::ranges::count(row, id);
  }
  return users == 0 ? "zero" : users == 1 ? kOwnPage : kSharedPage;
}

std::string cell_class(const Picture& picture, double value) {
  if (picture.kind == "pages") {
    return page_class(picture, value);
  }
  return picture.kind == "weight" ? weight_class(value) : share_class(value);
}

std::string cell_text(const Picture& picture, double value) {
  if (picture.kind != "pages") {
    return figure(value);
  }
  return std::isnan(value) ? "" : fmt::format("{:.0f}", value);
}

std::string axis_title(const PictureAxis& axis) {
  return axis.step > 1 ? fmt::format("{} (largest of {})", axis.name, axis.step) : axis.name;
}

std::string index_at(const PictureAxis& axis, size_t place) {
  // In double, where a damaged report's numbers cannot overflow.
  return fmt::format("{:.0f}", static_cast<double>(axis.first) +
                                   static_cast<double>(axis.step) * static_cast<double>(place));
}

// The labels of every so many cells, as far apart as their text needs.
size_t label_stride(int cell, int room) {
  size_t stride = 1;
  while (static_cast<int>(stride) * cell < room) {
    stride *= 2;
  }
  return stride;
}

}  // namespace

std::string histogram_svg(const Histogram& histogram) {
  const double tallest = std::max<double>(1, std::ranges::max(histogram));
  const int base = kLineHeight + kBarHeight;
  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 {0} {1}" width="{0}" role="img" aria-label="histogram">)",
                  kBarWidth * kShareBins, base + 2 * kLineHeight + 4);
  for (size_t bin = 0; bin < std::min(histogram.size(), kShareBins); ++bin) {
    const auto left = static_cast<double>(bin * kBarWidth);
    if (histogram[bin] > 0) {
      // Logarithmic, so that one wrong element shows beside a million right ones.
      const double height =
          kBarHeight * std::log1p(static_cast<double>(histogram[bin])) / std::log1p(tallest);
      svg += fmt::format(R"(<rect class="s{}" x="{}" y="{:.1f}" width="{}" height="{:.1f}"/>)", bin,
                         left + 2, base - height, kBarWidth - 4, height);
      const bool fits = histogram[bin] < 100'000;
      svg += text_at(
          left + kBarWidth / 2.0, base - height - 4,
          fits ? std::to_string(histogram[bin]) : fmt::format("{}k", histogram[bin] / 1000));
    }
    if (bin < std::size(kShareEdges)) {
      svg += text_at(left + kBarWidth, base + kLineHeight, fmt::format("{}", kShareEdges[bin]));
    }
  }
  const auto limit = static_cast<double>((share_bin(1) + 1) * kBarWidth);
  svg += fmt::format(R"(<path class="axis" d="M0 {0}H{1}"/><path class="limit" d="M{2} 0V{0}"/>)",
                     base, kBarWidth * kShareBins, limit);
  svg += text_at(limit - 8, base + 2 * kLineHeight, "← inside the budget", R"( class="end")");
  svg += text_at(limit + 8, base + 2 * kLineHeight, "over it →", R"( class="start")");
  return svg + "</svg>";
}

std::string picture_svg(const Picture& picture) {
  const size_t rows = picture.values.size();
  const size_t columns = rows == 0 ? 0 : picture.values[0].size();
  const auto cell_for = [](size_t count) {
    return std::clamp<int>(kPictureSide / std::max<size_t>(count, 1), 1, kLargestCell);
  };
  // A page table has its ids written in it, of up to six digits.
  const bool is_table = picture.kind == "pages";
  const int width = is_table ? 6 * kLetterWidth : cell_for(columns);
  const int height = cell_for(rows);
  const int top = 2 * kLineHeight + 4;
  const auto right = static_cast<int>(kMargin + columns * width);
  const auto bottom = static_cast<int>(top + rows * height);
  const std::string across = axis_title(picture.columns) + " →";
  const std::string down = "↓ " + axis_title(picture.rows);
  // Beside a tiny matrix, the axes' titles decide the width.
  const auto titles = static_cast<int>(kLetterWidth * std::max(across.size(), down.size()));
  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 {0} {1}" width="{0}" role="img" aria-label="{2}">)",
                  std::max(right + kLineHeight, kMargin + titles), bottom + kLineHeight + 4,
                  escape_markup(picture.title));
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < picture.values[row].size(); ++column) {
      const double value = picture.values[row][column];
      svg += fmt::format(
          R"(<rect class="{}" x="{}" y="{}" width="{}" height="{}"><title>{}, {}: {}</title></rect>)",
          cell_class(picture, value), kMargin + column * width, top + row * height, width, height,
          index_at(picture.rows, row), index_at(picture.columns, column),
          cell_text(picture, value));
      if (is_table) {
        svg += text_at(kMargin + (static_cast<double>(column) + 0.5) * width,
                       top + (static_cast<double>(row) + 0.5) * height + 4,
                       cell_text(picture, value), R"( class="id")");
      }
    }
  }
  svg += fmt::format(R"(<path class="axis" d="M{} {}H{}V{}H{}Z"/>)", kMargin, top, right, bottom,
                     kMargin);
  for (size_t row = 0; row < rows; row += label_stride(height, kLineHeight)) {
    svg += text_at(kMargin - 4, top + (static_cast<double>(row) + 0.5) * height + 4,
                   index_at(picture.rows, row), R"( class="end")");
  }
  for (size_t column = 0; column < columns; column += label_stride(width, kLargestCell)) {
    svg += text_at(kMargin + (static_cast<double>(column) + 0.5) * width, top - 5,
                   index_at(picture.columns, column));
  }
  svg += text_at(kMargin, kLineHeight - 3, across, R"( class="start")");
  svg += text_at(kMargin, bottom + kLineHeight, down, R"( class="start")");
  return svg + "</svg>";
}

std::string legend_html(const std::string& kind) {
  const bool weights = kind == "weight";
  std::string html = weights ? "weight:" : "error over budget:";
  const auto add = [&](const std::string& colour, const std::string& text) {
    html += fmt::format(R"( <span><i class="{}"></i>{}</span>)", colour, text);
  };
  if (kind == "pages") {
    html = "page id:";
    add(kOwnPage, "of one sequence");
    add(kSharedPage, "shared");
    add("zero", "entry not in use");
    return "<p class=\"legend\">" + html + "</p>";
  }
  if (weights) {
    add("zero", "0");
    for (const double weight : {0.001, 0.01, 0.1, 0.3, 1.0}) {
      add(weight_class(weight), figure(weight));
    }
  } else {
    for (const double share : {0.001, 0.1, 1.0, 3.0, 100.0}) {
      add(share_class(share), "up to " + figure(share));
    }
    add(fmt::format("s{}", kShareBins - 1), "over 1000");
  }
  add("nan", "NaN or Inf");
  return "<p class=\"legend\">" + html + "</p>";
}

}  // namespace attncheck
