// On pserver 0: which step is served, and which earlier ones readers still hold. A step becomes the
// current one only once every pserver has it, and every pserver keeps the steps that are listed
// here. So a reader that holds a step finds it on all of them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/checkpoint/export_notes.h"

namespace blockmap::serving {

// It has no lock of its own.
class StepHolds {
 public:
  // A held step keeps the changes of all later ones in memory, so a stuck reader loses its hold.
  static constexpr int64_t kMaxLaterSteps = 64;

  // Its id is empty before the first.
  const checkpoint::StepId& current() const { return current_.step; }
  void Switch(checkpoint::StepId step);

  // In place of the reader's earlier hold. An empty `id` means the current step.
  absl::StatusOr<checkpoint::StepId> Hold(int64_t reader, const std::string& id);
  void Release(int64_t reader) { holds_.erase(reader); }

  // The ids that the pservers must keep, the current one first.
  std::vector<std::string> Kept() const;

 private:
  struct Served {
    checkpoint::StepId step;
    int64_t switches = 0;
  };

  Served current_;
  std::map<int64_t, Served> holds_;
};

}  // namespace blockmap::serving
