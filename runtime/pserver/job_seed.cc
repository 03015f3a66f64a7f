#include "runtime/pserver/job_seed.h"

#include <vector>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"

namespace blockmap::pserver {

// What cannot be read is passed over here, and reported when the job loads it.
std::optional<uint64_t> SavedSeed(const CheckpointOptions& options) {
  std::vector<std::filesystem::path> sources;
  if (const auto labels = checkpoint::List(options.folder); labels.ok()) {
    for (const checkpoint::Label& label : *labels) sources.push_back(options.folder / label.Text());
  }
  if (sources.empty() && !options.continue_from.empty()) {
    if (const auto path = checkpoint::Locate(options.continue_from); path.ok()) {
      sources.push_back(*path);
    }
  }
  for (const std::filesystem::path& source : sources) {
    const absl::StatusOr<checkpoint::Manifest> manifest = checkpoint::ReadManifest(source);
    if (!manifest.ok()) continue;
    if (manifest->tables.empty()) return std::nullopt;
    // A job without --seed had 0 before checkpoints recorded it.
    return manifest->tables.begin()->second.seed.value_or(0);
  }
  return std::nullopt;
}

}  // namespace blockmap::pserver
