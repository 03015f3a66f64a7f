// manifest.json, which says where in a checkpoint's files each range of each variable lies.
// docs/checkpoints.md defines it.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "blockmap/block_map.h"
#include "plan/program/program.h"

namespace blockmap::checkpoint {

inline constexpr int kFormatVersion = 1;
inline constexpr const char* kManifestFile = "manifest.json";
// A file has a checksum for each of these, so that a range can be checked without the rest.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;
inline constexpr int kNoFile = -1;

struct SavedFile {
  std::string name;
  int64_t bytes = 0;
  std::vector<uint64_t> checksums;
};

struct Piece {
  int file = 0;
  int64_t position = 0;  // In bytes.
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
};

struct SavedTensor {
  PersistableClass kind = PersistableClass::kParameter;
  DataType dtype = proto::VarType::FP32;
  Shape shape;
  std::vector<Piece> pieces;  // In order of offset.

  int64_t bytes() const { return ElementCount(shape).value_or(0) * DataTypeBytes(dtype); }
};

struct SavedColumn {
  std::string name;
  int64_t width = 0;

  bool operator==(const SavedColumn&) const = default;
};

// A hashed table with its optimizer's state.
struct SavedTable {
  DataType dtype = proto::VarType::FP32;
  std::vector<SavedColumn> columns;  // The table's own first.
  std::vector<Piece> pieces;         // Their offsets and sizes count virtual shards.
  std::optional<uint64_t> seed;      // The job's, on which keys without rows depend.

  int64_t row_bytes() const;  // Of all columns.
  bool IsLike(const SavedTable& other) const {
    return dtype == other.dtype && columns == other.columns;
  }
};

struct SavedTrainer {
  int64_t steps = 0;
  int file = kNoFile;
  int64_t position = 0;  // In its data.
};

struct Manifest {
  std::string model_fingerprint;
  int64_t step = 0;
  std::vector<SavedTrainer> trainers;
  int frozen_file = kNoFile;
  std::vector<SavedFile> files;
  std::map<std::string, SavedTensor> tensors;
  std::map<std::string, SavedTable> tables;
  std::string stated_checksum;  // Of one that was read.

  // Of all of the above but the last, so it also tells one checkpoint from another.
  uint64_t Checksum() const;
};

std::string ManifestJson(const Manifest& manifest);

// Every piece of the result lies within its file. Damage is kDataLoss, and the format of a later
// release kInvalidArgument.
absl::StatusOr<Manifest> ParseManifest(absl::string_view text);

// Whether each tensor's pieces tile it.
absl::Status CheckTiling(const Manifest& manifest);

// Refuses another model's checkpoint, with the differences.
absl::Status CheckSameModel(const Manifest& manifest, const BlockMap& map);

}  // namespace blockmap::checkpoint
