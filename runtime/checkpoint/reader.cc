#include "runtime/checkpoint/reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/hash.h"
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

}  // namespace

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

absl::Status Reader::Open(int file) {
  if (file == file_) return absl::OkStatus();
  file_ = kNoFile;
  cached_chunk_ = -1;
  const SavedFile& saved = manifest_.files[file];
  const fs::path path = checkpoint_ / saved.name;
  const int opened =
      descriptor_.emplace(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)).get();
  struct stat facts {};
  if (opened < 0 || fstat(opened, &facts) != 0) return ReadError(path, errno);
  if (!S_ISREG(facts.st_mode) || facts.st_size != saved.bytes) {
    return Damage(saved.name, " has ", facts.st_size, " bytes, not ", saved.bytes);
  }
  file_ = file;
  return absl::OkStatus();
}

absl::Status Reader::ReadChunk(int64_t chunk, std::span<std::byte> out) const {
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

absl::Status Reader::ReadBytes(int file, int64_t position, std::span<std::byte> out) {
  RETURN_IF_ERROR(Open(file));
  while (!out.empty()) {
    const int64_t chunk = position / kChunkBytes;
    const int64_t skipped = position % kChunkBytes;
    const int64_t size = std::min(kChunkBytes, manifest_.files[file].bytes - chunk * kChunkBytes);
    const int64_t wanted = std::min(size - skipped, std::ssize(out));
    if (wanted == size) {
      RETURN_IF_ERROR(ReadChunk(chunk, out.first(size)));
    } else {
      if (std::exchange(cached_chunk_, -1) != chunk) {
        cache_.resize(size);
        RETURN_IF_ERROR(ReadChunk(chunk, cache_));
      }
      cached_chunk_ = chunk;
      std::copy_n(&cache_[skipped], wanted, out.data());
    }
    position += wanted;
    out = out.subspan(wanted);
  }
  return absl::OkStatus();
}

absl::Status Reader::Read(const SavedTensor& tensor, int64_t offset_elements,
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
