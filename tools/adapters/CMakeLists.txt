# What users link: attncheck_serve and the GoogleTest assertion. It is static and uses no other part
# of the project, so it brings no library with it.
add_library(attncheck_worker STATIC
  call_memory.cpp channel.cpp cuda_memory.cpp gtest_runner.cpp serve.cpp stragglers.cpp)
attncheck_unite(attncheck_worker)
add_library(attncheck::attncheck ALIAS attncheck_worker)
target_include_directories(attncheck_worker
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(attncheck_worker
  PUBLIC ${attncheck_dlpack}
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> ${CMAKE_DL_LIBS})
target_compile_definitions(attncheck_worker
  INTERFACE $<BUILD_INTERFACE:ATTNCHECK_PROGRAM="${PROJECT_BINARY_DIR}/attncheck">)

# The program carries the package's Python files, so that py: works where it is not installed.
set(python_root ${PROJECT_SOURCE_DIR}/tools/python)
file(GLOB_RECURSE python_files CONFIGURE_DEPENDS ${python_root}/attncheck/*.py)
add_custom_command(OUTPUT python_archive.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${python_root} -P ${PROJECT_SOURCE_DIR}/cmake/EmbedPython.cmake
  DEPENDS ${python_files} ${PROJECT_SOURCE_DIR}/cmake/EmbedPython.cmake)

attncheck_library(adapters
  SOURCES
    activity.cpp
    arena.cpp
    child.cpp
    connection.cpp
    deadline.cpp
    declaration.cpp
    janitor.cpp
    program.cpp
    python.cpp
    python_archive.cpp
    pytorch_files.cpp
    time_limits.cpp
    user_kernel.cpp
    worker.cpp
  PUBLIC attncheck_properties attncheck_worker)

# They mostly handle JSON, which takes long to optimize.
target_compile_options(attncheck_worker PRIVATE -Og)
target_compile_options(attncheck_adapters PRIVATE -Og)

if(ATTNCHECK_TESTS)
  # The Python tests compile these as a user would. This target only tells clang-tidy their flags.
  add_library(attncheck_users_code OBJECT EXCLUDE_FROM_ALL testing/cuda_driver.c testing/kernel.c
    testing/host_cuda/cuda_runtime.c testing/stateful.c
    ${PROJECT_SOURCE_DIR}/properties/presentations/testing/paged_kernel.c
    ${PROJECT_SOURCE_DIR}/examples/googletest/norm_test.cpp ${PROJECT_SOURCE_DIR}/examples/library.c)
  target_link_libraries(attncheck_users_code PRIVATE attncheck::attncheck GTest::gtest)
endif()
