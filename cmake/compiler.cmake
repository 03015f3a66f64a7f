set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
# For code that no training step and no pass of the transpiler runs.
set(BLOCKMAP_COLD_CODE_OPTIONS $<$<CONFIG:Release>:-O1>)

# Designated initializers that leave fields at their defaults are the house style.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(BLOCKMAP_WERROR)
  add_compile_options(-Werror)
endif()
if(BLOCKMAP_SANITIZE)
  add_compile_options(-fsanitize=${BLOCKMAP_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${BLOCKMAP_SANITIZE})
endif()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Paths relative to the checkout let one cache serve every clone.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE_PROGRAM})
endif()
