attncheck_library(reports
  SOURCES json.cpp report.cpp table.cpp terminal.cpp
  PUBLIC attncheck_core)
target_compile_definitions(attncheck_reports PRIVATE ATTNCHECK_VERSION="${PROJECT_VERSION}")
# Nothing here is hot.
target_compile_options(attncheck_reports PRIVATE -Og)
