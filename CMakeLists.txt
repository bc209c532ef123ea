cmake_minimum_required(VERSION 3.22)
project(attncheck VERSION 0.1.0 LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

option(ATTNCHECK_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ATTNCHECK_PYTHON_PACKAGE "Build the Python package, which needs nanobind" OFF)
option(ATTNCHECK_UNITY "Compile each folder as one unit, which shortens a cold build" ON)
option(ATTNCHECK_WERROR "Treat compiler warnings as errors" OFF)
option(ATTNCHECK_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

include(cmake/Settings.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Targets.cmake)

add_subdirectory(core)
add_subdirectory(reference)
add_subdirectory(optimized)
add_subdirectory(reports)
add_subdirectory(judge)
add_subdirectory(properties)
add_subdirectory(selftest)
add_subdirectory(golden)
add_subdirectory(tools)

include(cmake/Install.cmake)
