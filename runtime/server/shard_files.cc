#include "runtime/server/shard_files.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "base/exists.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/job_reader.h"
#include "runtime/checkpoint/probe.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/memory/usage.h"
#include "runtime/server/holding_shares.h"
#include "runtime/server/table_store.h"

namespace blockmap::server {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;
using update::Holding;

// What a pserver takes beside the plan's estimate.
constexpr int64_t kProcessBytes = int64_t{64} << 20;

int CountOnSameHost(const BlockMap& map, int index) {
  const auto host = [](const std::string& endpoint) {
    return endpoint.substr(0, endpoint.rfind(':'));
  };
  return static_cast<int>(std::ranges::count(map.pservers, host(map.pservers[index]), host));
}

}  // namespace

absl::Status ShardFiles::CheckCancelled() const {
  return is_cancelled_ ? absl::CancelledError("the job has ended") : absl::OkStatus();
}

absl::StatusOr<LoadedShard> ShardFiles::Load(const wire::Load& order) {
  // The coordinator has begun the probe from pserver 0's process, which proves as much for that.
  if (std::exchange(job_token_, order.job_token()) != order.job_token() && settings_.index != 0) {
    RETURN_IF_ERROR(
        checkpoint::AnswerProbe(disk_, options().folder, {job_token_, settings_.index}));
  }
  if (order.source() == wire::Load::STARTUP_PROGRAM) {
    if (!options().continue_from.empty()) {
      return BadInput("it has --continue-from, and pserver 0 none");
    }
    RETURN_IF_ERROR(settings_.initialize());
    return LoadedShard{
        .job = {.trainers = std::vector<checkpoint::TrainerRecord>(shard_.map().trainers)}};
  }
  const bool is_new_data = order.source() == wire::Load::CONTINUE_FROM;
  fs::path path = options().folder / checkpoint::Label{order.step(), order.revision()}.Text();
  if (is_new_data) {
    if (options().continue_from.empty()) return BadInput("it lacks pserver 0's --continue-from");
    ASSIGN_OR_RETURN(path, checkpoint::Locate(options().continue_from));
  }
  absl::StatusOr<LoadedShard> loaded = LoadFrom(path, is_new_data);
  RETURN_IF_ERROR(checkpoint::NamingCheckpoint(path, loaded.status()));
  return loaded;
}

absl::StatusOr<LoadedShard> ShardFiles::LoadFrom(const fs::path& path, bool is_new_data) {
  checkpoint::Source source = {path};
  ASSIGN_OR_RETURN(source.manifest, checkpoint::ReadManifest(path));
  const Manifest& manifest = source.manifest;
  if (!is_new_data) {
    RETURN_IF_ERROR(checkpoint::CheckSameModel(manifest, shard_.map()));
    RETURN_IF_ERROR(CheckSameSeed(manifest, shard_.seed()));
  }
  const ModelChanges changes = is_new_data ? options().model_changes : ModelChanges();
  ASSIGN_OR_RETURN(const checkpoint::Continuation continuation,
                   checkpoint::MatchModel(manifest, shard_.map(), changes));
  LoadedShard loaded = {.identity = checkpoint::IdentityOf(manifest, changes),
                        .is_of_changed_model = !continuation.is_same_model};
  const checkpoint::JobReading reading = {shard_.map().trainers, false, is_new_data};
  ASSIGN_OR_RETURN(loaded.job, checkpoint::ReadJob(path, manifest, reading));
  if (loaded.is_of_changed_model) RETURN_IF_ERROR(settings_.initialize());
  RETURN_IF_ERROR(LoadValues(source, continuation));
  chains_.Restart(chains_.FindLargeBlocks());
  for (update::HashedBlock* block : shard_.hashed_blocks()) {
    RETURN_IF_ERROR(
        LoadTable(source, continuation, !is_new_data, *block, [&] { return CheckCancelled(); }));
  }
  // Another job's checkpoint may be on another disk, and is not this one's to link to.
  if (!is_new_data) chains_.SetLoadedParent(source);
  return loaded;
}

absl::Status ShardFiles::LoadValues(const checkpoint::Source& source,
                                    const checkpoint::Continuation& continuation) {
  std::vector<Holding> holdings;
  std::vector<const checkpoint::SavedTensor*> tensors;
  for (Holding holding : shard_.Holdings()) {
    const Persistable& wanted = *holding.persistable;
    const auto origin = continuation.origins.find(wanted.name);
    const bool has_origin = origin != continuation.origins.end();
    if (!has_origin && !continuation.is_same_model) continue;
    const auto& all = source.manifest.tensors;
    const auto saved = has_origin ? all.find(origin->second.name) : all.end();
    const int64_t saved_bytes =
        saved == all.end()
            ? 0
            : saved->second.bytes() - holding.offset_elements * holding.element_bytes;
    if (saved == all.end() || DataTypeName(saved->second.dtype) != wanted.dtype ||
        (continuation.is_same_model && saved_bytes < std::ssize(holding.values))) {
      return BadInput("it lacks ", Quote(wanted.name), " as this plan has it");
    }
    holding.values =
        holding.values.first(std::clamp<int64_t>(saved_bytes, 0, std::ssize(holding.values)));
    holdings.push_back(holding);
    tensors.push_back(&saved->second);
  }
  return InShares(holdings, settings_.threads, [&](std::span<const HoldingPart> parts) {
    checkpoint::Reader reader(source.path, source.manifest);
    for (const HoldingPart& part : parts) {
      const Holding& holding = holdings[part.holding];
      RETURN_IF_ERROR(reader.Read(*tensors[part.holding],
                                  holding.offset_elements + part.start / holding.element_bytes,
                                  holding.values.subspan(part.start, part.bytes)));
    }
    return CheckCancelled();
  });
}

