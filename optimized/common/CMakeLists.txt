attncheck_library(backend_common
  SOURCES operands.cpp options.cpp parallel.cpp
  PUBLIC attncheck_core)
