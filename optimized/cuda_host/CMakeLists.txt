attncheck_require(boost_context "libboost-context1.81-dev (or a later libboost-context-dev)" CONFIG)

# The GPU oracle runs on it too.
attncheck_library(shim SOURCES shim.cpp PRIVATE Boost::context fmt::fmt)

attncheck_library(cuda_host
  SOURCES host.cpp kernels.cpp matrix_unit.cpp primitives.cpp
  PUBLIC attncheck_cuda_steps attncheck_shim)
# Kernels view memory as vectors of other types, as CUDA code does.
target_compile_options(attncheck_cuda_host PRIVATE -fno-strict-aliasing)
# The kernels are layers of tiny functions, which nvcc inlines whole. The matrix unit has loops
# to unroll and vectorize.
set_source_files_properties(kernels.cpp matrix_unit.cpp PROPERTIES COMPILE_OPTIONS -O3)
# The address sanitizer loses track of fibers' stacks. The shim checks every access itself.
if(ATTNCHECK_SANITIZE)
  target_compile_options(attncheck_shim PRIVATE -fno-sanitize=address)
  target_compile_options(attncheck_cuda_host PRIVATE -fno-sanitize=address)
endif()

attncheck_test(cuda_host
  SOURCES kernels_test.cpp matrix_unit_test.cpp shim_test.cpp vectors_test.cpp
  LIBRARIES attncheck_cuda attncheck_cuda_host attncheck_judge)
