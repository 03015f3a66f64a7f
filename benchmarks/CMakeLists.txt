add_executable(generate_program generate_program.cc)
target_link_libraries(generate_program PRIVATE blockmap_transpiler)

# Keeps the benchmark working; it times nothing.
set(folder ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_test(NAME GeneratedProgram.IsWritten COMMAND generate_program 100 ${folder})
add_test(NAME GeneratedProgram.Transpiles COMMAND blockmap transpile ${folder}/main.pb
  --startup ${folder}/startup.pb --pservers 8 --trainers 8 --out ${folder}/plan)
set_tests_properties(GeneratedProgram.IsWritten PROPERTIES FIXTURES_SETUP generated_program)
set_tests_properties(GeneratedProgram.Transpiles PROPERTIES FIXTURES_REQUIRED generated_program)

add_executable(fused_update fused_update.cc)
target_link_libraries(fused_update PRIVATE blockmap_runtime)
add_executable(raw_tcp raw_tcp.cc)
target_link_libraries(raw_tcp PRIVATE blockmap_runtime OpenSSL::SSL)
add_library(lock_times MODULE lock_times.cc)
add_executable(checkpoint checkpoint.cc)
target_link_libraries(checkpoint PRIVATE blockmap_runtime)
