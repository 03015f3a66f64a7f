include(cmake/conda.cmake)
blockmap_choose_conda_environment()
if(conda_prefix)
  # The system's loader does not know the environment's libraries.
  list(APPEND CMAKE_INSTALL_RPATH ${conda_prefix}/lib)
endif()

set(missing "")
include(cmake/protobuf.cmake)
if(NOT TARGET protobuf::libprotobuf)
  list(APPEND missing Protobuf)
endif()
foreach(package absl glog nlohmann_json CLI11 hwy Eigen3 prometheus-cpp)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing ${package})
  endif()
endforeach()
find_package(OpenSSL 3 QUIET)
if(NOT OpenSSL_FOUND)
  list(APPEND missing "OpenSSL 3")
endif()
# These two are only headers, and not every distribution ships a CMake package for them.
find_path(ASIO_INCLUDE_DIR asio.hpp)
if(NOT ASIO_INCLUDE_DIR)
  list(APPEND missing Asio)
endif()
find_path(UTFCPP_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp)
if(NOT UTFCPP_INCLUDE_DIR)
  list(APPEND missing utfcpp)
endif()

if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "Libraries are missing for ${CMAKE_CXX_COMPILER}: ${missing}.\n"
    "scripts/build installs them for itself. To get them and a compiler into the active conda "
    "environment, run this, and then delete ${PROJECT_BINARY_DIR}:\n"
    "  conda install -c conda-forge --file ${PROJECT_SOURCE_DIR}/scripts/conda-packages.txt")
endif()

include(cmake/xxhash.cmake)
find_package(Threads REQUIRED)

add_library(blockmap::utfcpp INTERFACE IMPORTED)
target_include_directories(blockmap::utfcpp INTERFACE ${UTFCPP_INCLUDE_DIR})

add_library(blockmap::asio INTERFACE IMPORTED)
target_include_directories(blockmap::asio INTERFACE ${ASIO_INCLUDE_DIR})
# What Debian's 1.22 calls deprecated is gone from current releases.
target_compile_definitions(blockmap::asio INTERFACE ASIO_NO_DEPRECATED)
target_link_libraries(blockmap::asio INTERFACE Threads::Threads)
