add_subdirectory(common)
add_subdirectory(cuda)
add_subdirectory(cuda_host)
add_subdirectory(simd)

attncheck_library(optimized
  SOURCES
    builtins.cpp
    eigen/axial.cpp
    eigen/feed_forward.cpp
    eigen/fractal.cpp
    eigen/gated_delta.cpp
    eigen/hybrid.cpp
    eigen/linear.cpp
    eigen/matrix.cpp
    eigen/rope.cpp
    eigen/softmax.cpp
    loop/axial.cpp
    loop/axial_contract.cpp
    loop/feed_forward.cpp
    loop/fractal.cpp
    loop/gated_delta.cpp
    loop/hybrid.cpp
    loop/linear.cpp
    loop/linear_backward.cpp
    loop/rope.cpp
    loop/softmax.cpp
    loop/softmax_backward.cpp
  PUBLIC attncheck_core
  PRIVATE attncheck_cuda attncheck_cuda_host attncheck_simd Eigen3::Eigen OpenMP::OpenMP_CXX)
