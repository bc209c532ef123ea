add_subdirectory(bench)

add_executable(attncheck
  cli/bench.cpp
  cli/check.cpp
  cli/compare.cpp
  cli/golden.cpp
  cli/implementations.cpp
  cli/inputs.cpp
  cli/list.cpp
  cli/loose_files.cpp
  cli/main.cpp
  cli/report.cpp
  cli/session.cpp)
target_link_libraries(attncheck PRIVATE attncheck_bench attncheck_golden attncheck_optimized attncheck_properties CLI11::CLI11)
attncheck_unite(attncheck)
set_target_properties(attncheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Nothing there is hot, and CLI11 takes long to optimize.
target_compile_options(attncheck PRIVATE -Og)
set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_OPTIONS -O0)

if(ATTNCHECK_TESTS)
  add_test(NAME DefaultGate COMMAND attncheck check)
  add_test(NAME Selftest COMMAND attncheck selftest)
  set_tests_properties(DefaultGate Selftest PROPERTIES RUN_SERIAL ON)
endif()
