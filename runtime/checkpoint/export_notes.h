// What an export says of itself, in its file's metadata. docs/serving.md defines it.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "plan/key_initializer.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::checkpoint {

// Version 1 has no notes.
inline constexpr int kExportVersion = 2;

struct StepId {
  int64_t step = 0;
  // A hash of a sample of the values. It tells this step from that of another run, and no layout
  // changes it.
  std::string id;

  bool operator==(const StepId&) const = default;
};

struct ExportedTable {
  DataType dtype = proto::VarType::FP32;  // In training. The file may have fewer bits.
  Shape shape;                            // A hashed table's is that of a row.
  bool is_hashed = false;
  std::string transit_dtype;
  std::optional<KeyInitializer> unseen_keys;
};

struct ExportNotes {
  std::string model_fingerprint;
  StepId step;
  std::optional<StepId> since;  // For a delta.
  std::map<std::string, ExportedTable> tables;
  std::map<std::string, std::string> checksums;  // Of each tensor.
};

// `values` is the StableHash of its bytes.
std::string TensorChecksum(const TensorHeading& heading, uint64_t values);

std::string NotesText(const ExportNotes& notes);

// Absent for a file that has none of ours. With `checks_values` it reads every byte of the file.
absl::StatusOr<std::optional<ExportNotes>> ReadExportNotes(const TensorFile& file,
                                                           bool checks_values);

}  // namespace blockmap::checkpoint
