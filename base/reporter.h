// What a process of a job has to tell: lines for people, and typed events for its supervisor.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace blockmap {

// Any thread may call it.
class Reporter {
 public:
  virtual ~Reporter() = default;

  virtual void Info(absl::string_view message) = 0;
  // `message` does not start with "warning: ".
  virtual void Warning(absl::string_view message) = 0;
  // Information that `train` and a script with its own pservers also show to the user, such as the
  // checkpoint that the job resumes from.
  virtual void Notice(absl::string_view message) { Info(message); }
  // Says whom this process has long been waiting for. `train` shows it.
  virtual void Waiting(absl::string_view message) { Info(message); }

  // The block map's log line, for an epoch after the first.
  virtual void MapInForce(absl::string_view /*line*/) {}

  // The rest are events only. The caller logs what people should read.
  // A pserver accepts connections. A script waits for this before it connects to its own pservers.
  virtual void Listening() {}
  virtual void AllTrainersJoined() {}
  virtual void Saved(int64_t /*step*/, const std::filesystem::path& /*checkpoint*/) {}
  // From the coordinator. `map` is the JSON of its plan's map.
  virtual void NewEpoch(int64_t /*number*/, absl::string_view /*map*/,
                        const std::vector<int>& /*absent*/) {}
  // Whether another process could take this trainer's place. `obstacle` is empty if one could.
  virtual void Replaceable(absl::string_view /*obstacle*/) {}
  // The process's part in the job has ended. CulpritOf(failure) says whose fault that is.
  virtual void Failed(const absl::Status& /*failure*/) {}
};

class SilentReporter final : public Reporter {
 public:
  void Info(absl::string_view /*message*/) override {}
  void Warning(absl::string_view /*message*/) override {}
};

// Writes to this process's log under `role`, such as "pserver 0", and to its supervisor. The
// lines of VLOG and CHECK carry that role from now on.
std::unique_ptr<Reporter> MakeProcessReporter(std::string role);

}  // namespace blockmap
