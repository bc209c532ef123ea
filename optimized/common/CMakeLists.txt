attncheck_library(backend_common
  SOURCES operands.cpp options.cpp packing.cpp parallel.cpp sequences.cpp
  PUBLIC attncheck_core)
