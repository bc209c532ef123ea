add_subdirectory(adapters)
add_subdirectory(bench)

attncheck_list_variants(testdata/vectors/variants.inc
  PATTERNS ../testdata/vectors/DASHED.safetensors ../testdata/vectors/DASHED-*.safetensors)

attncheck_library(cli SOURCES
  cli/bench.cpp
  cli/check.cpp
  cli/compare.cpp
  cli/golden.cpp
  cli/implementations.cpp
  cli/inputs.cpp
  cli/layout_advice.cpp
  cli/list.cpp
  cli/loose_files.cpp
  cli/loose_names.cpp
  cli/loose_params.cpp
  cli/probe.cpp
  cli/report.cpp
  cli/session.cpp
  PUBLIC attncheck_adapters attncheck_bench attncheck_conventions attncheck_golden
    attncheck_optimized attncheck_selftest)

add_executable(attncheck cli/main.cpp)
target_link_libraries(attncheck PRIVATE attncheck_cli CLI11::CLI11)
set_target_properties(attncheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Nothing there is hot, and CLI11 takes long to optimize.
target_compile_options(attncheck_cli PRIVATE -Og)
target_compile_options(attncheck PRIVATE -O0)
# The linker keeps the first copy of an inline function, so the optimized ones have to come first.
target_link_options(attncheck PRIVATE LINKER:--whole-archive $<TARGET_FILE:attncheck_core>
  $<TARGET_FILE:attncheck_reference> LINKER:--no-whole-archive)

if(ATTNCHECK_PYTHON_PACKAGE)
  add_subdirectory(python)
endif()

# Only tools/fuzz builds it. Taking the manifest's source spares it the build of the reference.
add_executable(fuzz_readers EXCLUDE_FROM_ALL fuzz_readers.cpp ../golden/manifest.cpp)
target_link_libraries(fuzz_readers PRIVATE attncheck_reports OpenSSL::Crypto)
target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)

if(ATTNCHECK_TESTS)
  # The faults meet the whole gate. The rest is cut to keep CI inside half an hour on two slow cores.
  add_test(NAME DefaultGate COMMAND attncheck check --shard 1/10)
  add_test(NAME SelftestFaults COMMAND attncheck selftest --impl faults)
  add_test(NAME SelftestControls COMMAND attncheck selftest --impl controls --cases 40)
  set_tests_properties(DefaultGate SelftestFaults SelftestControls PROPERTIES RUN_SERIAL ON)
endif()
