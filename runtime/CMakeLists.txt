file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/kernels/cuda/[^/]*$")
add_subdirectory(kernels/cuda)

# What reads and writes files needs no gRPC, so the quick executable can have it.
file(GLOB storage_sources CONFIGURE_DEPENDS checkpoint/*.cc tensors/*.cc)
list(REMOVE_ITEM sources ${storage_sources})
add_library(blockmap_storage STATIC ${storage_sources})
target_link_libraries(blockmap_storage
  PUBLIC blockmap_transpiler PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

add_library(blockmap_runtime STATIC ${sources})
add_library(blockmap::runtime ALIAS blockmap_runtime)
# A fused multiply-add rounds once, so a result would depend on which loop an element fell in.
target_compile_options(blockmap_runtime PRIVATE -ffp-contract=off -fno-math-errno)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc bench/bench_trainer.cc)
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
target_link_libraries(blockmap_runtime
  PUBLIC blockmap_storage absl::node_hash_map
  PRIVATE gRPC::grpc++ OpenSSL::Crypto hwy::hwy Threads::Threads
          $<BUILD_INTERFACE:Eigen3::Eigen> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
