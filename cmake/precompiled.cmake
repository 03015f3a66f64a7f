# Nearly every batch of sources spends a quarter of its time on the same library headers. None of
# our own is listed, so that no edit makes the precompiled header stale.
set(BLOCKMAP_COMMON_HEADERS
  <algorithm> <chrono> <condition_variable> <filesystem> <fstream> <functional> <map> <mutex>
  <optional> <random> <set> <span> <thread> <variant>
  <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/status/statusor.h>
  <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h>
  <absl/time/clock.h> <glog/logging.h> <google/protobuf/extension_set.h>
  <google/protobuf/generated_message_reflection.h> <google/protobuf/message.h> <nlohmann/json.hpp>)

# Clang refuses a precompiled header over small differences in flags, which GCC allows.
if(NOT BLOCKMAP_UNITY OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# blockmap_add_precompiled_header(NAME HEADERS HEADER... LIBRARIES LIBRARY...) defines a target for
# target_precompile_headers(... REUSE_FROM NAME). It has no code, so nothing waits for a
# compilation.
function(blockmap_add_precompiled_header name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;LIBRARIES")
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_precompile_headers(${name} PRIVATE ${BLOCKMAP_COMMON_HEADERS} ${arg_HEADERS})
  target_link_libraries(${name} PRIVATE protobuf::libprotobuf absl::statusor glog::glog
    nlohmann_json::nlohmann_json Threads::Threads ${arg_LIBRARIES})
endfunction()

blockmap_add_precompiled_header(blockmap_pch)