int64_t ShardFiles::RoomForSnapshot() const {
  const BlockMap& map = shard_.map();
  const int64_t used =
      std::max(map.pserver_memory_bytes.at(settings_.index) + kProcessBytes, ResidentBytes());
  // Without a cap, the pservers of this host may take half of what is free between them.
  const int64_t room = options().memory_bytes
                           ? *options().memory_bytes - used
                           : AvailableBytes() / 2 / CountOnSameHost(map, settings_.index);
  // Hashed tables go on growing while it is written.
  return shard_.hashed_blocks().empty() ? room : room / 2;
}

// A job's first two checkpoints are whole, so that no file is in all of those that it keeps. The
// count of saves is for a pserver that was not given pserver 0's --keep 1.
bool ShardFiles::MayExtendChains() const {
  if (!chain_writer_.can_link()) return false;
  if (options().keep == 1 || saves_ >= 2) return true;
  const absl::StatusOr<checkpoint::Survey> found = checkpoint::SurveyFolder(options().folder);
  const auto is_saved = [&](const checkpoint::Label& label) {
    return Exists(options().folder / label.Text() / checkpoint::kManifestFile);
  };
  return found.ok() && std::ranges::count_if(found->checkpoints, is_saved) >= 2;
}

absl::Status ShardFiles::Save(checkpoint::Label label, bool is_last,
                              absl::FunctionRef<void()> release, const std::optional<Duty>& duty) {
  if (duty) {
    // Another pserver may have saved some of these blocks last.
    if (duty->roster.is_present != roster_.is_present) chains_.ForgetParent();
    job_token_ = duty->job_token;
    roster_ = duty->roster;
  }
  if (job_token_ == 0) return BadInput("this job can only read ", Quote(options().folder.string()));
  const auto tell_tables = [&](int64_t snapshot_bytes) {
    for (update::HashedBlock* table : shard_.hashed_blocks())
      table->set_snapshot_bytes(snapshot_bytes);
  };
  const absl::Cleanup reset = [&] { tell_tables(0); };
  std::vector<bool> is_large = chains_.FindLargeBlocks();
  std::vector<bool> is_left_out(is_large.size());
  for (size_t block = 0; block < is_large.size(); ++block) {
    if (roster_.PrimaryOf(*shard_.arena().blocks[block].block) == settings_.index) continue;
    is_large[block] = false;
    is_left_out[block] = true;
  }
  const int64_t all_room = RoomForSnapshot();
  int64_t room = all_room;
  std::vector<checkpoint::ChangedBlock> changed;
  if (!is_last && MayExtendChains()) changed = chains_.TakeChanges(is_large, room);
  chains_.Restart(is_large);
  ++saves_;
  for (const checkpoint::ChangedBlock& block : changed)
    is_left_out[*shard_.arena().Find(block.id)] = true;
  ShardSnapshot whole(shard_, settings_.index, roster_, is_left_out);
  const bool is_copied = !is_last && whole.bytes() <= room && whole.Copy(settings_.threads);
  RETURN_IF_ERROR(shard_.CheckDevice());
  if (is_copied) {
    tell_tables(all_room - room + whole.bytes());
    release();
  } else if (!is_last && !std::exchange(has_explained_pause_, true)) {
    reporter_.Notice(absl::StrCat("there is no room for a snapshot of ", BytesText(whole.bytes()),
                                  ", so training pauses while a checkpoint is written"));
  }
  RETURN_IF_ERROR(Write(options().folder / label.Text(), whole, is_large, changed));
  return is_copied ? absl::OkStatus() : shard_.CheckDevice();
}

// A large block has files of its own, so that a later checkpoint can link to it alone.
absl::Status ShardFiles::Write(const fs::path& path, const ShardSnapshot& whole,
                               const std::vector<bool>& is_large,
                               std::span<const checkpoint::ChangedBlock> changed) {
  const checkpoint::WriterId writer = {job_token_, settings_.index};
  const auto check_cancelled = [&] { return CheckCancelled(); };
  checkpoint::Source parent;
  if (!changed.empty()) {
    ASSIGN_OR_RETURN(parent, chains_.OpenParent());
  }
  ASSIGN_OR_RETURN(const fs::path own_file, checkpoint::BeginShard(disk_, path, writer));
  const auto is_small = [&](int block) { return block < 0 || !is_large[block]; };
  ASSIGN_OR_RETURN(Manifest index, whole.Write(disk_, own_file, is_small, check_cancelled));
  const bool could_link = chain_writer_.can_link();
  for (int block = 0; block < std::ssize(is_large); ++block) {
    if (!is_large[block]) continue;
    const int64_t id = shard_.arena().ids[block];
    const checkpoint::ChainFiles files(path, job_token_, id);
    const auto change = std::ranges::find(changed, id, &checkpoint::ChangedBlock::id);
    const auto is_this = [&](int each) { return each == block; };
    ASSIGN_OR_RETURN(const Manifest part,
                     change == changed.end()
                         ? whole.Write(disk_, files.whole, is_this, check_cancelled)
                         : chain_writer_.Extend(parent, *change, files, check_cancelled));
    checkpoint::AddPart(part, index);
  }
  if (could_link && !chain_writer_.can_link()) {
    reporter_.Notice(Quote(options().folder.string()) +
                     " has no hard links, so each checkpoint has its tables whole");
  }
  RETURN_IF_ERROR(checkpoint::EndShard(disk_, path, writer, index));
  chains_.SetSavedParent(path, index);
  return absl::OkStatus();
}

}  // namespace blockmap::server
