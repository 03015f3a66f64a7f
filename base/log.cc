#include "base/log.h"

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace blockmap {

void Log(absl::string_view role, absl::string_view message) {
  const std::string line =
      absl::StrCat(absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::Now(), absl::UTCTimeZone()),
                   role, ": ", message, "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);  // One call, so threads do not interleave.
}

}  // namespace blockmap
