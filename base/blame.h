// Which process of a job a failure began with. It travels with the status, so that nobody has to
// read it out of a message.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"

namespace blockmap {

struct ProcessId {
  enum class Role { kTrainer, kPserver };

  static ProcessId Trainer(int rank) { return {Role::kTrainer, rank}; }
  static ProcessId Pserver(int index) { return {Role::kPserver, index}; }

  // "trainer 1", "pserver 0".
  std::string Name() const;
  bool operator==(const ProcessId&) const = default;

  Role role = Role::kTrainer;
  int index = 0;
};

// The same failure, marked as caused by `culprit` unless it has one already.
absl::Status Blaming(ProcessId culprit, absl::Status failure);
// Absent if the failure is that of the process which has it, or nobody's in particular.
std::optional<ProcessId> CulpritOf(const absl::Status& failure);

// The failure of a job that has tried to go on after a loss. Starting it again would mend that.
absl::Status RestartIsNeeded(absl::string_view message);
bool NeedsRestart(const absl::Status& failure);

}  // namespace blockmap
