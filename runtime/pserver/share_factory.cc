#include "runtime/pserver/share_factory.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/text.h"
#include "plan/endpoints.h"
#include "runtime/checkpoint/initial_values.h"
#include "runtime/job/job_folders.h"
#include "runtime/job/options.h"
#include "runtime/memory/cgroup.h"
#include "runtime/memory/usage.h"
#include "runtime/pserver/job_seed.h"

namespace blockmap::pserver {
namespace {

CheckpointOptions SavingOfJob(CheckpointOptions options, int job) {
  if (!options.folder.empty()) options.folder = FolderOfJob(options.folder, job);
  return options;
}

absl::StatusOr<std::unique_ptr<Share>> Allocate(const PserverOptions& options, BlockMap map,
                                                const ProgramPair& programs, uint64_t seed,
                                                Reporter& reporter) {
  auto share = std::make_unique<Share>();
  share->map = std::move(map);
  share->device = options.gpu ? kernels::MakeGpuDevice(*options.gpu)
                              : kernels::MakeCpuDevice(ThreadsOf(options));
  const update::ShardOptions shard_options = {
      .seed = seed,
      .shareable = options.job.transport == Transport::kAuto,
      .startup = &programs.startup,
      .max_resident_bytes = options.checkpoints.memory_bytes,
      .warn = [&reporter](const std::string& message) { reporter.Warning(message); }};
  ASSIGN_OR_RETURN(share->shard, update::Shard::Create(share->map, options.index, programs.main,
                                                       shard_options, *share->device));
  const PserverArena& arena = share->shard->arena();
  if (arena.blocks.empty()) reporter.Info("idle: this pserver owns no block");
  if (!options.job.profile.empty()) {
    ASSIGN_OR_RETURN(share->profile,
                     RowProfile::Open(options.job.profile, share->map, options.index, arena));
  } else if (share->map.mode == Mode::kSync) {
    share->profile = RowProfile::Sampling(share->map, options.index, arena);
  }
  return share;
}

// A hashed table takes only what its keys need, and checks that while it is filled.
int64_t FixedBytes(const BlockMap& map, const PserverArena& arena, int pserver) {
  int64_t bytes = map.pserver_memory_bytes.at(pserver);
  for (const OwnedBlock& owned : arena.blocks) {
    if (owned.variable->hashing) {
      bytes -= owned.rows() * (owned.variable->hashing->max_bytes / Hashing::kShards);
    }
  }
  return bytes;
}

// In a resize all pservers of a host check at once, before any has touched its new memory.
absl::Status CheckFits(const PserverOptions& options, const BlockMap& map, bool is_resize) {
  const std::vector<PserverArena> arenas = PserverArenas(map);
  const int64_t own = FixedBytes(map, arenas[options.index], options.index);
  if (const std::optional<int64_t> limit = options.checkpoints.memory_bytes) {
    if (const int64_t room = std::max<int64_t>(*limit - ResidentBytes(), 0); own > room) {
      return absl::ResourceExhaustedError(
          absl::StrCat("its new blocks need ", BytesText(own),
                       " beside those that it has, and --pserver-memory leaves ", BytesText(room)));
    }
  }
  const std::vector<int> hosts = NumberHosts(map.pservers);
  int64_t bytes = own;
  for (int other = 0; is_resize && other < std::ssize(hosts); ++other) {
    if (other != options.index && hosts[other] == hosts[options.index]) {
      bytes += FixedBytes(map, arenas[other], other);
    }
  }
  const int64_t room = AvailableBytes();
  if (bytes <= room) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the new blocks on its machine need ", BytesText(bytes),
                   " beside those that are there, and it has ", BytesText(room), " free"));
}

}  // namespace

bool Saves(const CheckpointOptions& options, const BlockMap& map) {
  return !options.folder.empty() &&
         (!options.only_for_tables || FindPserverOnlyTable(map) != nullptr);
}

