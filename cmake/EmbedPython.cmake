# cmake -DROOT=DIR -P EmbedPython.cmake writes python_archive.cpp, with the Python files under
# DIR/attncheck as a zip.
set(archive ${CMAKE_CURRENT_BINARY_DIR}/python_archive.zip)
file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/attncheck/*.py)
execute_process(COMMAND ${CMAKE_COMMAND} -E tar cf ${archive} --format=zip -- ${files}
  WORKING_DIRECTORY ${ROOT} COMMAND_ERROR_IS_FATAL ANY)
file(READ ${archive} digits HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${digits}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/python_archive.cpp "#include <string_view>
namespace attncheck::adapters {
std::string_view python_archive() {
  using namespace std::string_view_literals;
  return \"${bytes}\"sv;
}
}
")
