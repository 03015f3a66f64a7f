# A project of its own, which knows blockmap only as an installed package.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES CXX)

find_package(blockmap 0.1 REQUIRED)
add_executable(outside outside.cc)
target_link_libraries(outside PRIVATE blockmap::transpiler)
add_executable(outside_trainer outside_trainer.cc)
target_link_libraries(outside_trainer PRIVATE blockmap::runtime)
add_executable(outside_reader outside_reader.cc)
target_link_libraries(outside_reader PRIVATE blockmap::storage)
