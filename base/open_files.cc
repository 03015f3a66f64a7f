#include "base/open_files.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/files.h"

namespace blockmap {

void RaiseOpenFileLimit(uint64_t wanted) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::clamp<rlim_t>(wanted, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status CheckCanOpenFiles(int64_t count) {
  std::vector<FileDescriptor> opened;
  while (std::ssize(opened) < count) {
    const int descriptor = open("/", O_PATH | O_CLOEXEC);
    if (descriptor < 0) break;
    opened.emplace_back(descriptor);
  }
  const int64_t missing = count - std::ssize(opened);
  if (missing > 0 && errno == ENFILE) {
    return absl::ResourceExhaustedError(
        "the machine has too many open files; raise fs.file-max with `sysctl`");
  }
  if (missing == 0 || errno != EMFILE) return absl::OkStatus();
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return absl::ResourceExhaustedError(
      absl::StrCat("the limit of ", limit.rlim_cur, " open files is too low, since this process ",
                   "needs ", limit.rlim_cur + missing, " or more; raise it with `ulimit -n`"));
}

}  // namespace blockmap
