add_subdirectory(faults)

attncheck_library(selftest
  SOURCES advice_check.cpp selftest.cpp usual_rules.cpp
  PUBLIC attncheck_properties attncheck_faults)

attncheck_test(selftest SOURCES contracts_test.cpp quantizing_test.cpp LIBRARIES attncheck_selftest attncheck_optimized)
