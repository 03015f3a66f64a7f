# Installs the build, then builds and runs the project in this folder against what was installed.
set(scratch ${BUILD}/install-test)
file(REMOVE_RECURSE ${scratch})

macro(run)
  execute_process(COMMAND ${ARGV} OUTPUT_VARIABLE output ERROR_VARIABLE log
    ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
endmacro()

if(SANITIZE)
  set(flags -fsanitize=${SANITIZE})
endif()

run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${scratch}/staged)
# Packagers install in one place and ship to another.
file(RENAME ${scratch}/staged ${scratch}/prefix)
# The libraries that blockmap itself was built with.
list(JOIN PREFIXES ":" prefixes)
set(ENV{CMAKE_PREFIX_PATH} "${prefixes}:$ENV{CMAKE_PREFIX_PATH}")
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${scratch}/build -G ${GENERATOR}
  -DCMAKE_PREFIX_PATH=${scratch}/prefix -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_CXX_FLAGS=${flags})
run(${CMAKE_COMMAND} --build ${scratch}/build)

run(${scratch}/build/outside ${EXAMPLE}/main.pb ${EXAMPLE}/startup.pb ${scratch}/plan)
math(EXPR elements "(64 + 1) * 256 + (256 + 1) * 64 + (64 + 1) * 10")
if(NOT output STREQUAL "${elements} elements on 3 pservers\n")
  message(FATAL_ERROR "expected ${elements} elements on 3 pservers")
endif()
if(NOT log MATCHES "block map: {'fc_")
  message(FATAL_ERROR "the library did not log the block map")
endif()

run(${scratch}/prefix/bin/blockmap verify ${scratch}/plan)

run(${scratch}/build/outside_reader ${EXAMPLE}/../../tests/fixtures/formats/export_v2.safetensors)
if(NOT output STREQUAL "0.75\n")
  message(FATAL_ERROR "the row of key 7 must start with 0.75")
endif()
run(ldd ${scratch}/build/outside_reader)
if(output MATCHES "libssl|libcrypto|prometheus")
  message(FATAL_ERROR "the reader must need no network library")
endif()

# The port is one that `train` has found free. The commands of one call run side by side.
set(sgd ${EXAMPLE}/../../tests/fixtures/programs/sgd_v1)
set(blockmap ${scratch}/prefix/bin/blockmap)
run(${blockmap} train ${EXAMPLE}/main.pb --startup ${EXAMPLE}/startup.pb --pservers 1 --trainers 1
  --data ${EXAMPLE}/train.safetensors --batch-size 1 --steps 0 --out ${scratch}/run)
file(READ ${scratch}/run/block_map.json map)
string(JSON endpoint GET "${map}" pservers 0)
run(${blockmap} transpile ${sgd}/main.pb --startup ${sgd}/startup.pb --pservers ${endpoint}
  --trainers 1 --out ${scratch}/plan)
run(${blockmap} pserver ${scratch}/plan --index 0 --connect-timeout 60s
  COMMAND ${scratch}/build/outside_trainer ${scratch}/plan)
if(NOT output STREQUAL "64\n")
  message(FATAL_ERROR "three steps that halve the weights must divide their squares by 64")
endif()
file(REMOVE_RECURSE ${scratch})
