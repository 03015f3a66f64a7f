#include "runtime/serving/follower.h"

#include <sys/stat.h>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::serving {

// All are asked before any is waited for, so that they load side by side.
absl::Status Follower::AskAll(const wire::ServingRequest& request) {
  absl::Status status;
  std::vector<PserverLink*> asked;
  for (PserverLink& link : links_) {
    const absl::Status sent = link.Send(request);
    if (sent.ok()) asked.push_back(&link);
    status.Update(sent);
  }
  for (PserverLink* link : asked) status.Update(link->Receive({}, /*is_patient=*/true).status());
  return status;
}

absl::Status Follower::TellWhatToKeep() {
  wire::ServingRequest request;
  first_.WithHolds([&](const StepHolds& holds) {
    for (const std::string& id : holds.Kept()) request.mutable_keep()->add_steps(id);
  });
  return AskAll(request);
}

absl::Status Follower::Serve(const std::filesystem::path& path, const Stamp& stamp) {
  const Clock::time_point start = Clock::now();
  ASSIGN_OR_RETURN(const checkpoint::Source source, checkpoint::Source::Open(path));
  wire::ServingRequest order;
  order.mutable_stage()->set_folder(path.filename());
  order.mutable_stage()->set_step(source.manifest.stated_checksum);
  order.mutable_stage()->set_fingerprint(map_.fingerprint);
  RETURN_IF_ERROR(AskAll(order));
  first_.WithHolds([&](StepHolds& holds) {
    holds.Switch({source.manifest.step, source.manifest.stated_checksum});
  });
  served_stamp_ = stamp;
  served_order_ = order;
  served_step_ = source.manifest.step;
  reporter_.Info(absl::StrFormat("serving step %d from %s, which took %.3f s to load", served_step_,
                                 Quote(path.string()),
                                 std::chrono::duration<double>(Clock::now() - start).count()));
  return absl::OkStatus();
}

void Follower::NoteFailure(const std::filesystem::path& path, const Stamp& stamp,
                           const absl::Status& status) {
  Failure& failure = failures_[stamp];
  failure.pause = std::min<Clock::duration>(2 * failure.pause, std::chrono::minutes(5));
  failure.next_try = Clock::now() + failure.pause;
  if (std::exchange(failure.status, status) == status) return;
  reporter_.Warning(
      absl::StrCat(Quote(path.string()), " is not served",
                   served_stamp_ ? absl::StrCat(", and step ", served_step_, " stays") : "", ": ",
                   status.message()));
}

void Follower::NoteObstacle(const absl::Status& status) {
  if (std::exchange(obstacle_, status) != status && !status.ok())
    reporter_.Warning(status.message());
}

absl::Status Follower::ServeNewest() {
  ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> paths,
                   checkpoint::LocateAll(checkpoints_));
  absl::Status newest_failure;
  for (const std::filesystem::path& path : paths) {
    struct stat facts {};
    stat((path / checkpoint::kManifestFile).c_str(), &facts);  // If that fails, so does reading it.
    const Stamp stamp = {path, facts.st_ino, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec};
    if (stamp == served_stamp_) break;
    if (const auto known = failures_.find(stamp);
        known != failures_.end() && Clock::now() < known->second.next_try) {
      continue;
    }
    absl::Status status = Serve(path, stamp);
    if (status.ok() || absl::IsUnavailable(status)) return status;
    NoteFailure(path, stamp, status);
    newest_failure.Update(status);
  }
  std::erase_if(failures_, [&](const auto& each) {
    return std::ranges::find(paths, std::filesystem::path(std::get<0>(each.first))) == paths.end();
  });
  // A pserver that was started again gets its blocks back.
  return served_stamp_ ? AskAll(served_order_) : newest_failure;
}

absl::Status Follower::Poll() {
  // This comes first, so that no pserver loads in vain while another is away.
  absl::Status status = TellWhatToKeep();
  if (status.ok()) status = ServeNewest();
  if (!served_stamp_ && !absl::IsUnavailable(status) && !absl::IsNotFound(status)) return status;
  NoteObstacle(status);
  return absl::OkStatus();
}

}  // namespace blockmap::serving
