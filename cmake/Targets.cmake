# Compiles the C++ files of each folder of a target as one unit. Most of a small file's build time
# goes into the standard headers. A file with flags of its own stays by itself.
function(attncheck_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${ATTNCHECK_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${target}/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# attncheck_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) makes the target attncheck_NAME.
function(attncheck_library name)
  cmake_parse_arguments(arg "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(attncheck_${name} STATIC ${arg_SOURCES})
  target_include_directories(attncheck_${name} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}> $<BUILD_INTERFACE:${ATTNCHECK_GENERATED}>)
  target_link_libraries(attncheck_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  attncheck_unite(attncheck_${name})
endfunction()

# Makes one unit of those sources of attncheck_LIBRARY that match, at an optimization level of its own.
# Call it when the library has all its sources.
function(attncheck_unit_at level library unit pattern)
  set(target attncheck_${library})
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "${pattern}")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${target}_${unit})
  if(ATTNCHECK_UNITY)
    # Options on the sources themselves would take them out of the unit.
    set(sources
      ${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/${target}.dir/Unity/unity_${target}_${unit}_cxx.cxx)
  endif()
  set_property(SOURCE ${sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:${level}>)
endfunction()

# attncheck_test(NAME SOURCES ... LIBRARIES ...) makes the GoogleTest program NAME_test.
function(attncheck_test name)
  if(NOT ATTNCHECK_TESTS)
    return()
  endif()
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${arg_SOURCES})
  set_target_properties(${name}_test PROPERTIES UNITY_BUILD ${ATTNCHECK_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} GTest::gtest_main rapidcheck)
  target_compile_definitions(${name}_test PRIVATE
    ATTNCHECK_TEST_DATA="${PROJECT_SOURCE_DIR}/testdata")
  # The work is in the libraries, and optimizing GoogleTest's macros triples their build time.
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1")
endfunction()
