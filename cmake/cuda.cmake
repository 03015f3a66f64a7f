include(CheckLanguage)
if(BLOCKMAP_CUDA)
  check_language(CUDA)
endif()
if(BLOCKMAP_CUDA AND CMAKE_CUDA_COMPILER)
  # The driver compiles the first for any later GPU.
  set(CMAKE_CUDA_ARCHITECTURES "75-virtual;80-real;90-real" CACHE STRING "The GPUs to compile for")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  enable_language(CUDA)
  # CMake 3.25 does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
