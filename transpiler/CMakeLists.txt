file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc ../base/*.cc ../plan/*.cc)
add_library(blockmap_transpiler STATIC ${sources})
add_library(blockmap::transpiler ALIAS blockmap_transpiler)
target_compile_features(blockmap_transpiler PUBLIC cxx_std_20)
target_include_directories(blockmap_transpiler PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(blockmap_transpiler
  PUBLIC blockmap_proto glog::glog absl::status absl::statusor absl::strings absl::str_format absl::time
         absl::cord absl::flat_hash_map absl::flat_hash_set
  PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> blockmap::xxhash Threads::Threads)
