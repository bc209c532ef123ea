attncheck_library(backend_common
  SOURCES byte_codes.cpp delta_heads.cpp dequantized.cpp descale_layout.cpp operands.cpp options.cpp
    packing.cpp parallel.cpp rope_turns.cpp sequences.cpp stored_rows.cpp
  PUBLIC attncheck_core)
