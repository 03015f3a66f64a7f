#include "launcher/supervise/failure_reports.h"

#include "base/blame.h"

namespace blockmap::launcher {

void FailureReports::Add(const Event& event) {
  heard_from_.insert(event.role);
  if (event.kind == Event::Kind::kAllTrainersJoined) have_all_trainers_joined_ = true;
  if (event.kind == Event::Kind::kFailed) failures_.emplace(event.role, event);
}

void FailureReports::Forget(const std::string& process) {
  heard_from_.erase(process);
  failures_.erase(process);
}

const Event* FailureReports::ReportOf(const std::string& process) const {
  const auto found = failures_.find(process);
  return found == failures_.end() ? nullptr : &found->second;
}

FailureReports::Origin FailureReports::OriginOf(const std::string& failed,
                                                const std::set<std::string>& supervised) const {
  // A trainer that has joined without a single event is behind a wrapper that closes descriptors.
  // It was told what pserver 0 reports.
  const bool is_mute = have_all_trainers_joined_ && !heard_from_.contains(failed);
  const Event* report = ReportOf(is_mute ? ProcessId::Pserver(0).Name() : failed);
  Origin origin = {failed};
  for (std::set<std::string> visited = {failed}; report != nullptr;) {
    const bool is_own = report->culprit.empty();
    const std::string& next = is_own ? report->role : report->culprit;
    if (next == origin.process) {
      if (is_own) origin.accusation.clear();
      break;
    }
    if (!supervised.contains(next)) break;
    if (!visited.insert(next).second) return {failed};
    origin = {next, report->message};
    report = ReportOf(next);
  }
  return origin;
}

}  // namespace blockmap::launcher
