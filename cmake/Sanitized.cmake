# Programs for tools/sanitize. They link instrumented copies of the folders that read users' files or
# index memory by hand, and take all else from the ordinary build, which makes them quick to build.
# No copy may use Eigen, whose allocator differs under the address sanitizer.
set(copied_libraries core judge reference properties backend_common optimized simd)
set(copied_paths
  "core/"
  "judge/"
  "reference/budgets/"
  "properties/(checks|presentations)/"
  "optimized/(common|loop|simd)/")
list(JOIN copied_paths "|" copied_paths)

add_library(attncheck_sanitized_objects OBJECT EXCLUDE_FROM_ALL)
foreach(name IN LISTS copied_libraries)
  get_target_property(sources attncheck_${name} SOURCES)
  get_target_property(folder attncheck_${name} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE path)
    if(path MATCHES "^(${copied_paths})")
      target_sources(attncheck_sanitized_objects PRIVATE ${path})
      get_property(alone SOURCE ${source} DIRECTORY ${folder} PROPERTY SKIP_UNITY_BUILD_INCLUSION)
      set_property(SOURCE ${path} PROPERTY SKIP_UNITY_BUILD_INCLUSION ${alone})
    endif()
  endforeach()
  get_target_property(libraries attncheck_${name} LINK_LIBRARIES)
  target_link_libraries(attncheck_sanitized_objects PRIVATE attncheck_${name} ${libraries})
endforeach()
attncheck_unite(attncheck_sanitized_objects)
# tools/lint and tools/compile_alone.py would see these sources twice.
set_target_properties(attncheck_sanitized_objects PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(attncheck_sanitized_objects PRIVATE -O0 -g1 ${attncheck_sanitizers})

# The linker takes an object's symbols before it looks into any library.
foreach(program attncheck core_test judge_test)
  add_executable(sanitized_${program} EXCLUDE_FROM_ALL
    $<TARGET_OBJECTS:attncheck_sanitized_objects> $<TARGET_OBJECTS:${program}>)
  get_target_property(libraries ${program} LINK_LIBRARIES)
  target_link_libraries(sanitized_${program} PRIVATE ${libraries} attncheck_cli)
  target_link_options(sanitized_${program} PRIVATE ${attncheck_sanitizers})
  set_target_properties(sanitized_${program} PROPERTIES LINKER_LANGUAGE CXX)
endforeach()
