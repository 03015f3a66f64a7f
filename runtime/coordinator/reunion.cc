#include "runtime/coordinator/reunion.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::coordinator {

absl::Status Reunion::OnHandover(int rank, const wire::Control& message) {
  if (has_handed_over_[rank]) return wire::Unexpected(message);
  has_handed_over_[rank] = true;
  handovers_[rank] = message.handover();
  ++handed_over_;
  return absl::OkStatus();
}

const wire::Handover& Reunion::MostReduced() const {
  return *std::ranges::max_element(handovers_, {}, &wire::Handover::reductions);
}

const wire::Handover& Reunion::MostSummed() const {
  return *std::ranges::max_element(handovers_, {}, [](const wire::Handover& each) {
    return std::pair(each.sums().empty() ? 0 : each.summed_step(), each.sums_size());
  });
}

// Pservers that were left out alive could form an epoch of their own, with the trainers that were
// replaced here and new ones for the rest. Only one side can have most of the earlier processes.
// One that is torn may have been counted on the other side already.
absl::Status Reunion::CheckHasNoRival() const {
  const auto is_kept = [](const wire::Handover& each) { return !each.is_new() && !each.is_torn(); };
  const int64_t twice_kept = 2 * std::ranges::count_if(handovers_, is_kept);
  const bool may_have_rival =
      epoch_.drops_living() || std::ranges::any_of(handovers_, &wire::Handover::is_torn);
  if (!may_have_rival || twice_kept > std::ssize(handovers_) ||
      (twice_kept == std::ssize(handovers_) && is_kept(handovers_[0]))) {
    return absl::OkStatus();
  }
  return RestartIsNeeded(
      "a pserver does not answer and half of the trainers are new or were cut off, so the job "
      "may be going on elsewhere too");
}

absl::StatusOr<const ResumePoints::Point*> Reunion::FindPoint(int rank) const {
  const int64_t steps = epoch_.trainer_steps(rank);
  const ResumePoints::Point* const point = records_.points[rank].Find(steps);
  const std::string start = absl::StrCat("trainer ", rank, " cannot be replaced alone, since ");
  if (point == nullptr) {
    return RestartIsNeeded(
        absl::StrCat(start, "there is no resume point of it after ", Counted(steps, "step"),
                     "; it had left none, as some scripts cannot between an update and the next "
                     "forward pass, or the pserver that kept it was lost too"));
  }
  if (point->where.reductions() >= MostReduced().reductions()) return point;
  return RestartIsNeeded(start + "it has combined values with the others after its last state");
}

absl::StatusOr<wire::Epoch> Reunion::Conclude() {
  RETURN_IF_ERROR(CheckHasNoRival());
  std::vector<int> replaced;
  std::vector<const ResumePoints::Point*> points(handovers_.size());
  for (int rank = 0; rank < std::ssize(handovers_); ++rank) {
    if (!handovers_[rank].is_new()) continue;
    ASSIGN_OR_RETURN(points[rank], FindPoint(rank));
    replaced.push_back(rank);
  }
  wire::Epoch epoch = epoch_;
  if (!replaced.empty()) {
    epoch.set_reason(absl::StrCat(epoch.reason(), epoch.reason().empty() ? "" : ", and ",
                                  replaced.size() == 1 ? "trainer " : "trainers ",
                                  IndexRanges(replaced), replaced.size() == 1 ? " was" : " were",
                                  " replaced"));
  }
  if (epoch.reason().empty()) epoch.set_reason("the connections were made again");
  for (const Trainer& trainer : members_.trainers()) {
    const ResumePoints::Point* const point = points[trainer.rank];
    members_.SetSteps(trainer.rank, epoch.trainer_steps(trainer.rank));
    members_.SetLacks(trainer.rank, point != nullptr, point != nullptr && point->state == nullptr);
    const wire::Message message;
    *message->mutable_in_force() = epoch;
    trainer.connection->Send(*message);
    if (point != nullptr) {
      *message->mutable_state()->mutable_point() = point->where;
      trainer.connection->Send(*message, 0, wire::PayloadOf(point->state));
    }
    for (const connection::RecentBroadcasts::Kept& kept : records_.broadcasts.all()) {
      const bool has_finished = handovers_[trainer.rank].is_finished();
      if (kept.broadcast.sender() == trainer.rank ||
          (has_finished && !kept.broadcast.is_for_finished())) {
        continue;
      }
      *message->mutable_broadcast() = kept.broadcast;
      trainer.connection->Send(*message, 0, kept.tensors);
    }
  }
  return epoch;
}

}  // namespace blockmap::coordinator
