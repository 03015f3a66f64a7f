// Collects a result from every pserver.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/status.h"

namespace blockmap::server {

class RollCall {
 public:
  void Open(int64_t pservers) {
    results_.assign(pservers, std::nullopt);
    missing_ = pservers;
  }
  bool Awaits(int pserver) const { return missing_ > 0 && !results_[pserver]; }
  // Returns whether it was the last.
  bool Add(int pserver, const absl::Status& result) {
    results_[pserver] =
        pserver == 0 ? result : InContext(absl::StrCat("pserver ", pserver), result);
    return --missing_ == 0;
  }
  // Once all are in: that of the lowest pserver that has one.
  absl::Status failure() const {
    absl::Status first;
    for (const std::optional<absl::Status>& result : results_) first.Update(*result);
    return first;
  }

 private:
  std::vector<std::optional<absl::Status>> results_;
  int64_t missing_ = 0;
};

}  // namespace blockmap::server
