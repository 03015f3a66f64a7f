#include "runtime/coordinator/collectives.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "runtime/wire/text.h"

namespace blockmap::coordinator {
namespace {

// A NaN stays, whichever trainer has it.
double Reduce(wire::AllReduce::Operation operation, double x, double y) {
  if (operation == wire::AllReduce::SUM || std::isnan(x) || std::isnan(y)) return x + y;
  return operation == wire::AllReduce::MIN ? std::min(x, y) : std::max(x, y);
}

}  // namespace

bool Collectives::AnswerAgain(const Trainer& trainer, const Envelope& envelope) const {
  const wire::AllReduce& call = envelope.message.all_reduce();
  const bool is_for_step = call.step() != 0;
  const int64_t earlier = call.earlier();
  const bool is_known =
      is_for_step ? call.step() == most_summed_.summed_step() && earlier < most_summed_.sums_size()
                  : earlier < most_reduced_.reductions();
  if (!is_known || earlier < 0) return false;
  const wire::Message message;
  wire::AllReduceResult& result = *message->mutable_all_reduce_result();
  result.set_is_complete(true);
  result.set_is_for_step(is_for_step);
  *result.mutable_values() = is_for_step ? most_summed_.sums(static_cast<int>(earlier)).values()
                                         : most_reduced_.last_reduction().values();
  trainer.connection->Send(*message, envelope.request);
  return true;
}

absl::Status Collectives::OnAllReduce(const Trainer& trainer, const Envelope& envelope) {
  const wire::AllReduce& call = envelope.message.all_reduce();
  if (IsWaiting(trainer.rank) || !wire::AllReduce::Operation_IsValid(call.operation()) ||
      call.values_size() > wire::kMaxReducedValues || (call.step() != 0 && mode_ != Mode::kSync)) {
    return wire::Unexpected(envelope.message);
  }
  if (AnswerAgain(trainer, envelope)) return absl::OkStatus();
  (call.step() == 0 ? calls_ : step_calls_)[trainer.rank] = {
      envelope.request,
      call.operation(),
      wire::Printable(call.purpose()),
      {call.values().begin(), call.values().end()},
      call.step()};
  return absl::OkStatus();
}

absl::Status Collectives::OnBroadcast(const Trainer& sender, const Envelope& envelope) const {
  if (mode_ != Mode::kSync ||
      !std::ranges::all_of(members_.trainers(), &Trainer::has_ever_joined)) {
    return wire::Unexpected(envelope.message);
  }
  for (const Trainer& trainer : members_.trainers()) {
    if (trainer.rank == sender.rank || trainer.connection == nullptr) continue;
    if (trainer.status.is_finished() && !envelope.message.broadcast().is_for_finished()) continue;
    trainer.connection->Send(envelope.message, 0, wire::PayloadOf(envelope.attachment));
  }
  return absl::OkStatus();
}

bool Collectives::can_all_answer_a_save() const {
  return std::ranges::none_of(calls_,
                              [&](const auto& each) { return schedule_.IsPostponing(each.first); });
}

bool Collectives::IsBlocked(const Trainer& trainer) const {
  const wire::TrainerStatus::Phase phase = trainer.status.phase();
  if (mode_ == Mode::kSync) return phase == wire::TrainerStatus::STEPPING;
  return phase == wire::TrainerStatus::PACED || phase == wire::TrainerStatus::AWAITS_WRITE ||
         (notices_ != nullptr && notices_->IsAwaitingSave(trainer.rank));
}

void Collectives::AdvanceStepCalls() {
  // Those in other collectives have no more batches, and will sit this step out.
  SendBack(0, [](const Trainer& /*trainer*/) { return true; });
  const int64_t step = step_calls_.begin()->second.step;
  const auto has_its_part = [&](const Trainer& trainer) {
    const wire::TrainerStatus& status = trainer.status;
    return step_calls_.contains(trainer.rank) || status.is_finished() ||
           (status.has_no_samples() && status.steps() + 1 == step);
  };
  if (!std::ranges::all_of(members_.trainers(), has_its_part)) return;
  const absl::StatusOr<std::vector<double>> values = Combine(step_calls_);
  if (!values.ok()) return node_.Fail(values.status());
  const wire::Message message;
  wire::AllReduceResult& result = *message->mutable_all_reduce_result();
  result.set_is_complete(true);
  result.set_is_for_step(true);
  result.mutable_values()->Add(values->begin(), values->end());
  for (const auto& [rank, call] : std::exchange(step_calls_, {})) {
    members_.trainers()[rank].connection->Send(*message, call.request);
  }
}

void Collectives::Advance() {
  if (!step_calls_.empty()) return AdvanceStepCalls();
  if (calls_.empty()) return;
  const auto is_awaited = [&](const Trainer& trainer) {
    return !trainer.status.is_finished() && !trainer.status.is_away() && !IsWaiting(trainer.rank);
  };
  if (std::ranges::none_of(members_.trainers(), is_awaited)) return End();
  UnblockSave();
  if (std::ranges::none_of(members_.trainers(), [&](const Trainer& t) { return IsBlocked(t); })) {
    return;
  }
  const int64_t slowest = schedule_.SlowestSteps();
  SendBack(0, [&](const Trainer& trainer) {
    return mode_ == Mode::kSync || trainer.status.steps() <= slowest;
  });
}

// Keeps a save and an AllReduce from waiting for each other.
void Collectives::UnblockSave() {
  if (!schedule_.is_pending()) return;
  bool is_step_held = false;
  bool is_write_held = false;
  for (const Trainer& trainer : members_.trainers()) {
    if (!schedule_.IsAwaitedBy(trainer)) continue;
    const wire::TrainerStatus::Phase phase = trainer.status.phase();
    is_step_held |= phase == wire::TrainerStatus::STEPPING && mode_ == Mode::kAsync;
    is_write_held |= phase == wire::TrainerStatus::AWAITS_WRITE;
  }
  const auto owes_mark = [&](const Trainer& trainer) { return !schedule_.IsAwaitedBy(trainer); };
  for (const auto& each : calls_) {
    if (!owes_mark(members_.trainers()[each.first])) continue;
    if (is_write_held || (is_step_held && schedule_.IsPostponing(each.first))) {
      return schedule_.Cancel();
    }
  }
  // Each answers the save before the step without samples that it is told to take.
  if (is_step_held) SendBack(schedule_.announced(), owes_mark);
}

void Collectives::SendBack(int64_t save, absl::FunctionRef<bool(const Trainer&)> is_chosen) {
  const wire::Message message;
  message->mutable_all_reduce_result()->set_save(save);
  std::erase_if(calls_, [&](const auto& each) {
    const Trainer& trainer = members_.trainers()[each.first];
    if (!is_chosen(trainer)) return false;
    trainer.connection->Send(*message, each.second.request);
    return true;
  });
}

std::string Collectives::Describe(int rank, const Call& call) {
  constexpr std::array kNames = {"sum", "min", "max"};
  std::string text = absl::StrCat("trainer ", rank, " is in ", call.purpose);
  if (call.values.empty()) return text;
  return absl::StrCat(text, ", for the ", kNames.at(call.operation), " of ",
                      Counted(std::ssize(call.values), "value"));
}

absl::StatusOr<std::vector<double>> Collectives::Combine(const Calls& calls) {
  const auto& [first_rank, first] = *calls.begin();
  std::vector<double> result = first.values;
  for (const auto& [rank, call] : calls) {
    if (rank == first_rank) continue;
    if (call.purpose != first.purpose || call.operation != first.operation ||
        call.values.size() != first.values.size()) {
      return absl::AbortedError(absl::StrCat(Describe(first_rank, first), ", but ",
                                             Describe(rank, call),
                                             "; all must make these calls in the same order"));
    }
    for (size_t i = 0; i < result.size(); ++i) {
      result[i] = Reduce(call.operation, result[i], call.values[i]);
    }
  }
  return result;
}

// All trainers are between steps and hear of the save together, so it can hold just this moment.
bool Collectives::AnnounceSave() {
  if (saves_ == nullptr) return true;
  if (schedule_.is_pending() && schedule_.all_have_marked()) return !schedule_.is_wanted();
  if (schedule_.is_pending()) schedule_.Cancel();
  if (saves_->may_announce()) schedule_.AnnounceToAll();
  return true;
}

void Collectives::End() {
  const absl::StatusOr<std::vector<double>> values = Combine(calls_);
  if (!values.ok()) return node_.Fail(values.status());
  if (!AnnounceSave()) return;
  const wire::Message message;
  wire::AllReduceResult& result = *message->mutable_all_reduce_result();
  result.set_is_complete(true);
  result.mutable_values()->Add(values->begin(), values->end());
  for (const auto& [rank, call] : std::exchange(calls_, {})) {
    const Trainer& trainer = members_.trainers()[rank];
    result.set_save(schedule_.SaveToTell(trainer));
    trainer.connection->Send(*message, call.request);
  }
  last_end_ = node_.now();
}

}  // namespace blockmap::coordinator
