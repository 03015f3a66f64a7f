// What the processes of a job have reported of its failure.
//
// When one process fails, the others fail too, and may exit first. Each of those reports with whom
// the failure began, which leads from the first process that exits to the one at fault.
#pragma once

#include <map>
#include <set>
#include <string>

#include "base/event.h"

namespace blockmap::launcher {

// Processes go by their names, such as "trainer 1".
class FailureReports {
 public:
  struct Origin {
    std::string process;
    // What its peers hold against it, unless it has reported a failure of its own.
    std::string accusation;
  };

  void Add(const Event& event);
  // The process is started again, and its successor has reported nothing yet.
  void Forget(const std::string& process);

  bool have_all_trainers_joined() const { return have_all_trainers_joined_; }

  // Follows the reports from `failed` through the `supervised` processes. Returns `failed` itself
  // if it had a reason of its own, or if the reports go in a circle, as when a link is cut.
  Origin OriginOf(const std::string& failed, const std::set<std::string>& supervised) const;

 private:
  const Event* ReportOf(const std::string& process) const;

  std::set<std::string> heard_from_;
  std::map<std::string, Event> failures_;
  bool have_all_trainers_joined_ = false;
};

}  // namespace blockmap::launcher
