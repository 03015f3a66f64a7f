#include "runtime/server/shard_store.h"

#include <algorithm>
#include <future>
#include <limits>

#include "absl/cleanup/cleanup.h"
#include "base/round_up.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/amendment.h"
#include "runtime/checkpoint/probe.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/memory/usage.h"
#include "runtime/server/table_store.h"

namespace blockmap::server {
namespace {

namespace fs = std::filesystem;
using checkpoint::Manifest;
using update::Holding;

constexpr int64_t kShareBytes = int64_t{32} << 20;
// What a pserver takes beside the plan's estimate.
constexpr int64_t kProcessBytes = int64_t{64} << 20;

// A save's token has the label's step above this many bits, and its revision in them.
constexpr int kRevisionBits = 20;

checkpoint::Label LabelOf(int64_t token) {
  return {token >> kRevisionBits, token & ((1 << kRevisionBits) - 1)};
}

struct Part {
  size_t holding;
  int64_t start;  // In bytes.
  int64_t bytes;
};

// Threads take about kShareBytes of neighbouring parts at a time.
absl::Status InShares(std::span<const Holding> holdings, int threads,
                      absl::FunctionRef<absl::Status(std::span<const Part>)> work) {
  std::vector<std::vector<Part>> shares;
  int64_t room = 0;
  for (size_t index = 0; index < holdings.size(); ++index) {
    const int64_t bytes = std::ssize(holdings[index].values);
    for (int64_t start = 0; start < bytes; start += kShareBytes) {
      if (room <= 0) {
        shares.emplace_back();
        room = kShareBytes;
      }
      shares.back().push_back({index, start, std::min(kShareBytes, bytes - start)});
      room -= shares.back().back().bytes;
    }
  }
  std::atomic<size_t> next = 0;
  const auto take_shares = [&] {
    absl::Status status;
    for (size_t share = 0; status.ok() && (share = next++) < shares.size();) {
      status = work(shares[share]);
    }
    next = shares.size();
    return status;
  };
  std::vector<std::future<absl::Status>> helpers(
      std::clamp<int64_t>(std::ssize(shares) - 1, 0, threads - 1));
  for (auto& helper : helpers) helper = std::async(std::launch::async, take_shares);
  absl::Status status = take_shares();
  for (auto& helper : helpers) status.Update(helper.get());
  return status;
}

// With another count, ranks mean something else, so all go on from the one that was furthest
// behind.
absl::StatusOr<checkpoint::JobRecord> ReadJob(const fs::path& path, const Manifest& manifest,
                                              int trainers, bool with_state, bool is_new_data) {
  if (manifest.trainers.empty()) return absl::DataLossError("its manifest has no trainer");
  checkpoint::Reader reader(path, manifest);
  const auto read = [&](int file) -> absl::StatusOr<TensorFile> {
    return with_state && file != checkpoint::kNoFile ? reader.ReadTensors(file) : TensorFile();
  };
  checkpoint::JobRecord job = {manifest.step};
  ASSIGN_OR_RETURN(job.frozen, read(manifest.frozen_file));
  std::span<const checkpoint::SavedTrainer> saved = manifest.trainers;
  if (std::ssize(saved) != trainers) {
    saved = {std::ranges::min_element(saved, {}, &checkpoint::SavedTrainer::position), 1};
  }
  std::vector<TensorFile> amended;
  if (with_state && !is_new_data)
    amended = checkpoint::ReadAmendment(path, manifest.trainers.size());
  for (const checkpoint::SavedTrainer& each : saved) {
    ASSIGN_OR_RETURN(TensorFile state, read(each.file));
    if (!amended.empty()) state = amended[&each - manifest.trainers.data()];
    job.trainers.push_back({each.steps, std::move(state), each.position});
  }
  job.trainers.resize(trainers, checkpoint::TrainerRecord(job.trainers.front()));
  return job;
}

int CountOnSameHost(const BlockMap& map, int index) {
  const auto host = [](const std::string& endpoint) {
    return endpoint.substr(0, endpoint.rfind(':'));
  };
  return static_cast<int>(std::ranges::count(map.pservers, host(map.pservers[index]), host));
}

}  // namespace

absl::StatusOr<std::unique_ptr<ShardStore>> ShardStore::Open(Settings settings,
                                                             update::Shard& shard,
                                                             FileSystem& disk) {
  RETURN_IF_ERROR(checkpoint::CheckIsFolderForCheckpoints(settings.options.folder));
  std::unique_ptr<ShardStore> store(new ShardStore(std::move(settings), shard, disk));
  if (store->settings_.index == 0) RETURN_IF_ERROR(store->Claim());
  return store;
}

absl::Status ShardStore::Claim() {
  const fs::path& folder = options().folder;
  const std::string name = Quote(folder.string());
  const int64_t token = protocol::RandomToken();
  ASSIGN_OR_RETURN(folder_,
                   checkpoint::ClaimedFolder::Claim(disk_, folder, options().resume, token));
  if (!can_save().ok()) {
    settings_.log(absl::StrCat(name, " cannot be written to, so this job can read and not train"));
  } else {
    job_token_ = token;
    if (!folder_->can_remove()) {
      settings_.log(absl::StrCat("warning: no file can be removed from ", name,
                                 ", so all checkpoints stay, whatever --keep says"));
    }
  }
  for (const checkpoint::Label& label : folder_->found().unfinished) {
    settings_.log(absl::StrCat(Quote((folder / label.Text()).string()),
                               " is left from an unfinished save or removal, and is passed over"));
  }
  for (const checkpoint::Label& label : folder_->found().checkpoints) {
    origins_.push_back({Origin::kOwnCheckpoint, label, job_token_});
  }
  if (!origins_.empty()) return absl::OkStatus();
  const bool is_fresh = options().continue_from.empty();
  origins_.push_back({is_fresh ? Origin::kStartupProgram : Origin::kContinued, {}, job_token_});
  if (options().resume && is_fresh) {
    settings_.log(absl::StrCat("there is no checkpoint in ", name, " yet; starting afresh"));
  }
  return absl::OkStatus();
}

absl::Status ShardStore::CheckCancelled() const {
  return is_cancelled_ ? absl::CancelledError("the job has ended") : absl::OkStatus();
}

absl::StatusOr<Loaded> ShardStore::Load(const Origin& origin) {
  if (std::exchange(job_token_, origin.job_token) != origin.job_token) {
    RETURN_IF_ERROR(
        checkpoint::AnswerProbe(disk_, options().folder, {job_token_, settings_.index}));
  }
  if (origin.kind == Origin::kStartupProgram) {
    if (!options().continue_from.empty())
      return BadInput("it has --continue-from, and pserver 0 none");
    RETURN_IF_ERROR(settings_.initialize());
    return Loaded{
        .job = {.trainers = std::vector<checkpoint::TrainerRecord>(shard_.map().trainers)}};
  }
  fs::path path = options().folder / origin.label.Text();
  if (origin.kind == Origin::kContinued) {
    if (options().continue_from.empty()) return BadInput("it lacks pserver 0's --continue-from");
    ASSIGN_OR_RETURN(path, checkpoint::Locate(options().continue_from));
  }
  passed_over_.clear();
  for (const Origin& each : origins_) {
    if (origin.label < each.label) passed_over_.push_back(each.label);
  }
  absl::StatusOr<Loaded> loaded = LoadFrom(path, origin.kind == Origin::kContinued);
  RETURN_IF_ERROR(checkpoint::NamingCheckpoint(path, loaded.status()));
  return loaded;
}

void ShardStore::EndStart(bool is_refused) {
  is_refused ? folder_->Release() : folder_->EndProbe();
}

absl::StatusOr<Loaded> ShardStore::LoadFrom(const fs::path& path, bool is_new_data) {
  ASSIGN_OR_RETURN(const Manifest manifest, checkpoint::ReadManifest(path));
  RETURN_IF_ERROR(checkpoint::CheckSameModel(manifest, shard_.map()));
  if (!is_new_data) RETURN_IF_ERROR(CheckSameSeed(manifest, shard_.seed()));
  Loaded loaded = {static_cast<int64_t>(std::stoull(manifest.stated_checksum, nullptr, 16))};
  ASSIGN_OR_RETURN(loaded.job, ReadJob(path, manifest, shard_.map().trainers, settings_.index == 0,
                                       is_new_data));
  RETURN_IF_ERROR(LoadValues(path, manifest));
  RETURN_IF_ERROR(LoadTables(path, manifest, shard_, [&] { return CheckCancelled(); }));
  if (is_new_data) {
    loaded.job.step = 0;
    for (checkpoint::TrainerRecord& trainer : loaded.job.trainers) {
      ASSIGN_OR_RETURN(std::string bytes, TensorFileBytes(trainer.state.tensors(), /*notes=*/""));
      trainer = {.state = TensorFile::FromBytes(std::move(bytes)).value()};
    }
  }
  return loaded;
}

absl::Status ShardStore::LoadValues(const fs::path& path, const Manifest& manifest) {
  const std::vector<Holding> holdings = shard_.Holdings();
  for (const Holding& holding : holdings) {
    const Persistable& wanted = *holding.persistable;
    const auto saved = manifest.tensors.find(wanted.name);
    if (saved == manifest.tensors.end() || DataTypeName(saved->second.dtype) != wanted.dtype ||
        holding.offset_elements * holding.element_bytes + std::ssize(holding.values) >
            saved->second.bytes()) {
      return BadInput("it lacks ", Quote(wanted.name), " as this plan has it");
    }
  }
  return InShares(holdings, settings_.threads, [&](std::span<const Part> parts) {
    checkpoint::Reader reader(path, manifest);
    for (const Part& part : parts) {
      const Holding& holding = holdings[part.holding];
      RETURN_IF_ERROR(reader.Read(manifest.tensors.at(holding.persistable->name),
                                  holding.offset_elements + part.start / holding.element_bytes,
                                  holding.values.subspan(part.start, part.bytes)));
    }
    return CheckCancelled();
  });
}

std::optional<Mapping> ShardStore::TakeSnapshot(std::span<const Holding> holdings,
                                                std::span<const int64_t> starts,
                                                std::span<checkpoint::TablePart> tables) {
  const BlockMap& map = shard_.map();
  const int64_t tables_start = RoundUp(starts.back(), kCacheLineBytes);
  int64_t bytes = tables_start;
  for (const checkpoint::TablePart& table : tables) bytes += table.Bytes();
  const int64_t used =
      std::max(map.pserver_memory_bytes.at(settings_.index) + kProcessBytes, ResidentBytes());
  // Without a cap, the pservers of this host may take half of what is free between them.
  const int64_t room = options().memory_bytes
                           ? *options().memory_bytes - used
                           : AvailableBytes() / 2 / CountOnSameHost(map, settings_.index);
  // Hashed tables go on growing while it is written.
  const bool fits = bytes <= (tables.empty() ? room : room / 2);
  absl::StatusOr<Mapping> snapshot =
      fits ? Mapping::Private(bytes) : absl::ResourceExhaustedError("");
  if (!snapshot.ok()) {
    if (!std::exchange(has_explained_pause_, true)) {
      settings_.log(absl::StrCat("there is no room for a snapshot of ", BytesText(bytes),
                                 ", so training pauses while a checkpoint is written"));
    }
    return std::nullopt;
  }
  InShares(holdings, settings_.threads, [&](std::span<const Part> parts) {
    for (const Part& part : parts) {
      shard_.Read(holdings[part.holding].values.subspan(part.start, part.bytes),
                  snapshot->data() + starts[part.holding] + part.start);
    }
    return absl::OkStatus();
  }).IgnoreError();
  SnapshotTables(tables, snapshot->data() + tables_start);
  return *std::move(snapshot);
}

int64_t ShardStore::TokenFor(int64_t step) const {
  const checkpoint::Label label = folder_->NextLabel(step);
  return label.step << kRevisionBits | label.revision;
}

absl::Status ShardStore::Save(int64_t token, bool is_last, absl::FunctionRef<void()> release) {
  if (job_token_ == 0) return BadInput("this job can only read ", Quote(options().folder.string()));
  std::vector<Holding> holdings = shard_.Holdings();
  std::erase_if(holdings, [&](const Holding& each) {
    return each.persistable->kind == PersistableClass::kReplicated &&
           each.persistable->pserver != settings_.index;
  });
  std::vector<checkpoint::Range> ranges;
  std::vector<int64_t> starts = {0};
  for (const Holding& each : holdings) {
    const int64_t bytes = std::ssize(each.values);
    ranges.push_back({each.persistable, each.offset_elements, bytes / each.element_bytes});
    starts.push_back(starts.back() + bytes);
  }
  std::vector<checkpoint::TablePart> tables = TablePartsOf(shard_);
  const auto tell_tables = [&](int64_t snapshot_bytes) {
    for (update::HashedBlock* table : shard_.hashed_blocks())
      table->set_snapshot_bytes(snapshot_bytes);
  };
  const absl::Cleanup reset = [&] { tell_tables(0); };
  const std::optional<Mapping> snapshot =
      is_last ? std::nullopt : TakeSnapshot(holdings, starts, tables);
  RETURN_IF_ERROR(shard_.CheckDevice());
  if (snapshot) {
    tell_tables(std::ssize(snapshot->bytes()));
    release();
  }
  const checkpoint::Label label = LabelOf(token);
  if (folder_ != nullptr) WarnIfUntidy(folder_->BeginSave(label));
  const auto source = [&](size_t index, int64_t offset_elements, std::span<std::byte> out) {
    const int64_t start = offset_elements * holdings[index].element_bytes;
    if (snapshot) {
      std::copy_n(snapshot->data() + starts[index] + start, out.size(), out.data());
    } else {
      shard_.Read(holdings[index].values.subspan(start, out.size()), out.data());
    }
    return CheckCancelled();
  };
  RETURN_IF_ERROR(checkpoint::WriteShard(disk_, options().folder / label.Text(),
                                         {job_token_, settings_.index}, ranges, source, tables));
  return snapshot ? absl::OkStatus() : shard_.CheckDevice();
}

absl::StatusOr<fs::path> ShardStore::Settle(int64_t token, const absl::Status& shards,
                                            const checkpoint::JobRecord& job, bool prunes) {
  const int64_t keep = prunes ? options().keep : std::numeric_limits<int64_t>::max();
  const checkpoint::Label label = LabelOf(token);
  const fs::path path = options().folder / label.Text();
  absl::Status status = shards;
  if (status.ok()) SetPassedOverAside();
  if (status.ok()) status = checkpoint::Commit(disk_, path, job_token_, shard_.map(), job);
  WarnIfUntidy(status.ok() ? folder_->KeepSaved(label, keep) : folder_->DiscardFailed(label));
  RETURN_IF_ERROR(status);
  return path;
}

void ShardStore::Amend(const fs::path& checkpoint, std::span<const TensorFile> states) const {
  if (const absl::Status status = checkpoint::WriteAmendment(disk_, checkpoint, states);
      !status.ok()) {
    settings_.log(absl::StrCat("warning: ", status.message()));
  }
}

// They would count as newer than all that follows, and push whole ones out.
void ShardStore::SetPassedOverAside() {
  for (const checkpoint::Label& label : std::exchange(passed_over_, {})) {
    const absl::Status status = folder_->SetDamagedAside(label);
    settings_.log(absl::StrCat("the damaged checkpoint ",
                               Quote((options().folder / label.Text()).string()),
                               status.ok() ? " is set aside" : " stays: ", status.message()));
  }
}

void ShardStore::WarnIfUntidy(const absl::Status& status) const {
  if (!status.ok()) settings_.log(absl::StrCat("warning: old files stay: ", status.message()));
}

}  // namespace blockmap::server
