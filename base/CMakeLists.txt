file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(blockmap_base STATIC)
blockmap_add_sources(blockmap_base ${sources})
target_compile_features(blockmap_base PUBLIC cxx_std_20)
target_include_directories(blockmap_base PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(blockmap_base
  PUBLIC glog::glog absl::status absl::statusor absl::strings absl::str_format absl::time absl::cord
         absl::flat_hash_map absl::flat_hash_set Threads::Threads
         $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  PRIVATE blockmap::xxhash $<BUILD_INTERFACE:blockmap::utfcpp>)
