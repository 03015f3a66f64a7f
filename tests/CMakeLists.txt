find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cc)
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cc)
add_library(test_support STATIC ${support_sources})
add_executable(blockmap_tests ${test_sources})
add_executable(allocation_test allocations.cc)
# Tests spend their time in the library, so optimising their own code only slows the build.
target_compile_options(test_support PUBLIC -O0)
set_source_files_properties(support/emulated_gpu.cc support/device_cases.cc PROPERTIES
  COMPILE_OPTIONS "-O1;-ffp-contract=off")
set_source_files_properties(support/locations.cc PROPERTIES COMPILE_DEFINITIONS
  "BLOCKMAP_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";BLOCKMAP_BINARY_DIR=\"${PROJECT_BINARY_DIR}\"")
target_link_libraries(test_support PUBLIC
  blockmap_launcher blockmap_cuda gRPC::grpc++ hwy::hwy nlohmann_json::nlohmann_json
  GTest::gmock GTest::gtest_main)
target_link_libraries(blockmap_tests PRIVATE test_support)
target_link_libraries(allocation_test PRIVATE test_support)
add_dependencies(blockmap_tests blockmap)
gtest_discover_tests(blockmap_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300
  ENVIRONMENT LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/leaks.supp)
# AddressSanitizer has an operator new of its own.
if(NOT BLOCKMAP_SANITIZE)
  gtest_discover_tests(allocation_test DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
endif()

add_test(NAME Install.OutsideProgramsTranspileAndTrain COMMAND ${CMAKE_COMMAND}
  -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/digits
  -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER} -DSANITIZE=${BLOCKMAP_SANITIZE}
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
  add_executable(fuzz_transpile fuzz/fuzz_transpile.cc support/damage.cc support/locations.cc
    support/plans.cc)
  target_link_libraries(fuzz_transpile PRIVATE blockmap_transpiler)
  foreach(target fuzz_manifest fuzz_tensors)
    add_executable(${target} fuzz/${target}.cc support/locations.cc)
    target_link_libraries(${target} PRIVATE blockmap_storage)
  endforeach()
  set(simulation emulated_gpu faulty_disk locations marked_scripts models plans scripted_job simulation)
  list(TRANSFORM simulation REPLACE ".+" "support/\\0.cc")
  add_executable(fuzz_wire fuzz/fuzz_wire.cc ${simulation})
  target_link_libraries(fuzz_wire PRIVATE blockmap_runtime GTest::gtest)
  foreach(target fuzz_transpile fuzz_manifest fuzz_tensors fuzz_wire)
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  endforeach()
endif()
