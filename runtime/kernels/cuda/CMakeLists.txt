# A library of its own, so that programs which link only the client need no CUDA.
add_library(blockmap_cuda STATIC)
target_include_directories(blockmap_cuda PRIVATE ${PROJECT_SOURCE_DIR})
if(has_cuda)
  target_sources(blockmap_cuda PRIVATE cuda_gpu.cu)
  # These replace the C++ options.
  set_target_properties(blockmap_cuda PROPERTIES
    COMPILE_OPTIONS "--fmad=false;$<$<BOOL:${BLOCKMAP_WERROR}>:-Werror=all-warnings>")
else()
  target_sources(blockmap_cuda PRIVATE without_cuda.cc)
endif()
