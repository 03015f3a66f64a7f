#include "runtime/coordinator/startup.h"

#include "base/text.h"

namespace blockmap::coordinator {

void Startup::OnServerJoined(int index) const {
  if (state_ != State::kLoading) return;
  const wire::Message message;
  *message->mutable_load() = source();
  members_.TellServer(index, *message);
}

void Startup::TrySource() {
  state_ = State::kLoading;
  acks_.Open(members_.roster());
  identities_.clear();
  own_part_.reset();
  for (int index = 0; index < members_.server_count(); ++index) OnServerJoined(index);
  background_.Run([this, &source = source()] {
    background_.Post(
        [this, loaded = Catching([&] { return folder_.Load(source); })] { own_part_ = loaded; });
  });
}

absl::Status Startup::OnLoaded(int server, const wire::Control& message) {
  if (!acks_.Awaits(server)) return wire::Unexpected(message);
  acks_.Add(server, wire::Decode(message.loaded().result()));
  identities_.insert(message.loaded().checksum());
  return absl::OkStatus();
}

// The folder is left as it was found before anyone hears, since a launcher then ends the job.
void Startup::Refuse(const absl::Status& reason) {
  background_.Run([this, reason] {
    folder_.EndStart(/*is_refused=*/true);
    background_.Post([this, reason] { node_.Fail(reason); });
  });
}

void Startup::DescribeSource() const {
  const CheckpointOptions& options = folder_.options();
  if (source().source() == wire::Load::OWN_CHECKPOINT) {
    node_.reporter().Notice("resuming from the checkpoint " +
                            Quote((options.folder / LabelOf(source()).Text()).string()));
  } else if (source().source() == wire::Load::CONTINUE_FROM) {
    node_.reporter().Notice("continuing on new data from the checkpoint in " +
                            Quote(options.continue_from.string()));
    const checkpoint::Continuation& continuation = (*own_part_)->continuation;
    for (const std::string& line : continuation.kept) node_.reporter().Info(line);
    for (const std::string& line : continuation.changed) node_.reporter().Notice(line);
  }
}

std::optional<Startup::Result> Startup::Advance() {
  if (state_ == State::kUnbegun) TrySource();
  if (state_ != State::kLoading || !acks_.is_complete() || !own_part_) return std::nullopt;
  state_ = State::kOver;
  absl::Status failure = acks_.failure();
  failure.Update(own_part_->status());
  const bool is_own_checkpoint = source().source() == wire::Load::OWN_CHECKPOINT;
  if (absl::IsDataLoss(failure) && is_own_checkpoint) {
    node_.reporter().Warning(failure.message());
    if (++attempt_ < folder_.sources().size()) {
      TrySource();
    } else {
      Refuse(BadInput("no checkpoint in ", Quote(folder_.options().folder.string()),
                      " is whole: ", failure.message()));
    }
    return std::nullopt;
  }
  if (failure.ok() && identities_ != std::set{(*own_part_)->identity}) {
    failure = BadInput(
        "the pservers have read different checkpoints; give them the same folder, --rename and "
        "--leave-out");
  }
  if (!failure.ok()) {
    Refuse(absl::IsDataLoss(failure) ? BadInput(failure.message()) : failure);
    return std::nullopt;
  }
  DescribeSource();
  background_.Run([this] { folder_.EndStart(/*is_refused=*/false); });
  return Result{std::move((*own_part_)->job), is_own_checkpoint};
}

}  // namespace blockmap::coordinator