int ThreadsOf(const PserverOptions& options) {
  return options.threads > 0 ? options.threads : UsableCores();
}

absl::StatusOr<std::pair<Charter, std::unique_ptr<Share>>> MakeFirstShare(
    const PserverOptions& options, PserverPlan plan, int job, Reporter& reporter) {
  const CheckpointOptions saving = SavingOfJob(options.checkpoints, job);
  const auto initial_values = std::make_shared<std::optional<TensorFile>>();
  if (!options.init.empty()) {
    ASSIGN_OR_RETURN(*initial_values, OpenInitialValues(options.init, plan.map));
  }
  Charter charter = {plan.map.fingerprint,
                     plan.map.trainers,
                     DescribeStart(options.seed.value_or(0), *initial_values),
                     options.seed.value_or(plan.default_seed.value_or(options.default_seed)),
                     Saves(saving, plan.map),
                     options.replaces_trainers && plan.map.mode == Mode::kSync,
                     job,
                     std::make_shared<std::string>(std::move(plan.source))};
  if (charter.keeps_checkpoints && !options.seed) {
    charter.seed = SavedSeed(saving).value_or(charter.seed);
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Share> share,
                   Allocate(options, std::move(plan.map), plan.programs, charter.seed, reporter));
  const auto initialize = [&shard = *share->shard, initial_values,
                           startup = std::make_shared<Program>(std::move(plan.programs.startup))] {
    const std::optional<TensorFile> given = std::exchange(*initial_values, {});
    return shard.Initialize(*startup, given ? &*given : nullptr);
  };
  if (!charter.keeps_checkpoints) {
    RETURN_IF_ERROR(initialize());
    RETURN_IF_ERROR(share->shard->MoveToDevice());
    return std::pair(std::move(charter), std::move(share));
  }
  FileSystem& disk = FileSystem::Real();
  RETURN_IF_ERROR(checkpoint::CheckIsFolderForCheckpoints(saving.folder));
  if (options.index == 0) {
    ASSIGN_OR_RETURN(share->folder,
                     coordinator::CheckpointFolder::Claim(saving, share->map, disk, reporter));
  } else {
    share->folder =
        std::make_unique<coordinator::CheckpointFolder>(saving, share->map, disk, reporter);
  }
  share->files = std::make_unique<server::ShardFiles>(
      server::ShardFiles::Settings{saving, options.index, ThreadsOf(options), initialize},
      *share->shard, disk, reporter);
  return std::pair(std::move(charter), std::move(share));
}

absl::StatusOr<std::unique_ptr<Share>> MakeEmptyShare(const PserverOptions& options, BlockMap map,
                                                      const Charter& charter, bool is_resize,
                                                      Reporter& reporter) {
  const CheckpointOptions saving = SavingOfJob(options.checkpoints, charter.job);
  if (charter.keeps_checkpoints && saving.folder.empty()) {
    return BadInput("the job saves checkpoints; give this pserver the same --checkpoints");
  }
  if (!options.make_programs) return BadInput("it cannot make programs for other blocks");
  RETURN_IF_ERROR(CheckPserverOptions(options, map));
  RETURN_IF_ERROR(CheckFits(options, map, is_resize));
  ASSIGN_OR_RETURN(const ProgramPair programs,
                   options.make_programs(*charter.source, map, options.index));
  ASSIGN_OR_RETURN(std::unique_ptr<Share> share,
                   Allocate(options, std::move(map), programs, charter.seed, reporter));
  if (!charter.keeps_checkpoints) return share;
  FileSystem& disk = FileSystem::Real();
  share->folder =
      std::make_unique<coordinator::CheckpointFolder>(saving, share->map, disk, reporter);
  share->files = std::make_unique<server::ShardFiles>(
      server::ShardFiles::Settings{saving, options.index, ThreadsOf(options)}, *share->shard, disk,
      reporter);
  return share;
}

}  // namespace blockmap::pserver
