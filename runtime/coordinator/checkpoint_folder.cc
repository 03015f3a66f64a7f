#include "runtime/coordinator/checkpoint_folder.h"

#include <limits>

#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/amendment.h"
#include "runtime/checkpoint/continued_job.h"
#include "runtime/checkpoint/job_reader.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/job/token.h"

namespace blockmap::coordinator {

absl::StatusOr<std::unique_ptr<CheckpointFolder>> CheckpointFolder::Claim(CheckpointOptions options,
                                                                          const BlockMap& map,
                                                                          FileSystem& disk,
                                                                          Reporter& reporter) {
  auto claimed = std::make_unique<CheckpointFolder>(std::move(options), map, disk, reporter);
  const CheckpointOptions& kept = claimed->options_;
  const int64_t token = RandomToken();
  ASSIGN_OR_RETURN(claimed->folder_,
                   checkpoint::ClaimedFolder::Claim(disk, kept.folder, kept.resume, token));
  claimed->can_save_ = claimed->folder_->can_save();
  if (claimed->can_save().ok()) claimed->job_token_ = token;
  claimed->DescribeFindings();
  for (const checkpoint::Label& label : claimed->folder_->found().checkpoints) {
    claimed->AddSource(wire::Load::OWN_CHECKPOINT, label);
  }
  if (claimed->sources_.empty()) {
    claimed->AddSource(
        kept.continue_from.empty() ? wire::Load::STARTUP_PROGRAM : wire::Load::CONTINUE_FROM, {});
  }
  return claimed;
}

absl::Status CheckpointFolder::ClaimAgain() {
  const int64_t token = RandomToken();
  ASSIGN_OR_RETURN(std::unique_ptr<checkpoint::ClaimedFolder> folder,
                   checkpoint::ClaimedFolder::Claim(disk_, options_.folder, true, token));
  RETURN_IF_ERROR(folder->can_save());
  folder->EndProbe();
  folder->AvoidLeftovers();
  folder_ = std::move(folder);
  job_token_ = token;
  is_claimed_again_ = true;
  return absl::OkStatus();
}

void CheckpointFolder::DescribeFindings() const {
  const std::string name = Quote(options_.folder.string());
  if (!can_save().ok()) {
    reporter_.Notice(name + " cannot be written to, so this job can read and not train");
  } else if (!folder_->can_remove()) {
    reporter_.Warning(absl::StrCat("no file can be removed from ", name,
                                   ", so all checkpoints stay, whatever --keep says"));
  }
  for (const checkpoint::Label& label : folder_->found().unfinished) {
    reporter_.Notice(Quote((options_.folder / label.Text()).string()) +
                     " is left from an unfinished save or removal, and is passed over");
  }
  if (options_.resume && options_.continue_from.empty() && folder_->found().checkpoints.empty()) {
    reporter_.Notice(absl::StrCat("there is no checkpoint in ", name, " yet; starting afresh"));
  }
}

void CheckpointFolder::AddSource(wire::Load::Source source, checkpoint::Label label) {
  wire::Load& load = sources_.emplace_back();
  load.set_source(source);
  load.set_step(label.step);
  load.set_revision(label.revision);
  load.set_job_token(job_token_);
}

absl::StatusOr<LoadedJob> CheckpointFolder::Load(const wire::Load& source) {
  if (source.source() == wire::Load::STARTUP_PROGRAM) {
    return LoadedJob{.job = {.trainers = std::vector<checkpoint::TrainerRecord>(map_.trainers)}};
  }
  const bool is_new_data = source.source() == wire::Load::CONTINUE_FROM;
  std::filesystem::path path = options_.folder / LabelOf(source).Text();
  if (is_new_data) {
    ASSIGN_OR_RETURN(path, checkpoint::Locate(options_.continue_from));
  }
  passed_over_.clear();
  for (const wire::Load& each : sources_) {
    if (LabelOf(source) < LabelOf(each)) passed_over_.push_back(LabelOf(each));
  }
  absl::StatusOr<LoadedJob> loaded = LoadFrom(path, is_new_data);
  RETURN_IF_ERROR(checkpoint::NamingCheckpoint(path, loaded.status()));
  return loaded;
}

absl::StatusOr<LoadedJob> CheckpointFolder::LoadFrom(const std::filesystem::path& path,
                                                     bool is_new_data) const {
  ASSIGN_OR_RETURN(const checkpoint::Manifest manifest, checkpoint::ReadManifest(path));
  LoadedJob loaded = {
      checkpoint::IdentityOf(manifest, is_new_data ? options_.model_changes : ModelChanges())};
  const checkpoint::JobReading reading = {map_.trainers, true, is_new_data};
  ASSIGN_OR_RETURN(loaded.job, checkpoint::ReadJob(path, manifest, reading));
  if (!is_new_data) return loaded;
  const ModelChanges& changes = options_.model_changes;
  ASSIGN_OR_RETURN(loaded.continuation, checkpoint::MatchModel(manifest, map_, changes));
  if (loaded.continuation.is_same_model) return loaded;
  RETURN_IF_ERROR(
      checkpoint::CarryStatesOver(path, manifest, map_, changes, loaded.continuation, loaded.job));
  return loaded;
}

void CheckpointFolder::EndStart(bool is_refused) {
  is_refused ? folder_->Release() : folder_->EndProbe();
}

void CheckpointFolder::BeginSave(checkpoint::Label label) {
  if (can_save().ok()) WarnIfUntidy(folder_->BeginSave(label));
}

absl::StatusOr<std::filesystem::path> CheckpointFolder::Settle(checkpoint::Label label,
                                                               const absl::Status& shards,
                                                               const checkpoint::JobRecord& job,
                                                               bool prunes) {
  const int64_t keep = prunes ? options_.keep : std::numeric_limits<int64_t>::max();
  const std::filesystem::path path = options_.folder / label.Text();
  absl::Status status = shards;
  if (status.ok()) SetPassedOverAside(label);
  if (status.ok()) status = checkpoint::Commit(disk_, path, job_token_, map_, job);
  WarnIfUntidy(status.ok() ? folder_->KeepSaved(label, keep) : folder_->DiscardFailed(label));
  RETURN_IF_ERROR(status);
  return path;
}

void CheckpointFolder::Amend(const std::filesystem::path& checkpoint,
                             std::span<const TensorFile> states) const {
  const absl::Status status = checkpoint::WriteAmendment(disk_, checkpoint, states);
  if (!status.ok()) reporter_.Warning(status.message());
}

// They would count as newer than all that follows, and push whole ones out.
void CheckpointFolder::SetPassedOverAside(checkpoint::Label saved) {
  // The coordinator that resumed the job may have been lost before its first save.
  if (std::exchange(is_claimed_again_, false) && passed_over_.empty()) {
    passed_over_ = checkpoint::List(options_.folder).value_or(passed_over_);
    std::erase_if(passed_over_,
                  [&](const checkpoint::Label& each) { return each.step <= saved.step; });
  }
  for (const checkpoint::Label& label : std::exchange(passed_over_, {})) {
    const absl::Status status = folder_->SetDamagedAside(label);
    reporter_.Notice(absl::StrCat("the damaged checkpoint ",
                                  Quote((options_.folder / label.Text()).string()),
                                  status.ok() ? " is set aside" : " stays: ", status.message()));
  }
}

void CheckpointFolder::WarnIfUntidy(const absl::Status& status) const {
  if (!status.ok()) reporter_.Warning(absl::StrCat("old files stay: ", status.message()));
}

}  // namespace blockmap::coordinator
