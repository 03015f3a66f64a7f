# The launcher starts processes and waits for them. None of it runs in a training step.
add_compile_options(${BLOCKMAP_COLD_CODE_OPTIONS})

# A job's addresses and settings. The runtime's tests need these, and no other part of the launcher.
file(GLOB job_sources CONFIGURE_DEPENDS job/*.cc)
add_library(blockmap_launcher_job STATIC)
blockmap_add_sources(blockmap_launcher_job ${job_sources})
target_precompile_headers(blockmap_launcher_job REUSE_FROM blockmap_pch)
target_link_libraries(blockmap_launcher_job PUBLIC blockmap_runtime)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${job_sources})
add_library(blockmap_launcher STATIC)
blockmap_add_sources(blockmap_launcher ${sources})
target_precompile_headers(blockmap_launcher REUSE_FROM blockmap_pch)
target_link_libraries(blockmap_launcher
  PUBLIC blockmap_launcher_job blockmap_transpiler PRIVATE blockmap::asio)
