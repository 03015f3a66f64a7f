#include "runtime/checkpoint/writer.h"

#include <algorithm>
#include <set>

#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/chunked_file.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

std::string ShardName(int pserver) { return absl::StrCat("pserver_", pserver, ".safetensors"); }
// A manifest of one shard. That pserver 0 can read it shows that both see the same folder.
// Its name is new, so no cache can hold an earlier save's.
std::string IndexName(const WriterId& writer) { return writer.MarkerName() + ".json"; }

// A save takes over the folder of one that was broken off at the same step. Were that removed and
// made again, its name could lead other hosts to the old one.
absl::Status RemoveEarlierFiles(FileSystem& disk, const fs::path& checkpoint,
                                absl::FunctionRef<bool(const std::string&)> is_earlier) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(checkpoint));
  for (const std::string& name : names) {
    if (is_earlier(name)) RETURN_IF_ERROR(disk.Remove(checkpoint / name));
  }
  return absl::OkStatus();
}

absl::Status AddShard(const fs::path& checkpoint, const WriterId& writer, Manifest& manifest) {
  const absl::StatusOr<std::string> text = ReadFile(checkpoint / IndexName(writer));
  const absl::StatusOr<Manifest> index = text.ok() ? ParseManifest(*text) : text.status();
  std::error_code absent;
  const uintmax_t bytes = fs::file_size(checkpoint / ShardName(writer.pserver), absent);
  if (!index.ok() || index->files.empty() || !std::cmp_equal(bytes, index->files[0].bytes)) {
    return absl::UnavailableError(absl::StrCat(
        "the shard ", ShardName(writer.pserver), " is missing from ", Quote(checkpoint.string()),
        " as pserver 0 sees it; give all pservers a folder that they share"));
  }
  AddPart(*index, manifest);
  return absl::OkStatus();
}

// Returns the file's index. The first trainer to have a persistable gives the checkpoint's value.
absl::StatusOr<int> AddState(FileSystem& disk, const fs::path& path, const TensorFile& state,
                             const BlockMap& map, Manifest& manifest) {
  if (state.bytes().empty()) return kNoFile;
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> created, disk.Create(path));
  ChunkedFile file(std::move(created), path.filename());
  RETURN_IF_ERROR(file.Add(state.bytes()));
  const int index = static_cast<int>(manifest.files.size());
  ASSIGN_OR_RETURN(manifest.files.emplace_back(), file.Close());
  for (const Persistable& each : map.persistables) {
    const auto found = state.tensors().find(each.name);
    if (found == state.tensors().end()) continue;
    const StoredTensor& tensor = found->second;
    const Piece piece = {index, tensor.bytes.data() - state.bytes().data(), 0,
                         *ElementCount(tensor.shape)};
    manifest.tensors.try_emplace(each.name,
                                 SavedTensor{each.kind, tensor.dtype, tensor.shape, {piece}});
  }
  return index;
}

void DescribeTables(const BlockMap& map, Manifest& manifest) {
  std::set<std::string> tables;
  for (const Variable& variable : map.variables) {
    if (variable.hashing) {
      manifest.tables.at(variable.name).transit_dtype = variable.transit_dtype;
    } else if (variable.push_rows || variable.pull_rows) {
      manifest.tensors.at(variable.name).transit_dtype = variable.transit_dtype;
      tables.insert(variable.name);
    }
  }
  for (const Persistable& each : map.persistables) {
    if (tables.contains(each.name) || tables.contains(each.parameter)) {
      manifest.tensors.at(each.name).is_table = true;
    }
  }
}

}  // namespace

absl::StatusOr<fs::path> BeginShard(FileSystem& disk, const fs::path& checkpoint,
                                    const WriterId& writer) {
  const std::string shard = ShardName(writer.pserver);
  RETURN_IF_ERROR(MarkUnfinished(disk, checkpoint, writer));
  RETURN_IF_ERROR(
      RemoveEarlierFiles(disk, checkpoint, [&](const std::string& name) { return name == shard; }));
  return checkpoint / shard;
}

absl::Status EndShard(FileSystem& disk, const fs::path& checkpoint, const WriterId& writer,
                      const Manifest& index) {
  return WriteText(disk, checkpoint / IndexName(writer), ManifestJson(index), /*sync=*/false);
}

absl::Status Commit(FileSystem& disk, const fs::path& checkpoint, int64_t job_token,
                    const BlockMap& map, const JobRecord& job) {
  Manifest manifest = {
      .model_fingerprint = map.model_fingerprint, .step = job.step, .rewrites = job.rewrites};
  const std::vector<bool> has_shard =
      job.has_shard.empty() ? std::vector(map.pservers.size(), true) : job.has_shard;
  for (int pserver = 0; pserver < std::ssize(has_shard); ++pserver) {
    if (has_shard[pserver]) RETURN_IF_ERROR(AddShard(checkpoint, {job_token, pserver}, manifest));
  }
  std::set<std::string> files;
  for (const SavedFile& file : manifest.files) files.insert(file.name);
  RETURN_IF_ERROR(RemoveEarlierFiles(disk, checkpoint, [&](const std::string& name) {
    return name[0] != '.' && !files.contains(name);
  }));
  for (auto& each : manifest.tensors) {
    std::ranges::sort(each.second.pieces, {}, &Piece::offset_elements);
  }
  for (auto& each : manifest.tables) {
    std::ranges::sort(each.second.pieces, {}, &Piece::offset_elements);
  }
  RETURN_IF_ERROR(CheckTiling(manifest));
  DescribeTables(map, manifest);
  ASSIGN_OR_RETURN(manifest.frozen_file,
                   AddState(disk, checkpoint / "frozen.safetensors", job.frozen, map, manifest));
  for (const TrainerRecord& trainer : job.trainers) {
    const std::string name = absl::StrCat("trainer_", manifest.trainers.size(), ".safetensors");
    ASSIGN_OR_RETURN(const int file,
                     AddState(disk, checkpoint / name, trainer.state, map, manifest));
    manifest.trainers.push_back({trainer.steps, file, trainer.position});
  }
  // All else must survive a crash before the manifest may.
  RETURN_IF_ERROR(disk.SyncFolder(checkpoint));
  RETURN_IF_ERROR(disk.SyncFolder(checkpoint.parent_path()));
  RETURN_IF_ERROR(
      WriteText(disk, checkpoint / kManifestFile, ManifestJson(manifest), /*sync=*/true));
  return disk.SyncFolder(checkpoint);
}

}  // namespace blockmap::checkpoint
