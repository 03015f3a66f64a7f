// Collects a result from every server.
#pragma once

#include <optional>
#include <vector>

#include "base/status.h"
#include "runtime/job/roster.h"

namespace blockmap::coordinator {

class AckCollector {
 public:
  void Open(const Roster& roster) {
    results_.assign(roster.size(), absl::OkStatus());
    for (int server = 0; server < roster.size(); ++server) {
      if (roster.is_present[server]) results_[server].reset();
    }
    missing_ = roster.count();
  }
  bool Awaits(int server) const { return missing_ > 0 && !results_[server]; }
  bool is_complete() const { return missing_ == 0; }
  void Add(int server, const absl::Status& result) {
    results_[server] = server == 0 ? result : InContext(absl::StrCat("pserver ", server), result);
    --missing_;
  }
  // Once it is complete: that of the lowest server that has one.
  absl::Status failure() const {
    absl::Status first;
    for (const std::optional<absl::Status>& result : results_) first.Update(*result);
    return first;
  }

 private:
  std::vector<std::optional<absl::Status>> results_;
  int missing_ = 0;
};

}  // namespace blockmap::coordinator
