# find_package(attncheck) gives attncheck::attncheck, which has attncheck.h and attncheck_gtest.h,
# and attncheck::program.
find_package(dlpack QUIET)
if(NOT dlpack_FOUND)
  set(attncheck_FOUND FALSE)
  set(attncheck_NOT_FOUND_MESSAGE
    "It needs DLPack. On Debian or Ubuntu, install it with: sudo apt-get install libdlpack-dev")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/attncheckTargets.cmake)
set_property(TARGET attncheck::attncheck PROPERTY
  INTERFACE_COMPILE_DEFINITIONS "ATTNCHECK_PROGRAM=\"$<TARGET_FILE:attncheck::program>\"")
