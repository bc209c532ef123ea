add_subdirectory(common)
add_subdirectory(cuda)
add_subdirectory(cuda_host)
add_subdirectory(simd)

attncheck_library(optimized
  SOURCES
    builtins.cpp
    eigen/matrix.cpp
    loop/dropout.cpp
    loop/mods.cpp
  PUBLIC attncheck_core
  PRIVATE attncheck_cuda attncheck_cuda_host attncheck_simd Eigen3::Eigen OpenMP::OpenMP_CXX)
attncheck_variant_sources(optimized optimized/loop/variants.inc loop/NAME.cpp REQUIRED)
attncheck_variant_sources(optimized optimized/loop/backward_variants.inc loop/NAME_backward.cpp)
attncheck_variant_sources(optimized optimized/eigen/variants.inc eigen/NAME.cpp)

attncheck_test(optimized
  SOURCES paging_test.cpp
  LIBRARIES attncheck_cuda_host attncheck_judge attncheck_optimized)
