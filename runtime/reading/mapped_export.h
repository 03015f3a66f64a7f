// An export, and the deltas that follow it, as steps to read.
#pragma once

#include <filesystem>

#include "runtime/reading/step.h"

namespace blockmap::reading {

struct ExportFile {
  // Checks every byte. Absent for a file without an export's metadata, such as one of version 1.
  static absl::StatusOr<std::optional<ExportFile>> Open(const std::filesystem::path& path);

  TensorFile tensors;
  checkpoint::ExportNotes notes;
};

// A whole export is mapped, and `loaded` is of no account. A delta must follow `loaded`, which may
// be null, and its rows are copied. Every error is kInvalidArgument, and names the file.
absl::StatusOr<std::shared_ptr<const Step>> StepOf(const ExportFile& file, const Step* loaded);

}  // namespace blockmap::reading
