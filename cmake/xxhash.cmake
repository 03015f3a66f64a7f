# Debian's xxHash ships no CMake package. The installed blockmap package includes this file too.
if(NOT TARGET blockmap::xxhash)
  find_library(XXHASH_LIBRARY xxhash REQUIRED)
  add_library(blockmap::xxhash UNKNOWN IMPORTED)
  set_target_properties(blockmap::xxhash PROPERTIES IMPORTED_LOCATION ${XXHASH_LIBRARY})
endif()
