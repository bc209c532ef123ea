# The variants, in the order of reports. docs/architecture.md says which files each one needs.
set(ATTNCHECK_VARIANTS
  softmax
  linear
  gated_delta
  rope
  axial_contract
  rmsnorm
  swiglu
  fractal
  hybrid
  transformer_layer
  axial
  cache_append
)

set(ATTNCHECK_GENERATED ${PROJECT_BINARY_DIR}/generated)

# attncheck_list_variants(LIST PATTERNS ... [REQUIRED]) looks for each variant's files, by patterns
# in which NAME stands for its name and DASHED for the same with dashes. It sets `variant_files`, and
# writes the include file LIST, which calls the macro ATTNCHECK_VARIANT with each variant that has one.
function(attncheck_list_variants list)
  cmake_parse_arguments(arg "REQUIRED" "" "PATTERNS" ${ARGN})
  set(calls "")
  set(files "")
  foreach(name IN LISTS ATTNCHECK_VARIANTS)
    string(REPLACE "_" "-" dashed ${name})
    string(REPLACE "NAME" ${name} patterns "${arg_PATTERNS}")
    string(REPLACE "DASHED" ${dashed} patterns "${patterns}")
    file(GLOB found CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${patterns})
    if(found)
      string(APPEND calls "ATTNCHECK_VARIANT(${name})\n")
      list(APPEND files ${found})
    elseif(arg_REQUIRED)
      message(FATAL_ERROR "The variant ${name} needs ${CMAKE_CURRENT_SOURCE_DIR}/${patterns}")
    endif()
  endforeach()
  file(CONFIGURE OUTPUT ${ATTNCHECK_GENERATED}/${list} CONTENT "${calls}#undef ATTNCHECK_VARIANT\n")
  set(variant_files ${files} PARENT_SCOPE)
endfunction()

# The same for source files, which it adds to the library attncheck_LIBRARY.
function(attncheck_variant_sources library list pattern)
  attncheck_list_variants(${list} PATTERNS ${pattern} ${ARGN})
  target_sources(attncheck_${library} PRIVATE ${variant_files})
  attncheck_unite(attncheck_${library})
endfunction()
