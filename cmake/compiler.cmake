set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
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
# Some libraries add this for their users, and a precompiled header must agree with all of them.
add_compile_options(-pthread)
# A fused multiply-add rounds once, so a result would depend on which loop an element fell in.
add_compile_options(-ffp-contract=off -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC spends a tenth of its time collecting garbage, to save about 100 MB. This waits for 1 GiB.
  add_compile_options(--param=ggc-min-heapsize=1048576)
endif()
if(BLOCKMAP_WERROR)
  add_compile_options(-Werror)
endif()
if(BLOCKMAP_SANITIZE)
  # Instrumented code takes much longer to optimise, and inlining takes frames out of a report.
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
  add_compile_options(-fsanitize=${BLOCKMAP_SANITIZE} -fno-sanitize-recover=all -g1
    -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${BLOCKMAP_SANITIZE})
endif()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Paths relative to the checkout let one cache serve every clone. Without the sloppiness,
  # ccache keeps nothing that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
    CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE_PROGRAM})
endif()
