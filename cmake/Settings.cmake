set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# -O2 keeps the cold build short. Folders whose loops gain from -O3 ask for it.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

# No implicit fused multiply-add, so that results are the same on every compiler and CPU.
set(attncheck_cxx_options -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
if(ATTNCHECK_WERROR)
  list(APPEND attncheck_cxx_options -Werror)
endif()
# Without this, position-independent code is not inlined.
list(APPEND attncheck_cxx_options -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 raises both inside std::string and Eigen, on correct code.
  list(APPEND attncheck_cxx_options -Wno-restrict -Wno-maybe-uninitialized)
  # In a united build it takes each source file for a header.
  list(APPEND attncheck_cxx_options -Wno-subobject-linkage)
endif()
# For loops that are written for the auto-vectorizer. None of these changes a result.
set(attncheck_vectorizing -ftree-vectorize -fno-trapping-math -fno-math-errno)
set(attncheck_sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
if(ATTNCHECK_SANITIZE)
  list(APPEND attncheck_cxx_options ${attncheck_sanitizers})
  add_link_options(${attncheck_sanitizers})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${attncheck_cxx_options}>")

if(ATTNCHECK_PORTABLE)
  # Its symbols stay hidden, so that neither PyTorch's copy nor a kernel's binds to them.
  add_link_options(-static-libstdc++ LINKER:--exclude-libs,ALL)
endif()

# Eigen's own threading would make results depend on the thread count.
add_compile_definitions(EIGEN_DONT_PARALLELIZE)
