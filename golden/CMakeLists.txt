attncheck_library(golden
  SOURCES
    answers.cpp
    folder.cpp
    generate.cpp
    manifest.cpp
    selection.cpp
    stored_vector.cpp
    verify.cpp
    designs/design.cpp
    designs/gradients.cpp
    designs/magnitudes.cpp
    designs/patterns.cpp
    designs/sketch.cpp
    designs/softmax_specialties.cpp
    designs/softmax_storage.cpp
    designs/softmax_weighting.cpp
  PUBLIC attncheck_properties
  PRIVATE OpenSSL::Crypto)
attncheck_variant_sources(golden golden/designs/variants.inc designs/NAME.cpp)
# The time goes into the reference.
target_compile_options(attncheck_golden PRIVATE -O0)

set(suite ${CMAKE_CURRENT_BINARY_DIR}/suite)
add_custom_target(refresh_golden_manifest
  COMMAND attncheck golden generate ${suite}
  COMMAND ${CMAKE_COMMAND} -E copy ${suite}/manifest.json ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)

attncheck_test(golden SOURCES golden_test.cpp
  LIBRARIES attncheck_golden attncheck_faults attncheck_optimized)
