# What `cmake --install` and a wheel hold: the program, and the CMake package for attncheck.h.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR attncheck/bin)
  set(CMAKE_INSTALL_INCLUDEDIR attncheck/include)
  set(CMAKE_INSTALL_LIBDIR attncheck/lib)
else()
  include(GNUInstallDirs)
endif()
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attncheck)

set_target_properties(attncheck PROPERTIES EXPORT_NAME program INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(attncheck_worker PROPERTIES EXPORT_NAME attncheck)
install(TARGETS attncheck attncheck_worker EXPORT attncheck
  RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR}
  ARCHIVE DESTINATION ${CMAKE_INSTALL_LIBDIR}
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/tools/adapters/include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(ATTNCHECK_PORTABLE)
  find_path(dlpack_folder dlpack/dlpack.h REQUIRED)
  install(DIRECTORY ${dlpack_folder}/dlpack DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endif()
install(EXPORT attncheck NAMESPACE attncheck:: FILE attncheckTargets.cmake DESTINATION ${package_folder})

write_basic_package_version_file(attncheckConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(${CMAKE_CURRENT_LIST_DIR}/attncheckConfig.cmake.in attncheckConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/attncheckConfig.cmake
  ${PROJECT_BINARY_DIR}/attncheckConfigVersion.cmake DESTINATION ${package_folder})
