// Inline SVG for the HTML page. The colours are classes of page.css.
#pragma once

#include <string>

#include "reports/report.h"

namespace attncheck {

std::string histogram_svg(const Histogram& histogram);

std::string picture_svg(const Picture& picture);

// What the colours of a kind of picture mean.
std::string legend_html(const std::string& kind);

}  // namespace attncheck
