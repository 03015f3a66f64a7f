# The programs that check.py runs on a GPU.
add_executable(against_cpu against_cpu.cc ../support/device_cases.cc)
target_link_libraries(against_cpu PRIVATE blockmap_runtime blockmap_cuda)

# It calls CUDA and has no kernels, so the C++ compiler will do, with the project's options.
set(benchmark ${PROJECT_SOURCE_DIR}/benchmarks/fused_update.cu)
set_source_files_properties(${benchmark} PROPERTIES LANGUAGE CXX)
add_executable(fused_update_on_gpu ${benchmark})
target_include_directories(fused_update_on_gpu SYSTEM PRIVATE
  ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(fused_update_on_gpu PRIVATE blockmap_runtime blockmap_cuda)
