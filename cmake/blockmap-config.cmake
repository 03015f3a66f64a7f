# Read by find_package(blockmap). Defines blockmap::transpiler and blockmap::runtime.
include(CMakeFindDependencyMacro)
find_dependency(Protobuf MODULE)
find_dependency(absl CONFIG)
find_dependency(gRPC CONFIG)
find_dependency(hwy CONFIG)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/xxhash.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/blockmap-targets.cmake)
