// The file of `launch --hosts`, which docs/clusters.md describes.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "launcher/remote/shares.h"

namespace blockmap::launcher {

struct HostEntry {
  std::string destination;  // "[user@]host", as ssh takes it.
  std::optional<int> port;
  ShareRequest request;
  std::string address;
  // Empty if not given. Relative ones start from the home folder.
  std::string folder;
  std::string executable;

  bool operator==(const HostEntry&) const = default;
};

absl::StatusOr<std::vector<HostEntry>> ParseHostFile(absl::string_view text);
absl::StatusOr<std::vector<HostEntry>> ReadHostFile(const std::filesystem::path& path);

}  // namespace blockmap::launcher
