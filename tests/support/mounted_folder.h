// A FUSE view of a folder that behaves as a network file system or an object store does. It speaks
// the kernel's protocol itself, so it needs /dev/fuse and the right to mount, and no library.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"

namespace blockmap::test {

struct MountTraits {
  // As an NFS client: it knows files by handle, and trusts a name, its absence and attributes.
  bool caches = false;
  // As Mountpoint for S3: a file is written once and in order, and nothing is renamed.
  bool is_object_store = false;
  bool renames_folders = true;  // gcsfuse does not, in a flat bucket.
  bool removes_files = true;    // Mountpoint does not without --allow-delete.
  bool has_flock = true;
  bool is_read_only = false;
};

class MountedFolder {
 public:
  // Moves this thread to a mount namespace of its own, which the processes that it starts share.
  // Makes both folders. An error is the reason to skip a test.
  static absl::StatusOr<std::unique_ptr<MountedFolder>> Mount(const std::filesystem::path& backing,
                                                              const std::filesystem::path& view,
                                                              const MountTraits& traits);
  MountedFolder(const MountedFolder&) = delete;
  MountedFolder& operator=(const MountedFolder&) = delete;
  ~MountedFolder();

 private:
  MountedFolder(std::filesystem::path view, pid_t server)
      : view_(std::move(view)), server_(server) {}

  const std::filesystem::path view_;
  const pid_t server_;
};

}  // namespace blockmap::test
