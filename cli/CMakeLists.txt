add_compile_options(${BLOCKMAP_COLD_CODE_OPTIONS})

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(blockmap_cli OBJECT)
blockmap_add_sources(blockmap_cli ${sources})
target_precompile_headers(blockmap_cli REUSE_FROM blockmap_pch)
target_compile_definitions(blockmap_cli PRIVATE BLOCKMAP_VERSION="${PROJECT_VERSION}")
target_link_libraries(blockmap_cli PUBLIC blockmap_storage blockmap_transpiler PRIVATE CLI11::CLI11)

add_executable(blockmap)
target_link_libraries(blockmap PRIVATE blockmap_cli)

# blockmap hands the commands of jobs/ over to this one; main.cc says why.
file(GLOB job_sources CONFIGURE_DEPENDS jobs/*.cc)
add_executable(blockmap-runtime)
blockmap_add_sources(blockmap-runtime ${job_sources})
target_link_libraries(blockmap-runtime PRIVATE blockmap_cli blockmap_launcher blockmap_cuda
  blockmap::asio prometheus-cpp::pull)
add_dependencies(blockmap blockmap-runtime)

set_target_properties(blockmap blockmap-runtime PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
