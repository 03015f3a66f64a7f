# Enables CUDA and sets has_cuda, if there is an nvcc that can compile the kernels.
set(has_cuda OFF)
if(NOT BLOCKMAP_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  find_program(NVCC_PROGRAM nvcc NO_CMAKE_SYSTEM_PATH)
  if(NVCC_PROGRAM)
    message(WARNING "Building without the CUDA back end: ${NVCC_PROGRAM} cannot compile a test "
      "program, perhaps because the C++ compiler is too new for it. Name an older one in "
      "CUDAHOSTCXX and build in a fresh folder, or set -DBLOCKMAP_CUDA=OFF.")
  endif()
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
if(nvcc_release AND CMAKE_MATCH_1 VERSION_LESS 12)
  message(WARNING "Building without the CUDA back end: ${CMAKE_CUDA_COMPILER} is ${nvcc_release}, "
    "and C++20 needs 12.0. Name a newer one with -DCMAKE_CUDA_COMPILER, or set "
    "-DBLOCKMAP_CUDA=OFF.")
  return()
endif()

# Machine code takes long to compile, so the default is PTX, which a driver compiles for any GPU
# from Turing on. A driver that is older than nvcc cannot, so this machine's GPUs get machine code
# too, and in a portable build all GPUs do.
set(has_default_architectures OFF)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(has_default_architectures ON)
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
endif()
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
if(has_default_architectures AND BLOCKMAP_CUDA_PORTABLE)
  # Code for X.0 runs on every X.y. CMake's all-major would add GPUs that are older than Turing.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known
    COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" generations "${known}")
  list(FILTER generations INCLUDE REGEX "^(75|[89]0|[1-9][0-9]0)$")
  list(REMOVE_DUPLICATES generations)
  list(TRANSFORM generations APPEND -real)
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${generations})
elseif(has_default_architectures)
  string(REGEX MATCHALL "(75|[89][0-9]|1[0-9][0-9])-real" local
    "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${local})
endif()
# CMake 3.25 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(has_cuda ON)
