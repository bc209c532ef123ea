# Of optimized/, it uses only the shim, which knows no maths.
attncheck_library(gpu_oracle
  SOURCES
    backward.cpp
    coverage.cpp
    forward.cpp
    imitation.cpp
    layout.cpp
    measurement.cpp
    mirrors.cpp
    oracle.cpp
    self_check.cpp
    service.cpp
    solver.cpp
    sweeps.cpp
    venue.cpp
  PUBLIC attncheck_reference
  PRIVATE attncheck_shim hwy::hwy)
# It holds the kernels, whose products gain from vectors.
set_source_files_properties(imitation.cpp PROPERTIES COMPILE_OPTIONS -O3)
# The address sanitizer loses track of fibers' stacks. Span checks every access itself.
if(ATTNCHECK_SANITIZE)
  set_property(SOURCE imitation.cpp APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=address)
endif()

if(ATTNCHECK_HAS_CUDA)
  target_sources(attncheck_gpu_oracle PRIVATE cuda_device.cu)
  # Each step over a row works its scores out anew, and must get the same bits.
  set_property(SOURCE cuda_device.cu PROPERTY COMPILE_OPTIONS --fmad=false)
  target_link_libraries(attncheck_gpu_oracle PRIVATE CUDA::cudart_static)
else()
  target_sources(attncheck_gpu_oracle PRIVATE no_toolkit.cpp)
endif()
