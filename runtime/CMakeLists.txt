file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/kernels/cuda/[^/]*$")
add_subdirectory(kernels/cuda)

# What reads and writes files needs no network library, so the quick executable can have it.
file(GLOB storage_sources CONFIGURE_DEPENDS checkpoint/*.cc reading/*.cc tensors/*.cc)
list(REMOVE_ITEM sources ${storage_sources})
# Its loops convert every row that travels in 16 bits.
if(NOT BLOCKMAP_SANITIZE)
  set_source_files_properties(tensors/half.cc PROPERTIES COMPILE_OPTIONS -O3
    SKIP_PRECOMPILE_HEADERS ON)
endif()
add_library(blockmap_storage STATIC)
add_library(blockmap::storage ALIAS blockmap_storage)
blockmap_add_sources(blockmap_storage ${storage_sources})
target_precompile_headers(blockmap_storage REUSE_FROM blockmap_pch)
target_link_libraries(blockmap_storage PUBLIC blockmap_plan
  PRIVATE absl::synchronization $<BUILD_INTERFACE:Eigen3::Eigen>)

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc bench/bench_trainer.cc
  client/sorted_ids.cc)
# Instrumented loops are not vectorised, so with a sanitizer -O3 would only slow the build.
# A short loop that straddles a cache line can take twice as long, hence the alignment.
if(NOT BLOCKMAP_SANITIZE)
  set_source_files_properties(${kernel_sources} PROPERTIES
    COMPILE_OPTIONS "-O3;-fno-trapping-math;-falign-loops=32" SKIP_PRECOMPILE_HEADERS ON)
endif()
# Highway has this file include itself once for each instruction set.
set_source_files_properties(kernels/cpu_pass.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)

add_library(blockmap_runtime STATIC)
add_library(blockmap::runtime ALIAS blockmap_runtime)
blockmap_add_sources(blockmap_runtime ${sources})
target_precompile_headers(blockmap_runtime REUSE_FROM blockmap_pch)
target_link_libraries(blockmap_runtime
  PUBLIC blockmap_storage absl::node_hash_map
  PRIVATE OpenSSL::SSL hwy::hwy $<BUILD_INTERFACE:blockmap::asio> $<BUILD_INTERFACE:Eigen3::Eigen>
  # The runtime does not call the transpiler, but a program that links it gets all public headers.
  INTERFACE blockmap_transpiler)
