#include "launcher/resize/service.h"

#include "base/status.h"
#include "base/text.h"
#include "plan/endpoints.h"

namespace blockmap::launcher {

ResizeService::ResizeService(const LauncherMailbox& mailbox, PserverPool& pool)
    : mailbox_(mailbox), pool_(pool) {
  Decline();
}

ResizeService::~ResizeService() { Decline(); }

void ResizeService::Decline() {
  if (const std::optional<LauncherRequest> newer = mailbox_.Take()) request_ = newer;
  if (request_) mailbox_.Answer(*request_, absl::AbortedError("the job has ended meanwhile"));
  request_.reset();
}

void ResizeService::Advance(const JobEpoch& epoch) {
  std::optional<LauncherAnswer> answer;
  if (const std::optional<LauncherRequest> newer = mailbox_.Take()) {
    request_ = newer;
    if (request_->kind == LauncherRequest::Kind::kStart) {
      if (const absl::Status status = StartMissing(epoch); !status.ok()) answer = status;
    }
  }
  if (!request_) return;
  if (!answer) answer = FindAnswer(epoch);
  if (!answer) return;
  mailbox_.Answer(*request_, *answer);
  request_.reset();
}

absl::Status ResizeService::StartMissing(const JobEpoch& epoch) {
  if (request_->number < 1 || request_->number > kMaxPservers) {
    return BadInput("a job has 1 to ", kMaxPservers, " pservers");
  }
  endpoints_ = epoch.map.pservers;
  awaited_.clear();
  for (int index = 0; index < request_->number; ++index) {
    if (index < std::ssize(epoch.is_present) && epoch.is_present[index]) continue;
    if (index == std::ssize(endpoints_)) endpoints_.emplace_back();
    awaited_.push_back(index);
    const PserverPool::Pserver known = pool_.Find(index);
    if (known.is_alive || endpoints_[index].empty()) endpoints_[index] = known.endpoint;
    if (!known.is_alive) RETURN_IF_ERROR(pool_.StartJoining(index, endpoints_));
  }
  endpoints_.resize(request_->number);
  return absl::OkStatus();
}

std::optional<LauncherAnswer> ResizeService::FindAnswer(const JobEpoch& epoch) {
  if (request_->kind == LauncherRequest::Kind::kSettle) {
    // Before that epoch is known here, a pserver that it has taken in looks like a spare one.
    if (epoch.number < request_->number || !pool_.DismissSurplus()) return std::nullopt;
    return epoch.map.pservers;
  }
  for (const int index : awaited_) {
    const PserverPool::Pserver pserver = pool_.Find(index);
    if (!pserver.is_alive) {
      return absl::AbortedError(absl::StrCat("the new pserver ", index, " has ended; its log is ",
                                             Quote(pserver.log.string())));
    }
    if (!pserver.is_listening) return std::nullopt;
  }
  return endpoints_;
}

}  // namespace blockmap::launcher
