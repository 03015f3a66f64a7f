# Read by find_package(blockmap). Defines blockmap::transpiler.
include(CMakeFindDependencyMacro)
find_dependency(Protobuf MODULE)
find_dependency(absl CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/xxhash.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/blockmap-targets.cmake)
