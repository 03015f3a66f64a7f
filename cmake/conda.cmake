# CMake searches every folder above a bin/ on the PATH. A conda environment often has Protobuf and
# Abseil, for PyTorch, and these cannot be mixed with the system's glog or GoogleTest. So one is
# used only if the compiler is its own or CMAKE_PREFIX_PATH names it, and is otherwise hidden.
#
# This sets search paths in the caller's scope, and conda_prefix to the compiler's environment.
# The installed blockmap package includes this file too.
macro(blockmap_choose_conda_environment)
  set(conda_prefix "")
  get_filename_component(compiler_prefix ${CMAKE_CXX_COMPILER}/../.. ABSOLUTE)
  if(IS_DIRECTORY ${compiler_prefix}/conda-meta)
    set(conda_prefix ${compiler_prefix})
    list(APPEND CMAKE_PREFIX_PATH ${conda_prefix})
  endif()

  string(REPLACE ":" ";" named_prefixes "${CMAKE_PREFIX_PATH}:$ENV{CMAKE_PREFIX_PATH}")
  list(TRANSFORM named_prefixes REPLACE "/+$" "")
  string(REPLACE ":" ";" program_folders "$ENV{PATH}")
  get_filename_component(cmake_folder ${CMAKE_COMMAND} DIRECTORY)
  foreach(folder ${program_folders} ${cmake_folder})
    get_filename_component(prefix ${folder}/.. ABSOLUTE)
    if(IS_DIRECTORY ${prefix}/conda-meta AND NOT prefix IN_LIST named_prefixes)
      list(APPEND CMAKE_IGNORE_PREFIX_PATH ${prefix})
      list(APPEND CMAKE_IGNORE_PATH ${prefix} ${prefix}/bin ${prefix}/include ${prefix}/lib)
    endif()
  endforeach()
endmacro()
