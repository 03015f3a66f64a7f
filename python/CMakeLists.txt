find_package(Python 3.7 REQUIRED COMPONENTS Interpreter Development.Module)

# A wheel gets the Python files from pyproject.toml, and the rest from this component.
set(for_wheels COMPONENT python EXCLUDE_FROM_ALL)
add_custom_target(blockmap_python ALL)
add_dependencies(blockmap_python blockmap)
install(TARGETS blockmap blockmap-runtime DESTINATION blockmap/bin ${for_wheels})

# The build folder's python/ can be put on PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/blockmap)
file(MAKE_DIRECTORY ${package}/bin)
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/blockmap blockmap/*)
list(REMOVE_ITEM entries __pycache__)
foreach(entry ${entries})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/blockmap/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/blockmap ${package}/bin/blockmap SYMBOLIC)

if(BLOCKMAP_BUILD_TESTS)
  add_test(NAME Python.Package WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMAND ${Python_EXECUTABLE} -m pytest tests/python/package)
  set_tests_properties(Python.Package PROPERTIES TIMEOUT 300
    ENVIRONMENT PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR})
  if(Python_VERSION VERSION_GREATER_EQUAL 3.11)
    add_test(NAME Python.Scripts WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
      COMMAND ${Python_EXECUTABLE} -m pytest tests/scripts)
  endif()
endif()

# nanobind needs 3.10. Transpiling and the training log do without the extension.
if(Python_VERSION VERSION_LESS 3.10)
  return()
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS)
blockmap_add_sources(_native ${sources})
target_link_libraries(_native PRIVATE blockmap_launcher)
# Paddle and PyTorch have their own copies of some of the libraries that we use.
target_link_options(_native PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
add_dependencies(_native blockmap)
add_dependencies(blockmap_python _native)
install(TARGETS _native DESTINATION blockmap ${for_wheels})
