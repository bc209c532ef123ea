# Sets ATTNCHECK_HAS_CUDA. Without nvcc, `cuda` is listed as unavailable and `cuda-host` still runs.
option(ATTNCHECK_CUDA "Compile the GPU kernels if nvcc is found" ON)

set(ATTNCHECK_HAS_CUDA OFF)
if(ATTNCHECK_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  find_package(CUDAToolkit QUIET)
  if(CMAKE_CUDA_COMPILER AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12)
    set(ATTNCHECK_HAS_CUDA ON)
  else()
    message(STATUS "The GPU kernels are left out: they need nvcc 12 or later")
  endif()
endif()

if(ATTNCHECK_HAS_CUDA)
  # `native` would fail on a machine without a GPU. No kernel needs more than sm_80, so one PTX
  # gives both binaries and serves later GPUs. CMake's own list would run the compiler twice.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    set(attncheck_cuda_targets -arch=compute_80 -code=sm_80,sm_90,compute_80)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  # CMake learns this flag only in 3.25.2.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

  set(attncheck_cuda_options --expt-relaxed-constexpr)
  # Line numbers are for compute-sanitizer's reports. They would be much of a wheel's size.
  if(NOT ATTNCHECK_PORTABLE)
    list(APPEND attncheck_cuda_options -lineinfo)
  endif()
  # For sources that may not spill registers. Another nvcc allocates differently, so outside
  # ATTNCHECK_WERROR a spill is only a warning.
  set(attncheck_no_spills -Xptxas=--warn-on-spills)
  if(ATTNCHECK_WERROR)
    list(APPEND attncheck_cuda_options --Werror=all-warnings)
    list(APPEND attncheck_no_spills -Xptxas=--warning-as-error)
  endif()
  list(APPEND attncheck_cuda_options ${attncheck_cuda_targets})
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${attncheck_cuda_options}>")
endif()
