#include "cli/verbosity.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::cli {

void VerbosityFlags::Declare(Flags& flags) {
  flags.Number("--v", level_, 0, "Log more: 1 for connections and processes, 2 for each frame",
               Flags::kOptional);
  flags.Text("--vmodule", modules_, "The same for some source files, as in connection=2,server*=1",
             Flags::kOptional);
}

absl::Status VerbosityFlags::Apply() const {
  if (level_) {
    FLAGS_v = static_cast<int>(std::min<int64_t>(*level_, std::numeric_limits<int>::max()));
    setenv("GLOG_v", absl::StrCat(FLAGS_v).c_str(), 1);
  }
  if (modules_.empty()) return absl::OkStatus();
  // glog would skip a malformed entry in silence.
  for (const absl::string_view entry : absl::StrSplit(modules_, ',')) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(entry, absl::MaxSplits('=', 1));
    if (int level = 0; parts.first.empty() || !absl::SimpleAtoi(parts.second, &level)) {
      return BadInput("--vmodule: ", Quote(entry), " is not FILE=LEVEL; write a source file's ",
                      "name without its ending, as in connection=2");
    }
  }
  FLAGS_vmodule = modules_;
  setenv("GLOG_vmodule", modules_.c_str(), 1);
  return absl::OkStatus();
}

}  // namespace blockmap::cli
