include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/blockmap)

install(TARGETS blockmap blockmap-runtime)
foreach(name proto base plan transpiler storage runtime)
  set_target_properties(blockmap_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS blockmap_${name} EXPORT blockmap-targets
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(DIRECTORY include/blockmap TYPE INCLUDE)

install(EXPORT blockmap-targets NAMESPACE blockmap:: DESTINATION ${package_folder})
write_basic_package_version_file(blockmap-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/blockmap-config.cmake cmake/conda.cmake cmake/protobuf.cmake cmake/xxhash.cmake
  ${PROJECT_BINARY_DIR}/blockmap-config-version.cmake DESTINATION ${package_folder})
