#include "runtime/checkpoint/writer.h"

#include <algorithm>
#include <set>

#include "base/files.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

std::string ShardName(int pserver) { return absl::StrCat("pserver_", pserver, ".safetensors"); }
// A manifest of one shard. That pserver 0 can read it shows that both see the same folder.
// Its name is new, so no cache can hold an earlier save's.
std::string IndexName(const WriterId& writer) { return writer.MarkerName() + ".json"; }

// Gathers whole chunks, and hashes each while it is in cache.
class ChunkedFile {
 public:
  ChunkedFile(std::unique_ptr<WritableFile> file, std::string name)
      : file_(std::move(file)), saved_{std::move(name)} {}

  // `fill` is given how many of the `bytes` are done, and room for the next.
  absl::Status Add(int64_t bytes,
                   absl::FunctionRef<absl::Status(int64_t done, std::span<std::byte>)> fill) {
    for (int64_t done = 0; done < bytes;) {
      const int64_t size = std::min(bytes - done, kChunkBytes - used_);
      if (std::ssize(chunk_) < used_ + size) chunk_.resize(used_ + size);
      RETURN_IF_ERROR(fill(done, std::span(chunk_).subspan(used_, size)));
      done += size;
      if ((used_ += size) == kChunkBytes) RETURN_IF_ERROR(WriteChunk());
    }
    return absl::OkStatus();
  }

  absl::Status Add(std::span<const std::byte> bytes) {
    return Add(std::ssize(bytes), [&](int64_t done, std::span<std::byte> room) {
      std::copy_n(&bytes[done], room.size(), room.data());
      return absl::OkStatus();
    });
  }

  absl::StatusOr<SavedFile> Close() {
    if (used_ > 0) RETURN_IF_ERROR(WriteChunk());
    RETURN_IF_ERROR(file_->Close(/*sync=*/true));
    return saved_;
  }

