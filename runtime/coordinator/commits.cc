#include "runtime/coordinator/commits.h"

#include <algorithm>

#include "runtime/job/options.h"

namespace blockmap::coordinator {

Commits::Commits(const BlockMap& map, const Members& members, const SaveSchedule& schedule)
    : members_(members),
      schedule_(schedule),
      is_async_(map.mode == Mode::kAsync),
      takes_steps_(PserversThatTakeSteps(map)),
      voters_(std::min(static_cast<int>(std::ranges::count(takes_steps_, true)),
                       members.roster().count())),
      has_prepared_(map.pservers.size()),
      votes_(is_async_ ? map.trainers : 0, {std::vector<int64_t>(map.pservers.size())}) {}

absl::Status Commits::OnVote(int server, const wire::Control& message) {
  const wire::AsyncStep& step = message.has_prepared() ? message.prepared() : message.withdraw();
  if (!is_async_ || !takes_steps_[server] || !members_.IsRank(step.rank()) || step.step() <= 0) {
    return wire::Unexpected(message);
  }
  Votes& votes = votes_[step.rank()];
  if (message.has_prepared()) {
    if (std::exchange(votes.steps[server], step.step()) != 0) return wire::Unexpected(message);
    if (++votes.count == voters_) unanimous_.push_back(step.rank());
    return absl::OkStatus();
  }
  // If the step is committed already, that server hears so first and passes over this answer.
  if (std::exchange(votes.steps[server], 0) != 0) --votes.count;
  std::erase(unanimous_, step.rank());
  const wire::Message answer;
  *answer->mutable_discard() = step;
  members_.TellServer(server, *answer);
  return absl::OkStatus();
}

absl::Status Commits::OnStepPrepared(int server, const wire::Control& message) {
  if (is_async_ || !takes_steps_[server] || has_prepared_[server]) return wire::Unexpected(message);
  has_prepared_[server] = true;
  if (++prepared_ < voters_) return absl::OkStatus();
  prepared_ = 0;
  const wire::Message commit;
  commit->mutable_step_committed();
  for (int each = 0; each < members_.server_count(); ++each) {
    if (has_prepared_[each]) members_.TellServer(each, *commit);
    has_prepared_[each] = false;
  }
  return absl::OkStatus();
}

void Commits::Commit(int rank) {
  Votes& votes = votes_[rank];
  const wire::Message message;
  message->mutable_commit()->set_rank(rank);
  message->mutable_commit()->set_step(votes.steps[0]);
  for (int server = 0; server < members_.server_count(); ++server) {
    if (std::exchange(votes.steps[server], 0) != 0) members_.TellServer(server, *message);
  }
  votes.count = 0;
}

void Commits::Advance() {
  std::erase_if(unanimous_, [&](int rank) {
    // Servers would put it off, and with it the steps behind it, which the save waits for.
    if (schedule_.IsAwaitedBy(members_.trainers()[rank])) return false;
    Commit(rank);
    return true;
  });
}

}  // namespace blockmap::coordinator
