# Protobuf 22 and later need their own CMake package, which knows of their use of Abseil. Debian
# 12's 3.21 ships none. The installed blockmap package includes this file too.
if(NOT TARGET protobuf::libprotobuf)
  find_package(Protobuf CONFIG QUIET)
  if(NOT Protobuf_FOUND)
    find_package(Protobuf MODULE)
  endif()
endif()
