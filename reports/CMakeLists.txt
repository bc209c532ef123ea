attncheck_library(reports
  SOURCES json.cpp report.cpp table.cpp terminal.cpp
  PUBLIC attncheck_core)
set_source_files_properties(report.cpp
  PROPERTIES COMPILE_DEFINITIONS ATTNCHECK_VERSION="${PROJECT_VERSION}")
