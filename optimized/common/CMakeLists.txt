attncheck_library(backend_common
  SOURCES delta_heads.cpp dequantized.cpp operands.cpp options.cpp packing.cpp parallel.cpp
    rope_turns.cpp sequences.cpp stored_rows.cpp
  PUBLIC attncheck_core)
