attncheck_library(backend_common
  SOURCES dequantized.cpp operands.cpp options.cpp packing.cpp parallel.cpp sequences.cpp
    stored_rows.cpp
  PUBLIC attncheck_core)
