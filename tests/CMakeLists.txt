find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

if(has_cuda)
  add_subdirectory(cuda)
endif()

# Tests spend their time in the library, so optimising their own code only slows the build.
if(NOT BLOCKMAP_FUZZ)
  add_compile_options(-O0)
endif()
# One precompiled header cannot serve both -fPIC and -fPIE.
set(CMAKE_POSITION_INDEPENDENT_CODE OFF)
blockmap_add_precompiled_header(tests_pch HEADERS <gmock/gmock.h> LIBRARIES GTest::gmock)

file(GLOB_RECURSE support_sources CONFIGURE_DEPENDS support/*.cc)
set_source_files_properties(support/emulated_gpu.cc support/device_cases.cc PROPERTIES
  COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(support/locations.cc PROPERTIES COMPILE_DEFINITIONS
  "BLOCKMAP_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";BLOCKMAP_BINARY_DIR=\"${PROJECT_BINARY_DIR}\"")
add_library(test_support STATIC)
blockmap_add_sources(test_support ${support_sources})
target_link_libraries(test_support PUBLIC blockmap_launcher_job blockmap_transpiler blockmap_cuda
  blockmap::asio OpenSSL::SSL hwy::hwy GTest::gmock)

# The tests of runtime/ run in one process. They need neither the launcher nor the executables, so
# they are cheap to build with a sanitizer.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS runtime/*_test.cc)
add_executable(runtime_tests)
blockmap_add_sources(runtime_tests ${runtime_sources})
target_link_libraries(runtime_tests PRIVATE test_support GTest::gtest_main)
gtest_discover_tests(runtime_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300 LABELS runtime)

file(GLOB_RECURSE other_sources CONFIGURE_DEPENDS *_test.cc)
list(REMOVE_ITEM other_sources ${runtime_sources})
add_executable(blockmap_tests)
blockmap_add_sources(blockmap_tests ${other_sources})
target_link_libraries(blockmap_tests PRIVATE blockmap_launcher test_support GTest::gtest_main)
add_dependencies(blockmap_tests blockmap)
gtest_discover_tests(blockmap_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)

add_executable(allocation_test allocations.cc)
target_link_libraries(allocation_test PRIVATE test_support GTest::gtest_main)

foreach(target test_support runtime_tests blockmap_tests allocation_test)
  target_precompile_headers(${target} REUSE_FROM tests_pch)
endforeach()

# A sanitizer has an operator new of its own.
if(NOT BLOCKMAP_SANITIZE)
  gtest_discover_tests(allocation_test DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
endif()

add_test(NAME Install.OutsideProgramsTranspileAndTrain COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/digits
  -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER} -DSANITIZE=${BLOCKMAP_SANITIZE}
  "-DPREFIXES=${CMAKE_PREFIX_PATH}"
  -P ${CMAKE_CURRENT_SOURCE_DIR}/install/check.cmake)
set_tests_properties(Install.OutsideProgramsTranspileAndTrain PROPERTIES TIMEOUT 300)

# These need root and start daemons, so ctest sees them only with -C clusters.
file(GLOB cluster_tests CONFIGURE_DEPENDS clusters/*_test.py)
foreach(file ${cluster_tests})
  string(REGEX REPLACE ".*/(.+)_test.py" "Clusters.\\1" name ${file})
  add_test(NAME ${name} CONFIGURATIONS clusters COMMAND ${file} --failfast)
  set_tests_properties(${name} PROPERTIES LABELS clusters SKIP_RETURN_CODE 77 TIMEOUT 600
    ENVIRONMENT BLOCKMAP_EXECUTABLE=${PROJECT_BINARY_DIR}/blockmap)
endforeach()

if(BLOCKMAP_FUZZ)
  add_custom_target(fuzzers)
  file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/fuzz_*.cc)
  foreach(source ${fuzz_sources})
    cmake_path(GET source STEM target)
    add_executable(${target} ${source})
    target_link_libraries(${target} PRIVATE test_support)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers ${target})
  endforeach()
endif()