 private:
  absl::Status WriteChunk() {
    const std::span<const std::byte> bytes = std::span(chunk_).first(std::exchange(used_, 0));
    saved_.bytes += std::ssize(bytes);
    saved_.checksums.push_back(
        StableHash({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
    return file_->Write(bytes);
  }

  std::unique_ptr<WritableFile> file_;
  SavedFile saved_;
  std::vector<std::byte> chunk_;
  int64_t used_ = 0;
};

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
  if (!index.ok() || index->files.size() != 1 || !std::cmp_equal(bytes, index->files[0].bytes)) {
    return absl::UnavailableError(absl::StrCat(
        "the shard ", ShardName(writer.pserver), " is missing from ", Quote(checkpoint.string()),
        " as pserver 0 sees it; give all pservers a folder that they share"));
  }
  for (const auto& [name, part] : index->tensors) {
    SavedTensor& whole =
        manifest.tensors.try_emplace(name, SavedTensor{part.kind, part.dtype, part.shape})
            .first->second;
    for (const Piece& piece : part.pieces) {
      whole.pieces.emplace_back(piece).file = static_cast<int>(manifest.files.size());
    }
  }
  for (const auto& [name, part] : index->tables) {
    SavedTable& whole =
        manifest.tables.try_emplace(name, SavedTable{part.dtype, part.columns, {}, part.seed})
            .first->second;
    for (const Piece& piece : part.pieces) {
      whole.pieces.emplace_back(piece).file = static_cast<int>(manifest.files.size());
    }
  }
  manifest.files.push_back(index->files[0]);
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

absl::Status AddTable(const TablePart& part, ChunkedFile& file) {
  RETURN_IF_ERROR(file.Add(std::as_bytes(std::span(part.counts))));
  std::vector<int64_t> shard;
  for (size_t i = 0; i < part.counts.size(); ++i) {
    shard.assign(part.BytesOfShard(i) / sizeof(int64_t), 0);
    part.fill(i, reinterpret_cast<std::byte*>(shard.data()));
    RETURN_IF_ERROR(file.Add(std::as_bytes(std::span(shard))));
  }
  return absl::OkStatus();
}

}  // namespace

int64_t TablePart::Bytes() const {
  int64_t bytes = std::ssize(std::as_bytes(std::span(counts)));
  for (size_t i = 0; i < counts.size(); ++i) bytes += BytesOfShard(i);
  return bytes;
}

absl::Status WriteShard(FileSystem& disk, const fs::path& checkpoint, const WriterId& writer,
                        std::span<const Range> ranges, TensorSource source,
                        std::span<const TablePart> tables) {
  std::vector<TensorHeading> headings;
  for (const Range& range : ranges) {
    headings.push_back({absl::StrCat(range.persistable->name, ":", range.offset_elements),
                        DataTypeNamed(range.persistable->dtype).value_or(proto::VarType::RAW),
                        {range.size_elements}});
  }
  for (const TablePart& part : tables) {
    headings.push_back({absl::StrCat(part.table.columns.front().name, ":", part.first_shard),
                        proto::VarType::UINT8,
                        {part.Bytes()}});
  }
  ASSIGN_OR_RETURN(const TensorLayout layout, LayOutTensors(headings));
  const std::string shard = ShardName(writer.pserver);
  RETURN_IF_ERROR(MarkUnfinished(disk, checkpoint, writer));
  RETURN_IF_ERROR(
      RemoveEarlierFiles(disk, checkpoint, [&](const std::string& name) { return name == shard; }));
  ASSIGN_OR_RETURN(std::unique_ptr<WritableFile> created, disk.Create(checkpoint / shard));
  ChunkedFile file(std::move(created), shard);
  RETURN_IF_ERROR(file.Add(std::as_bytes(std::span(layout.header))));
  Manifest index;
  for (const size_t i : layout.order) {
    if (i >= ranges.size()) {
      const TablePart& part = tables[i - ranges.size()];
      RETURN_IF_ERROR(AddTable(part, file));
      index.tables.try_emplace(part.table.columns.front().name, part.table)
          .first->second.pieces.push_back(
              {0, layout.positions[i], part.first_shard, std::ssize(part.counts)});
      continue;
    }
    const Range& range = ranges[i];
    const int64_t unit = DataTypeBytes(headings[i].dtype);
    const auto fill = [&](int64_t done, std::span<std::byte> room) {
      return source(i, done / unit, room);
    };
    RETURN_IF_ERROR(file.Add(range.size_elements * unit, fill));
    const Persistable& whole = *range.persistable;
    index.tensors.try_emplace(whole.name, SavedTensor{whole.kind, headings[i].dtype, whole.shape})
        .first->second.pieces.push_back(
            {0, layout.positions[i], range.offset_elements, range.size_elements});
  }
  ASSIGN_OR_RETURN(index.files.emplace_back(), file.Close());
  return WriteText(disk, checkpoint / IndexName(writer), ManifestJson(index), /*sync=*/false);
}

absl::Status Commit(FileSystem& disk, const fs::path& checkpoint, int64_t job_token,
                    const BlockMap& map, const JobRecord& job) {
  Manifest manifest = {.model_fingerprint = map.model_fingerprint, .step = job.step};
  const int pservers = static_cast<int>(map.pservers.size());
  std::set<std::string> shards;
  for (int pserver = 0; pserver < pservers; ++pserver) shards.insert(ShardName(pserver));
  RETURN_IF_ERROR(RemoveEarlierFiles(disk, checkpoint, [&](const std::string& name) {
    return name[0] != '.' && !shards.contains(name);
  }));
  for (int pserver = 0; pserver < pservers; ++pserver) {
    RETURN_IF_ERROR(AddShard(checkpoint, {job_token, pserver}, manifest));
  }
  for (auto& each : manifest.tensors) {
    std::ranges::sort(each.second.pieces, {}, &Piece::offset_elements);
  }
  for (auto& each : manifest.tables) {
    std::ranges::sort(each.second.pieces, {}, &Piece::offset_elements);
  }
  RETURN_IF_ERROR(CheckTiling(manifest));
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
