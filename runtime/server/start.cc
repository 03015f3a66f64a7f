// How pservers that keep checkpoints agree on their first values. Pserver 0 names an origin, each
// loads its own ranges, and none serves a value until all have. If one finds damage, all try the
// next. Each also proves that it can save in pserver 0's folder.
#include "base/status.h"
#include "base/text.h"
#include "runtime/server/pserver_machine.h"

namespace blockmap::server {

using protocol::Kind;

const Origin& PserverMachine::origin() const { return store_->origins()[start_.attempt]; }

void PserverMachine::AskToLoad(Peer& pserver) {
  To(pserver).Add({.kind = Kind::kLoad,
                   .index = origin().kind,
                   .step = origin().label.step,
                   .offset = origin().label.revision,
                   .size = origin().job_token});
}

void PserverMachine::Start() {
  if (store_ != nullptr && index_ == 0) TryOrigin();
}

void PserverMachine::TryOrigin() {
  start_.has_begun = true;
  start_.round.Open(std::ssize(map_.pservers));
  start_.identities.clear();
  for (const auto& each : pservers_) {
    if (each.second->standing == Peer::Standing::kMember) AskToLoad(*each.second);
  }
  Load(origin());
}

void PserverMachine::Load(const Origin& origin) {
  start_.is_loading = true;
  start_.loaded.reset();
  start_.kind = origin.kind;
  errands_->Run([this, origin] {
    errands_->Report([this, loaded = Catching([&] { return store_->Load(origin); })] {
      if (outcome()) return;
      start_.is_loading = false;
      if (loaded.ok()) start_.loaded = *loaded;
      const int64_t identity = loaded.ok() ? loaded->identity : 0;
      if (index_ == 0) return NoteLoaded(0, loaded.status(), identity);
      SendResult({.kind = Kind::kLoaded, .size = identity}, loaded.status());
    });
  });
}

void PserverMachine::NoteLoaded(int pserver, const absl::Status& status, int64_t identity) {
  start_.identities.insert(identity);
  if (!start_.round.Add(pserver, status)) return;
  const absl::Status failure = start_.round.failure();
  // The folder is left as it was found before anyone hears, since a launcher then ends the job.
  const auto refuse = [this](const absl::Status& reason) {
    errands_->Run([this, reason] {
      store_->EndStart(/*is_refused=*/true);
      errands_->Report([this, reason] {
        if (!outcome()) Fail(reason);
      });
    });
  };
  const std::string folder = Quote(store_->options().folder.string());
  if (absl::IsDataLoss(failure) && origin().kind == Origin::kOwnCheckpoint) {
    log_(absl::StrCat("warning: ", failure.message()));
    if (++start_.attempt < store_->origins().size()) return TryOrigin();
    return refuse(BadInput("no checkpoint in ", folder, " is whole: ", failure.message()));
  }
  if (!failure.ok())
    return refuse(absl::IsDataLoss(failure) ? BadInput(failure.message()) : failure);
  if (start_.identities.size() > 1) {
    return refuse(
        BadInput("the pservers have read different checkpoints; give them the same folder"));
  }
  if (origin().kind == Origin::kOwnCheckpoint) {
    log_("resuming from the checkpoint " +
         Quote((store_->options().folder / origin().label.Text()).string()));
  } else if (origin().kind == Origin::kContinued) {
    log_("continuing on new data from the checkpoint in " +
         Quote(store_->options().continue_from.string()));
  }
  errands_->Run([this] { store_->EndStart(/*is_refused=*/false); });
  for (const auto& each : pservers_) To(*each.second).Add({Kind::kGo});
  Go();
}

void PserverMachine::Go() {
  if (const absl::Status status = shard_.MoveToDevice(); !status.ok()) return FailByItself(status);
  const checkpoint::JobRecord job = std::exchange(start_.loaded, {})->job;
  steps_ = start_.step = job.step;
  for (Seat& seat : seats_) {
    const checkpoint::TrainerRecord& trainer = job.trainers[seat.contribution().rank];
    seat.steps = trainer.steps;
    seat.kept = trainer.state;
    seat.position = trainer.position;
  }
  saves_.frozen = job.frozen;
  if (start_.kind == Origin::kOwnCheckpoint) saves_.saved_step = steps_;
  start_.is_done = may_advance_ = true;
  waiting_since_ = last_step_end_ = now();
}

absl::Status PserverMachine::OnStartRecord(Peer& peer, const Header& header,
                                           protocol::Bytes payload) {
  if (start_.is_done) return Unexpected(header);
  if (header.kind == Kind::kLoaded && index_ == 0 && start_.round.Awaits(peer.index)) {
    NoteLoaded(peer.index, ResultIn(header, payload), header.size);
  } else if (header.kind == Kind::kLoad && index_ != 0 && !start_.is_loading && header.index >= 0 &&
             header.index <= Origin::kContinued) {
    Load({static_cast<Origin::Kind>(header.index), {header.step, header.offset}, header.size});
  } else if (header.kind == Kind::kGo && index_ != 0 && start_.loaded) {
    Go();
  } else {
    return Unexpected(header);
  }
  return absl::OkStatus();
}

}  // namespace blockmap::server
