#include "launcher/process/memory_watch.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"

namespace blockmap::launcher {
namespace {

using namespace std::chrono_literals;

// Of a line such as "VmHWM:  1024 kB". 0 if the process is gone.
int64_t BytesIn(pid_t process, const char* file, const char* label) {
  std::ifstream words(absl::StrCat("/proc/", process, "/", file));
  for (std::string word; words >> word;) {
    if (int64_t kibibytes = 0; word == label && words >> kibibytes) return kibibytes << 10;
  }
  return 0;
}

std::vector<pid_t> FamilyOf(pid_t head) {
  std::vector<pid_t> family = {head};
  for (size_t next = 0; next < family.size(); ++next) {
    std::error_code gone;
    for (std::filesystem::directory_iterator thread(absl::StrCat("/proc/", family[next], "/task"),
                                                    gone);
         !gone && thread != std::filesystem::directory_iterator(); thread.increment(gone)) {
      std::ifstream children(thread->path() / "children");
      for (pid_t child = 0; children >> child;) family.push_back(child);
    }
  }
  return family;
}

}  // namespace

MemoryWatch::MemoryWatch(pid_t child)
    : child_(child), inherited_bytes_(BytesIn(getpid(), "status", "RssAnon:")) {}

int64_t MemoryWatch::Update() {
  const Clock::time_point now = Clock::now();
  if (now < next_look_) return peak_bytes_;
  next_look_ = now + 90ms;
  peak_bytes_ = std::max(peak_bytes_, BytesIn(child_, "status", "VmHWM:"));
  if (now < next_family_look_) return peak_bytes_;
  // A data loader's workers share most of their pages, so their sizes cannot just be added.
  if (const std::vector<pid_t> family = FamilyOf(child_); family.size() > 1) {
    int64_t shares = 0;
    for (const pid_t member : family) shares += BytesIn(member, "smaps_rollup", "Pss:");
    peak_bytes_ = std::max(peak_bytes_, shares);
  }
  // The kernel walks every page for that, which takes long in a large process.
  next_family_look_ = now + std::max<Clock::duration>(1s, 50 * (Clock::now() - now));
  return peak_bytes_;
}

// The kernel's figure also counts the copy of the parent that the child was before exec.
int64_t MemoryWatch::Finish(int64_t kernels_peak_bytes) const {
  constexpr int64_t kTouchedBeforeExec = 4 << 20;
  const bool is_its_own = kernels_peak_bytes > inherited_bytes_ + kTouchedBeforeExec;
  return std::max(peak_bytes_, is_its_own ? kernels_peak_bytes : 0);
}

}  // namespace blockmap::launcher
