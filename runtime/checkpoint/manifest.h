// manifest.json, which says where in a checkpoint's files each range of each variable lies.
// docs/checkpoints.md defines it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/files.h"
#include "blockmap/block_map.h"
#include "plan/key_initializer.h"
#include "plan/program/program.h"

namespace blockmap::checkpoint {

inline constexpr int kFormatVersion = 2;
inline constexpr const char* kManifestFile = "manifest.json";
// A file has a checksum for each of these, so that a range can be checked without the rest.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;
inline constexpr int kNoFile = -1;
// A chain is compacted before it would have more changes than this.
inline constexpr int kMaxChanges = 32;
// A pserver that has less of a table, with its state, always saves that whole.
inline constexpr int64_t kMinChainedBytes = int64_t{8} << 20;

struct SavedFile {
  std::string name;
  int64_t bytes = 0;
  std::vector<uint64_t> checksums;
  std::shared_ptr<const FileDescriptor> held;  // If set, readers use it in place of the name.
};

struct Piece {
  int file = 0;
  int64_t position = 0;  // In bytes.
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
  // For a hashed table: how many shards are stored before those that count, and after them.
  int64_t before = 0;
  int64_t after = 0;

  int64_t end() const { return offset_elements + size_elements; }
};

// What the steps between two checkpoints have changed in a range of a table. For any one element,
// a list of these has the oldest first.
struct Change {
  Piece piece;
  std::string parent;      // The checksum of the earlier checkpoint's manifest.
  bool is_merged = false;  // The pieces have it already. It stays for those who follow the chain.
  int64_t steps = 0;       // For a hashed table: how much longer the other keys have been idle.
  // For a bounded table: how many rows the piece has, and where their ascending ids are.
  int64_t rows = 0;
  int64_t ids_position = 0;
};

std::vector<const Change*> ChangesAt(std::span<const Change> changes, int64_t offset);
// Those of them that lead from the checkpoint `parent` to this one, or none if that is not known.
std::vector<const Change*> ChangesSince(const std::string& parent, std::span<const Change> changes,
                                        int64_t offset);

struct SavedTensor {
  PersistableClass kind = PersistableClass::kParameter;
  DataType dtype = proto::VarType::FP32;
  Shape shape;
  std::vector<Piece> pieces;  // In order of offset.
  std::vector<Change> changes;
  bool is_table = false;      // It travels by rows, or is the state of one that does.
  std::string transit_dtype;  // As in the map.

  int64_t rows() const { return shape.empty() ? 1 : shape.front(); }
  int64_t row_elements() const {
    return rows() == 0 ? 0 : ElementCount(shape).value_or(0) / rows();
  }
  bool is_state() const {
    return kind == PersistableClass::kState || kind == PersistableClass::kReplicated;
  }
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
  std::vector<Change> changes;
  std::optional<KeyInitializer> unseen_keys;  // What they read as. Version 1 does not say.
  std::string transit_dtype;

  int64_t row_bytes() const;  // Of all columns.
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
  // How often this step was saved again because a trainer had written to its values.
  int64_t rewrites = 0;
  int version = kFormatVersion;
  std::string stated_checksum;  // Of one that was read.

  // Of all of the above but the last, so it also tells one checkpoint from another.
  uint64_t Checksum() const;
};

// Adds the files, pieces and changes of a manifest that has only some ranges. Changes come after
// those that are there, and a file whose name is there is the same file.
void AddPart(const Manifest& part, Manifest& whole);

std::string ManifestJson(const Manifest& manifest);

// Every piece of the result lies within its file. Damage is kDataLoss, and the format of a later
// release kInvalidArgument.
absl::StatusOr<Manifest> ParseManifest(absl::string_view text);

// Whether each tensor's pieces tile it.
absl::Status CheckTiling(const Manifest& manifest);

// Refuses another model's checkpoint, with the differences.
absl::Status CheckSameModel(const Manifest& manifest, const BlockMap& map);

}  // namespace blockmap::checkpoint
