#include "runtime/checkpoint/amendment.h"

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::checkpoint {
namespace {

constexpr const char* kFile = "amendment.safetensors";

std::string ChecksumOf(const std::map<std::string, StoredTensor>& tensors) {
  uint64_t hash = 0;
  for (const auto& each : tensors) hash = StableHash(AsText(each.second.bytes), hash);
  return HashText(hash);
}

}  // namespace

absl::Status WriteAmendment(FileSystem& disk, const std::filesystem::path& checkpoint,
                            std::span<const TensorFile> states) {
  std::map<std::string, StoredTensor> tensors;
  for (size_t rank = 0; rank < states.size(); ++rank) {
    const std::span<const std::byte> bytes = states[rank].bytes();
    tensors[absl::StrCat(rank)] = {proto::VarType::UINT8, {std::ssize(bytes)}, bytes};
  }
  ASSIGN_OR_RETURN(const std::string text, TensorFileBytes(tensors, ChecksumOf(tensors)));
  RETURN_IF_ERROR(WriteText(disk, checkpoint / kFile, text, /*sync=*/true));
  return disk.SyncFolder(checkpoint);
}

std::vector<TensorFile> ReadAmendment(const std::filesystem::path& checkpoint, size_t trainers) {
  const absl::StatusOr<TensorFile> file = TensorFile::Open(checkpoint / kFile);
  if (!file.ok() || file->notes() != ChecksumOf(file->tensors())) return {};
  std::vector<TensorFile> states;
  for (size_t rank = 0; rank < trainers; ++rank) {
    const auto found = file->tensors().find(absl::StrCat(rank));
    if (found == file->tensors().end()) return {};
    const std::string bytes(AsText(found->second.bytes));
    absl::StatusOr<TensorFile> state = bytes.empty() ? TensorFile() : TensorFile::FromBytes(bytes);
    if (!state.ok()) return {};
    states.push_back(*std::move(state));
  }
  return states;
}

}  // namespace blockmap::checkpoint
