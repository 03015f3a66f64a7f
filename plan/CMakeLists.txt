file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(blockmap_plan STATIC)
blockmap_add_sources(blockmap_plan ${sources})
target_link_libraries(blockmap_plan PUBLIC blockmap_base blockmap_proto)
