# find_package, with a message that names the command that installs what is missing.
macro(attncheck_require package debian_package)
  find_package(${package} ${ARGN} QUIET)
  if(NOT ${package}_FOUND)
    message(FATAL_ERROR "${package} was not found. On Debian or Ubuntu, install it with\n"
                        "  sudo apt-get install ${debian_package}\n"
                        "or run tools/setup, which installs everything that is missing.\n"
                        "Without root, build in the conda environment of environment.yml.")
  endif()
endmacro()

list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})

attncheck_require(Boost "libboost1.81-dev (or a later libboost-dev)" 1.81 CONFIG)
attncheck_require(CLI11 libcli11-dev)
attncheck_require(dlpack libdlpack-dev)
attncheck_require(Eigen3 libeigen3-dev NO_MODULE)
attncheck_require(fmt libfmt-dev)
attncheck_require(hwy libhwy-dev)
attncheck_require(Libzip libzip-dev MODULE)
attncheck_require(nlohmann_json nlohmann-json3-dev)
attncheck_require(OpenMP "g++ (or libomp-dev for Clang)" COMPONENTS CXX)
attncheck_require(OpenSSL libssl-dev COMPONENTS Crypto)
attncheck_require(rapidcheck librapidcheck-dev)

# Users of the installed package need DLPack too, unless it carries the header.
set(attncheck_dlpack dlpack::dlpack)
if(ATTNCHECK_PORTABLE)
  set(attncheck_dlpack $<BUILD_INTERFACE:dlpack::dlpack>)
endif()

if(ATTNCHECK_TESTS)
  attncheck_require(GTest libgtest-dev)
  enable_testing()
  include(GoogleTest)
endif()
