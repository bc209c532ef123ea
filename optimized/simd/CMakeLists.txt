attncheck_library(simd
  SOURCES
    attention.cpp
    attention_tasks.cpp
    axial_attention.cpp
    axial_lines.cpp
    axial_pool.cpp
    feed_forward.cpp
    kernels.cpp
    key_rows.cpp
    key_sight.cpp
    lattice.cpp
    pair_products.cpp
    projection.cpp
    rows.cpp
    tiles/codes.cpp
    tiles/elements.cpp
    tiles/pairs.cpp
    tiles/product.cpp
    tiles/row_lists.cpp
    tiles/scores.cpp
  PUBLIC attncheck_backend_common hwy::hwy)
attncheck_variant_sources(simd optimized/simd/variants.inc NAME.cpp)
attncheck_variant_sources(simd optimized/simd/backward_variants.inc NAME_backward.cpp)
# Highway compiles each of these several times over.
set_source_files_properties(
  tiles/codes.cpp tiles/elements.cpp tiles/pairs.cpp tiles/product.cpp tiles/row_lists.cpp
  tiles/scores.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The targets whose vectors have a size known when compiling. Each one adds to the build time.
target_compile_definitions(attncheck_simd PUBLIC
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))")
target_compile_options(attncheck_simd PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -fno-math-errno)

attncheck_test(simd
  SOURCES kernels_test.cpp pair_products_test.cpp tiles/tiles_test.cpp
  LIBRARIES attncheck_optimized attncheck_properties attncheck_simd OpenMP::OpenMP_CXX)
