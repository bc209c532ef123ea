attncheck_library(bench
  SOURCES operations.cpp table.cpp timing.cpp workloads.cpp
  PUBLIC attncheck_reports attncheck_simd)

attncheck_test(bench SOURCES bench_test.cpp LIBRARIES attncheck_bench)
