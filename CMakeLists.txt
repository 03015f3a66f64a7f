cmake_minimum_required(VERSION 3.25)
project(blockmap VERSION 0.1.0 LANGUAGES CXX)

option(BLOCKMAP_BUILD_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(BLOCKMAP_WERROR "Treat compiler warnings as errors" OFF)
set(BLOCKMAP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/compiler.cmake)

# Debian's protobuf ships no CMake package of its own.
find_package(Protobuf MODULE REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
include(cmake/xxhash.cmake)
find_package(gRPC CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(proto)
add_subdirectory(transpiler)
add_subdirectory(runtime)
add_subdirectory(cli)
include(cmake/install.cmake)

if(BLOCKMAP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
