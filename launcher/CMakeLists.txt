file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(blockmap_launcher STATIC ${sources})
target_link_libraries(blockmap_launcher
  PUBLIC blockmap_runtime
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::SSL)
