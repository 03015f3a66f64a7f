# Most of a compiler's time goes to the headers of Protobuf, Abseil and the standard library, and to
# their templates. So the sources of a folder are compiled together, in batches.
#
# CMake's own UNITY_BUILD includes sources by their absolute paths, which would keep ccache from
# serving one clone with the objects of another.

set(max_sources_in_a_batch 16)

# blockmap_add_sources(TARGET SOURCE...) adds sources, given by absolute paths, to a target.
# A batch has sources of one folder that have the same COMPILE_OPTIONS. A source with
# SKIP_UNITY_BUILD_INCLUSION or COMPILE_DEFINITIONS is compiled alone. Set these properties first.
function(blockmap_add_sources target)
  set(groups "")
  foreach(source ${ARGN})
    get_property(alone SOURCE ${source} PROPERTY SKIP_UNITY_BUILD_INCLUSION)
    get_property(definitions SOURCE ${source} PROPERTY COMPILE_DEFINITIONS)
    if(NOT BLOCKMAP_UNITY OR alone OR definitions)
      target_sources(${target} PRIVATE ${source})
      continue()
    endif()
    get_property(options SOURCE ${source} PROPERTY COMPILE_OPTIONS)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    cmake_path(GET path PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${folder}${options}" group)
    list(APPEND groups ${group})
    list(APPEND paths_of_${group} ${path})
    set(options_of_${group} ${options})
    get_property(skips_pch_of_${group} SOURCE ${source} PROPERTY SKIP_PRECOMPILE_HEADERS)
  endforeach()

  list(REMOVE_DUPLICATES groups)
  foreach(group ${groups})
    list(LENGTH paths_of_${group} count)
    math(EXPR batches "(${count} - 1) / ${max_sources_in_a_batch} + 1")
    math(EXPR size "(${count} - 1) / ${batches} + 1")
    foreach(number RANGE 1 ${batches})
      math(EXPR first "(${number} - 1) * ${size}")
      list(SUBLIST paths_of_${group} ${first} ${size} paths)
      # scripts/lib/tidy.py reads these lines to find the flags of each source.
      list(TRANSFORM paths REPLACE ".+" "#include \"\\0\"\n")
      list(JOIN paths "" text)
      set(batch ${CMAKE_CURRENT_BINARY_DIR}/unity/${group}_${number}.cc)
      file(CONFIGURE OUTPUT ${batch} CONTENT "${text}" @ONLY)
      # GCC takes an included source for a header, where an anonymous namespace would be a mistake.
      set_property(SOURCE ${batch} PROPERTY COMPILE_OPTIONS ${options_of_${group}}
        $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
      set_property(SOURCE ${batch} PROPERTY SKIP_PRECOMPILE_HEADERS ${skips_pch_of_${group}})
      target_sources(${target} PRIVATE ${batch})
    endforeach()
  endforeach()
endfunction()
