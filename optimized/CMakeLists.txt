attncheck_library(optimized SOURCES builtins.cpp PUBLIC attncheck_core)
