#include "runtime/server/shard_files.h"

#include <algorithm>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "base/round_up.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/job_reader.h"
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
  ASSIGN_OR_RETURN(const Manifest manifest, checkpoint::ReadManifest(path));
  RETURN_IF_ERROR(checkpoint::CheckSameModel(manifest, shard_.map()));
  if (!is_new_data) RETURN_IF_ERROR(CheckSameSeed(manifest, shard_.seed()));
  LoadedShard loaded = {checkpoint::IdentityOf(manifest)};
  const checkpoint::JobReading reading = {shard_.map().trainers, false, is_new_data};
  ASSIGN_OR_RETURN(loaded.job, checkpoint::ReadJob(path, manifest, reading));
  RETURN_IF_ERROR(LoadValues(path, manifest));
  RETURN_IF_ERROR(LoadTables(path, manifest, shard_, [&] { return CheckCancelled(); }));
  return loaded;
}

absl::Status ShardFiles::LoadValues(const fs::path& path, const Manifest& manifest) {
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

std::optional<Mapping> ShardFiles::TakeSnapshot(std::span<const Holding> holdings,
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
      reporter_.Notice(absl::StrCat("there is no room for a snapshot of ", BytesText(bytes),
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

absl::Status ShardFiles::Save(checkpoint::Label label, bool is_last,
                              absl::FunctionRef<void()> release) {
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

}  // namespace blockmap::server
