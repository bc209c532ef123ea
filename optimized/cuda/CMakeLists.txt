# The host's side of each variant, which `cuda` and `cuda-host` share.
attncheck_library(cuda_steps
  SOURCES adapter.cpp forward.cpp paged.cpp steps.cpp
  PUBLIC attncheck_backend_common)
attncheck_variant_sources(cuda_steps optimized/cuda/variants.inc NAME.cpp)
attncheck_variant_sources(cuda_steps optimized/cuda/backward_variants.inc NAME_backward.cpp)

attncheck_library(cuda SOURCES gpu.cpp one_context.cpp PUBLIC attncheck_cuda_steps)
if(ATTNCHECK_HAS_CUDA)
  target_sources(attncheck_cuda PRIVATE kernels/dispatch.cu kernels/tensor_cores.cu runtime.cu)
  set_property(SOURCE kernels/tensor_cores.cu PROPERTY COMPILE_OPTIONS ${attncheck_no_spills})
  target_link_libraries(attncheck_cuda PRIVATE CUDA::cudart_static)
else()
  target_sources(attncheck_cuda PRIVATE no_toolkit.cpp)
endif()

attncheck_test(cuda SOURCES one_context_test.cpp LIBRARIES attncheck_cuda)

if(ATTNCHECK_HAS_CUDA AND ATTNCHECK_TESTS AND ATTNCHECK_WERROR)
  add_test(NAME Cuda.ASpillFailsTheBuild
    COMMAND ${CMAKE_CUDA_COMPILER} ${attncheck_no_spills} -arch=sm_80 -cubin
            ${CMAKE_CURRENT_SOURCE_DIR}/spill_test.cu)
  set_tests_properties(Cuda.ASpillFailsTheBuild PROPERTIES
    PASS_REGULAR_EXPRESSION "error *: Registers are spilled")
endif()
