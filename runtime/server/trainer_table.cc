#include "runtime/server/trainer_table.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/wire/text.h"

namespace blockmap::server {

TrainerTotals TrainerSlot::totals() const {
  TrainerTotals totals = uncounted;
  totals.wait_seconds = std::chrono::duration<double>(waited).count();
  if (connection != nullptr) {
    totals.bytes_in += connection->received_bytes() + inbox->shared_bytes();
    totals.bytes_out += connection->sent_bytes();
  }
  return totals;
}

TrainerTable::TrainerTable(const Host& host) : host_(host), is_changed_(host.map().trainers) {
  for (int rank = 0; rank < host.map().trainers; ++rank) slots_.push_back({rank});
  counts_[static_cast<int>(Phase::kVacant)] = size();
}

void TrainerTable::NoteChange(const TrainerSlot& slot) {
  if (!is_changed_[slot.rank]) changed_.push_back(slot.rank);
  is_changed_[slot.rank] = true;
}

void TrainerTable::TakeChanges(absl::FunctionRef<void(const TrainerSlot&)> visit) {
  for (const int rank : changed_) {
    is_changed_[rank] = false;
    visit(slots_[rank]);
  }
  changed_.clear();
}

void TrainerTable::SetPhase(TrainerSlot& slot, Phase phase) {
  --counts_[static_cast<int>(slot.phase)];
  ++counts_[static_cast<int>(phase)];
  slot.phase = phase;
  slot.is_paced = false;
  NoteChange(slot);
}

// One that waits for the others has yet to read the result.
bool TrainerTable::MayReturn(const TrainerSlot& slot) const {
  return host_.map().mode == Mode::kAsync &&
         (!slot.is_finished || (slot.phase == Phase::kAwaitsValues && !all_have_finished()));
}

absl::Status TrainerTable::CheckBatches(const std::string& batches) const {
  const auto other = std::ranges::find_if(slots_, [](const TrainerSlot& slot) {
    return (slot.phase != Phase::kVacant || slot.has_ever_joined) && !slot.batches.empty();
  });
  if (batches.empty() || other == slots_.end() || other->batches == batches) {
    return absl::OkStatus();
  }
  return BadInput("it has ", wire::Printable(batches), ", but trainer ", other->rank, " ",
                  wire::Printable(other->batches), "; give every trainer the same");
}

absl::Status TrainerTable::Admit(int rank, Connection& connection, const std::string& batches) {
  RETURN_IF_ERROR(CheckBatches(batches));
  TrainerSlot& slot = slots_[rank];
  Connection* const holder = slot.connection != nullptr ? slot.connection : slot.successor;
  if (holder != nullptr && holder->is_faltering() && (MayReturn(slot) || !slot.has_joined())) {
    host_.node.reporter().Info(
        absl::StrCat("a new process takes the place of ", holder->name(), ", which is silent"));
    host_.node.Drop(*holder);
  }
  if (slot.phase == Phase::kVacant) {
    slot.batches = batches;
    return Reserve(slot, connection);
  }
  if (!slot.is_stepping() || slot.connection != nullptr || slot.successor != nullptr) {
    return BadInput("the job has a trainer ", rank,
                    " already; give each process an index of its own");
  }
  slot.successor = &connection;
  return absl::OkStatus();
}

absl::Status TrainerTable::Reserve(TrainerSlot& slot, Connection& connection) {
  ASSIGN_OR_RETURN(std::shared_ptr<TrainerMemory> memory,
                   TrainerMemory::Create(host_, connection.peer_memory()));
  slot.inbox.emplace(host_, slot.rank, std::move(memory));
  slot.connection = &connection;
  SetPhase(slot, Phase::kReserved);
  return absl::OkStatus();
}

void TrainerTable::Join(Connection& connection, const wire::Join& join) {
  TrainerSlot& slot = slots_[connection.peer()->index];
  if (slot.connection != &connection) return;  // A successor joins once the slot is vacant.
  SetPhase(slot, Phase::kAwaitsValues);
  slot.away_since.reset();
  slot.has_just_stepped = false;
  slot.mark = 0;
  slot.wants_values = !join.wants_no_values();
  slot.round = join.round();
  Reporter& reporter = host_.node.reporter();
  if (std::exchange(slot.has_ever_joined, true)) {
    if (host_.map().mode == Mode::kSync) return;  // The log has the new epoch.
    reporter.Info(absl::StrCat(connection.name(), " is back, after ", Counted(slot.steps, "step")));
  } else if (++joined_ == size()) {
    reporter.Info("every trainer has joined");
    reporter.AllTrainersJoined();
  }
}

TrainerSlot* TrainerTable::OnGone(Connection& connection) {
  TrainerSlot& slot = slots_[connection.peer()->index];
  if (slot.successor == &connection) {
    slot.successor = nullptr;
    return nullptr;
  }
  if (slot.has_joined()) slot.uncounted = slot.totals();
  slot.connection = nullptr;
  slot.dones = 0;
  NoteChange(slot);
  if (!slot.has_joined()) SetPhase(slot, Phase::kVacant);
  if (!slot.has_joined() || slot.phase == Phase::kLeft || host_.node.outcome()) return nullptr;
  if (!MayReturn(slot)) {
    Leave(slot);
    return nullptr;
  }
  if (std::exchange(slot.is_finished, false)) --finished_;
  slot.away_since = host_.node.now();
  if (slot.is_stepping()) return &slot;
  Vacate(slot);
  return nullptr;
}

void TrainerTable::Vacate(TrainerSlot& slot) {
  SetPhase(slot, Phase::kVacant);
  Connection* const successor = slot.successor;
  if (successor == nullptr) return;
  if (const absl::Status status = Reserve(slot, *successor); !status.ok()) {
    const wire::Message message;
    message->mutable_refuse()->set_text(wire::Shortened(status.message()));
    return host_.node.Close(*successor, *message);
  }
  slot.successor = nullptr;
  if (successor->state() == Connection::State::kMember) Join(*successor);
}

void TrainerTable::Finish(TrainerSlot& slot) {
  if (!std::exchange(slot.is_finished, true)) ++finished_;
  NoteChange(slot);
}

void TrainerTable::Leave(TrainerSlot& slot) {
  SetPhase(slot, Phase::kLeft);
  Finish(slot);
}

void TrainerTable::Suspend(std::span<TrainerSlot* const> kept) {
  for (TrainerSlot& slot : slots_) {
    if (slot.has_joined()) slot.uncounted = slot.totals();
    if (slot.phase == Phase::kOpen) host_.trace.End(TrackOfTrainer(slot.rank));
    slot.connection = nullptr;
    slot.dones = slot.mark = 0;
    SetPhase(slot, Phase::kVacant);
  }
  for (TrainerSlot* slot : kept) SetPhase(*slot, Phase::kClosed);
}

void TrainerTable::Reopen() {
  joined_ = size();
  finished_ = 0;
  for (TrainerSlot& slot : slots_) {
    slot.has_ever_joined = true;
    slot.is_finished = false;
    NoteChange(slot);
  }
}

std::vector<int> TrainerTable::NeverJoined() const {
  std::vector<int> ranks;
  if (all_have_joined() || (host_.map().mode == Mode::kAsync && joined_ > 0)) return ranks;
  for (const TrainerSlot& slot : slots_) {
    if (!slot.has_ever_joined) ranks.push_back(slot.rank);
  }
  return ranks;
}

void TrainerTable::GiveUpOnAbsent(bool is_dismissed, bool keeps_checkpoints) {
  const Duration timeout = host_.node.options().connect_timeout;
  std::vector<int> absent;
  for (TrainerSlot& slot : slots_) {
    if (!slot.has_ever_joined && !slot.away_since) {
      slot.away_since.emplace();
      NoteChange(slot);
    }
    if (!slot.is_finished && slot.phase == Phase::kVacant && slot.away_since &&
        (is_dismissed || host_.node.now() - *slot.away_since >= timeout)) {
      absent.push_back(slot.rank);
    }
  }
  if (absent.empty() || std::ssize(absent) + finished_ < size()) return;
  const std::string names = wire::TrainerNames(absent);
  const std::string message = is_dismissed ? names + " exited without finishing"
                                           : absl::StrCat("there has been no sign of ", names,
                                                          " for ", wire::SecondsText(timeout));
  const auto failure = [&](const std::string& text) {
    return Blaming(ProcessId::Trainer(absent.front()), absl::DeadlineExceededError(text));
  };
  if (finished_ == 0) return host_.node.Fail(failure(message));
  // What the others have trained is saved first.
  unfinished_ = failure(absl::StrCat(message, ", so the job lacks the steps that were left there",
                                     keeps_checkpoints ? "; --resume takes them" : ""));
  for (const int rank : absent) Leave(slots_[rank]);
}

}  // namespace blockmap::server
