# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && build/norm_test
cmake_minimum_required(VERSION 3.22)
project(norm CXX)
set(CMAKE_CXX_STANDARD 20)

find_package(attncheck REQUIRED)
find_package(GTest REQUIRED)

add_executable(norm_test norm_test.cpp)
target_link_libraries(norm_test PRIVATE attncheck::attncheck GTest::gtest_main)
