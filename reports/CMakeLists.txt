attncheck_library(reports
  SOURCES
    baseline.cpp
    charts.cpp
    coverage.cpp
    coverage_notes.cpp
    digest.cpp
    html.cpp
    json.cpp
    junit.cpp
    markdown.cpp
    merge.cpp
    output_use.cpp
    report.cpp
    sections.cpp
    table.cpp
    terminal.cpp
    text.cpp
    watch.cpp
  PUBLIC attncheck_core)
target_compile_definitions(attncheck_reports PRIVATE ATTNCHECK_VERSION="${PROJECT_VERSION}")
# Nothing here is hot.
target_compile_options(attncheck_reports PRIVATE -Og)

file(READ page.css page_style)
file(READ report.schema.json report_schema)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.css report.schema.json)
configure_file(embedded.h.in ${PROJECT_BINARY_DIR}/generated/reports/embedded.h @ONLY)
target_include_directories(attncheck_reports
  INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/generated>
  PRIVATE ${PROJECT_BINARY_DIR}/generated)
