add_subdirectory(faults)

attncheck_library(selftest
  SOURCES advice_check.cpp selftest.cpp usual_rules.cpp
  PUBLIC attncheck_properties attncheck_faults)
# The time goes into the gate and the kernels.
target_compile_options(attncheck_selftest PRIVATE ${attncheck_light_optimization})

attncheck_test(selftest SOURCES contracts_test.cpp quantizing_test.cpp LIBRARIES attncheck_selftest attncheck_optimized)
