include(CheckLanguage)
if(BLOCKMAP_CUDA)
  check_language(CUDA)
endif()
if(NOT BLOCKMAP_CUDA OR NOT CMAKE_CUDA_COMPILER)
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
if(nvcc_release AND CMAKE_MATCH_1 VERSION_LESS 12)
  message(WARNING "Building without the CUDA back end: ${CMAKE_CUDA_COMPILER} is ${nvcc_release}, "
    "and C++20 needs 12.0. Name a newer one with -DCMAKE_CUDA_COMPILER, or set -DBLOCKMAP_CUDA=OFF.")
  return()
endif()

# Each architecture costs as much time as the first. The driver compiles this one for any GPU from
# Turing on. Releases add machine code, through CMAKE_CUDA_ARCHITECTURES.
if(NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual CACHE STRING "The GPUs to compile for")
endif()
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
# CMake 3.25 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(has_cuda ON)
