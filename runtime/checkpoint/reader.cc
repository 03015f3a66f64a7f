#include "runtime/checkpoint/reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/hash.h"
#include "base/open_files.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/mapped_file.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

template <typename... Pieces>
absl::Status Damage(const Pieces&... pieces) {
  return absl::DataLossError(absl::StrCat(pieces...));
}

// Lack of permission or of descriptors is no reason to fall back on an older checkpoint.
absl::Status ReadError(const fs::path& path, int error) {
  if (error == ENOENT) return Damage("it lacks ", path.filename().string());
  const absl::Status status = FileError("read", path, error);
  return error == EIO ? Damage(status.message()) : status;
}

std::shared_ptr<const FileDescriptor> OpenToRead(const fs::path& path) {
  return std::make_shared<FileDescriptor>(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

}  // namespace

void HoldFiles(const fs::path& checkpoint, Manifest& manifest) {
  constexpr int64_t kMaxHeldFiles = 4096;
  if (std::ssize(manifest.files) > kMaxHeldFiles ||
      !CheckCanOpenFiles(2 * std::ssize(manifest.files) + 16).ok())
    return;
  for (SavedFile& file : manifest.files) {
    if (auto opened = OpenToRead(checkpoint / file.name); opened->get() >= 0)
      file.held = std::move(opened);
  }
}

absl::StatusOr<Manifest> ReadManifest(const fs::path& checkpoint) {
  const fs::path path = checkpoint / kManifestFile;
  if (access(path.c_str(), R_OK) != 0) return ReadError(path, errno);
  ASSIGN_OR_RETURN(const MappedFile file, MapFile(path, "a checkpoint"));
  if (std::ssize(file.bytes) > kMaxFileBytes) return Damage("its manifest has 2 GiB or more");
  ASSIGN_OR_RETURN(Manifest manifest, ParseManifest(AsText(file.bytes)));
  if (manifest.stated_checksum != HashText(manifest.Checksum())) {
    return Damage("its manifest does not match its checksum");
  }
  RETURN_IF_ERROR(CheckTiling(manifest));
  return manifest;
}

absl::Status NamingCheckpoint(const fs::path& checkpoint, const absl::Status& status) {
  return InContext(absl::StrCat("the checkpoint ", Quote(checkpoint.string()),
                                absl::IsDataLoss(status) ? " is damaged" : " cannot be used"),
                   status);
}

// A chain is read from all its files in turns, and a change has its ids and its rows apart.
Reader::Reader(fs::path checkpoint, const Manifest& manifest)
    : checkpoint_(std::move(checkpoint)), manifest_(manifest) {
  const auto has_changes = [](const auto& each) { return !each.second.changes.empty(); };
  if (std::ranges::any_of(manifest.tensors, has_changes) ||
      std::ranges::any_of(manifest.tables, has_changes)) {
    max_chunks_ = size_t{2} * (kMaxChanges + 2);
  }
}

absl::Status Reader::Open(int file) {
  if (file == file_) return absl::OkStatus();
  file_ = kNoFile;
  const SavedFile& saved = manifest_.files[file];
  const fs::path path = checkpoint_ / saved.name;
  descriptor_ = saved.held ? saved.held : OpenToRead(path);
  const int opened = descriptor_->get();
  struct stat facts {};
  if (opened < 0 || fstat(opened, &facts) != 0) return ReadError(path, errno);
  if (!S_ISREG(facts.st_mode) || facts.st_size != saved.bytes) {
    return Damage(saved.name, " has ", facts.st_size, " bytes, not ", saved.bytes);
  }
  file_ = file;
  return absl::OkStatus();
}

absl::Status Reader::ReadChunk(int file, int64_t chunk, std::span<std::byte> out) {
  RETURN_IF_ERROR(Open(file));
  const SavedFile& saved = manifest_.files[file_];
  const int64_t start = chunk * kChunkBytes;
  for (int64_t done = 0; done < std::ssize(out);) {
    const ssize_t got = pread(descriptor_->get(), &out[done], out.size() - done, start + done);
    if (got == 0) return Damage(saved.name, " was cut short while it was read");
    if (got < 0 && errno != EINTR) return ReadError(checkpoint_ / saved.name, errno);
    done += std::max<ssize_t>(got, 0);
  }
  if (StableHash(AsText(out)) == saved.checksums[chunk]) return absl::OkStatus();
  return Damage("bytes ", start, " to ", start + std::ssize(out) - 1, " of ", saved.name,
                " do not match their checksum");
}

absl::StatusOr<const std::byte*> Reader::CachedChunk(int file, int64_t chunk, int64_t size) {
  auto found = std::ranges::find_if(
      chunks_, [&](const Chunk& each) { return each.file == file && each.number == chunk; });
  if (found == chunks_.end()) {
    // A file is read forwards, so its chunk before this one is seldom wanted again.
    found = std::ranges::find_if(
        chunks_, [&](const Chunk& each) { return each.file == file && each.number == chunk - 1; });
    if (found == chunks_.end()) {
      if (chunks_.size() < max_chunks_) chunks_.emplace_back();
      found = std::prev(chunks_.end());
    }
    found->file = kNoFile;
    found->bytes.resize(size);
    RETURN_IF_ERROR(ReadChunk(file, chunk, found->bytes));
    found->file = file;
    found->number = chunk;
  }
  chunks_.splice(chunks_.begin(), chunks_, found);
  return found->bytes.data();
}

absl::Status Reader::ReadBytes(int file, int64_t position, std::span<std::byte> out) {
  if (std::ssize(out) > manifest_.files[file].bytes - position) {
    return Damage("its manifest reaches beyond the end of ", manifest_.files[file].name);
  }
  while (!out.empty()) {
    const int64_t chunk = position / kChunkBytes;
    const int64_t skipped = position % kChunkBytes;
    const int64_t size = std::min(kChunkBytes, manifest_.files[file].bytes - chunk * kChunkBytes);
    const int64_t wanted = std::min(size - skipped, std::ssize(out));
    if (wanted == size) {
      RETURN_IF_ERROR(ReadChunk(file, chunk, out.first(size)));
    } else {
      ASSIGN_OR_RETURN(const std::byte* const cached, CachedChunk(file, chunk, size));
      std::copy_n(cached + skipped, wanted, out.data());
    }
    position += wanted;
    out = out.subspan(wanted);
  }
  return absl::OkStatus();
}

absl::Status Reader::ReadPieces(const SavedTensor& tensor, int64_t offset_elements,
                                std::span<std::byte> out) {
  const int64_t unit = DataTypeBytes(tensor.dtype);
  auto next = std::ranges::upper_bound(tensor.pieces, offset_elements, {}, &Piece::offset_elements);
  for (; !out.empty(); ++next) {
    const Piece& piece = *(next - 1);
    const int64_t skipped = offset_elements - piece.offset_elements;
    const int64_t bytes = std::min((piece.size_elements - skipped) * unit, std::ssize(out));
    RETURN_IF_ERROR(ReadBytes(piece.file, piece.position + skipped * unit, out.first(bytes)));
    offset_elements += bytes / unit;
    if ((out = out.subspan(bytes)).empty()) break;
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Reader::FindFirstId(const Change& change, int64_t row) {
  const Cursor cursor = cursors_[&change];
  if (row == cursor.row || row == cursor.row + 1) return cursor.index;
  int64_t low = 0;
  for (int64_t high = change.rows; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    int64_t id = 0;
    RETURN_IF_ERROR(ReadBytes(change.piece.file, change.ids_position + middle * int64_t{sizeof id},
                              std::as_writable_bytes(std::span(&id, 1))));
    (id < row ? low : high) = id < row ? middle + 1 : middle;
  }
  return low;
}

absl::Status Reader::ReadChange(const SavedTensor& tensor, const Change& change, int64_t first_row,
                                int64_t end_row, RowVisitor visit) {
  constexpr int64_t kBatchRows = 256;
  const Piece& piece = change.piece;
  const int64_t row_bytes = tensor.bytes() / tensor.rows();
  first_row = std::max(first_row, piece.offset_elements / tensor.row_elements());
  end_row = std::min(end_row, piece.end() / tensor.row_elements());
  if (first_row >= end_row) return absl::OkStatus();
  ASSIGN_OR_RETURN(int64_t index, FindFirstId(change, first_row));
  // The next read may begin within the last row.
  Cursor& cursor = cursors_[&change] = {end_row - 1, index};
  std::vector<int64_t> ids;
  std::vector<std::byte> values(row_bytes);
  while (index < change.rows) {
    ids.resize(std::min(kBatchRows, change.rows - index));
    RETURN_IF_ERROR(ReadBytes(piece.file, change.ids_position + index * int64_t{sizeof(int64_t)},
                              std::as_writable_bytes(std::span(ids))));
    for (const int64_t id : ids) {
      if (id >= end_row) return absl::OkStatus();
      if (id >= first_row) {
        RETURN_IF_ERROR(ReadBytes(piece.file, piece.position + index * row_bytes, values));
        visit(id, values);
      }
      ++index;
      if (id < cursor.row) cursor.index = index;
    }
  }
  return absl::OkStatus();
}

absl::Status Reader::Read(const SavedTensor& tensor, int64_t offset_elements,
                          std::span<std::byte> out) {
  RETURN_IF_ERROR(ReadPieces(tensor, offset_elements, out));
  if (tensor.changes.empty()) return absl::OkStatus();
  const int64_t row_bytes = tensor.bytes() / tensor.rows();
  const int64_t start = offset_elements * DataTypeBytes(tensor.dtype);
  const int64_t end = start + std::ssize(out);
  const auto overwrite = [&](int64_t row, std::span<const std::byte> values) {
    const int64_t from = std::max(start, row * row_bytes);
    std::copy_n(&values[from - row * row_bytes], std::min(end, (row + 1) * row_bytes) - from,
                out.data() + (from - start));
  };
  for (const Change& change : tensor.changes) {
    if (change.is_merged) continue;
    RETURN_IF_ERROR(ReadChange(tensor, change, start / row_bytes, (end + row_bytes - 1) / row_bytes,
                               overwrite));
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorFile> Reader::ReadTensors(int file) {
  RETURN_IF_ERROR(Open(file));
  std::string bytes(manifest_.files[file].bytes, '\0');
  RETURN_IF_ERROR(ReadBytes(file, 0, std::as_writable_bytes(std::span(bytes))));
  absl::StatusOr<TensorFile> tensors = TensorFile::FromBytes(std::move(bytes));
  if (!tensors.ok()) return Damage(manifest_.files[file].name, ": ", tensors.status().message());
  return tensors;
}

absl::Status Reader::CheckFile(int file) {
  RETURN_IF_ERROR(Open(file));
  std::byte first{};
  for (int64_t position = 0; position < manifest_.files[file].bytes; position += kChunkBytes) {
    RETURN_IF_ERROR(ReadBytes(file, position, {&first, 1}));
  }
  return absl::OkStatus();
}

}  // namespace blockmap::checkpoint
