// The limits that control groups put on this process, in v1, v2 or a mix of both. A limit counts
// whether it is on the process's own group or on one above it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace blockmap {

// `root` is the folder that holds proc/ and sys/. Both results are absent if there is no limit.

// The least that a memory limit leaves. Cached files count as free, since the kernel drops them.
std::optional<int64_t> CgroupAvailableBytes(const std::filesystem::path& root = "/");

// The least CPU quota, rounded up to whole cores.
std::optional<int64_t> CgroupCores(const std::filesystem::path& root = "/");

// The cores that this process may run on, by its affinity and that quota.
int UsableCores();

}  // namespace blockmap
