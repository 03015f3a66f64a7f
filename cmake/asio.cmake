# Standalone Asio is only headers, and neither Debian nor conda-forge ships a CMake package for it.
find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)
add_library(blockmap::asio INTERFACE IMPORTED)
target_include_directories(blockmap::asio INTERFACE ${ASIO_INCLUDE_DIR})
# What Debian's 1.22 calls deprecated is gone from current releases.
target_compile_definitions(blockmap::asio INTERFACE ASIO_NO_DEPRECATED)
target_link_libraries(blockmap::asio INTERFACE Threads::Threads)
