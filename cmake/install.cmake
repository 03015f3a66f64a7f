include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/blockmap)

set_target_properties(blockmap_transpiler PROPERTIES EXPORT_NAME transpiler)
set_target_properties(blockmap_runtime PROPERTIES EXPORT_NAME runtime)
set_target_properties(blockmap_storage PROPERTIES EXPORT_NAME storage)
set_target_properties(blockmap_proto PROPERTIES EXPORT_NAME proto)
install(TARGETS blockmap blockmap-runtime)
install(TARGETS blockmap_runtime blockmap_storage blockmap_transpiler blockmap_proto
  EXPORT blockmap-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/blockmap TYPE INCLUDE)

install(EXPORT blockmap-targets NAMESPACE blockmap:: DESTINATION ${package_folder})
write_basic_package_version_file(blockmap-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/blockmap-config.cmake cmake/xxhash.cmake
  ${PROJECT_BINARY_DIR}/blockmap-config-version.cmake DESTINATION ${package_folder})
