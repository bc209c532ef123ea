# The Python package, for the interpreter in Python_EXECUTABLE, which needs nanobind.
attncheck_require(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT nanobind_DIR)
  message(FATAL_ERROR "nanobind was not found. Install it with\n"
                      "  ${Python_EXECUTABLE} -m pip install nanobind")
endif()
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not written to our warnings, and no call here is hot.
add_compile_options(-Og -Wno-shadow -Wno-error)
# STABLE_ABI takes effect only where scikit-build-core is asked for it, as tools/wheel does.
nanobind_add_module(attncheck_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  native.cpp native_own.cpp)
target_link_libraries(attncheck_native PRIVATE attncheck_cli)
# No symbol of the static libraries may bind to another module's. That also lets the few objects
# of RapidCheck that diagnosis draws in, which are not position-independent, be linked.
target_link_options(attncheck_native PRIVATE LINKER:--exclude-libs,ALL)

# In a build folder, python/ holds the package as links, ready for PYTHONPATH.
set(package ${PROJECT_BINARY_DIR}/python/attncheck)
set_target_properties(attncheck_native PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
add_dependencies(attncheck_native attncheck)
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/attncheck ${package}/bin/attncheck SYMBOLIC)
file(GLOB sources CONFIGURE_DEPENDS attncheck/*.py attncheck/py.typed)
list(APPEND sources ${CMAKE_CURRENT_SOURCE_DIR}/attncheck/_own
                    ${CMAKE_CURRENT_SOURCE_DIR}/attncheck/_benchmarks)
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS attncheck_native LIBRARY DESTINATION attncheck)
endif()
