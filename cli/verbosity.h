// --v and --vmodule, which every command has.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "cli/command.h"

namespace blockmap::cli {

class VerbosityFlags {
 public:
  void Declare(Flags& flags);
  // Sets them in glog, and in the environment for the processes that this one starts. It must come
  // before the first VLOG and the first thread.
  absl::Status Apply() const;

 private:
  std::optional<int64_t> level_;
  std::string modules_;
};

}  // namespace blockmap::cli
