#include "launcher/job/epoch_folder.h"

#include <map>

#include "absl/strings/numbers.h"
#include "base/exists.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/map_json.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

// The folder may be the user's working folder, whose own epochs are those of training.
bool HoldsAMap(const fs::path& file) {
  return ReadFileStart(file, 64).value_or("").starts_with(R"({"format": "blockmap",)");
}

absl::Status SetEpochsAside(const fs::path& folder) {
  const std::vector<fs::path> files = EpochFiles(folder);
  if (files.empty()) return absl::OkStatus();
  fs::path aside;
  for (int n = 1; aside.empty() || Exists(aside); ++n) {
    aside = folder / kEpochsFolder / "earlier" / absl::StrCat(n);
  }
  RETURN_IF_ERROR(FileSystem::Real().CreateFolder(aside));
  for (const fs::path& file : files) {
    // A copy also works on an object store, where nothing can be renamed.
    ASSIGN_OR_RETURN(const std::string text, ReadFile(file));
    RETURN_IF_ERROR(WriteFile(aside / file.filename(), text));
    if (std::error_code error; !fs::remove(file, error)) {
      return FileError("move", file, error.value());
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<fs::path> EpochFiles(const fs::path& folder) {
  std::map<int64_t, fs::path> by_number;
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder / kEpochsFolder, absent)) {
    int64_t number = 0;
    if (absl::SimpleAtoi(entry.path().stem().string(), &number) &&
        entry.path().filename() == absl::StrCat(number, ".json") && HoldsAMap(entry.path())) {
      by_number[number] = entry.path();
    }
  }
  std::vector<fs::path> files;
  files.reserve(by_number.size());
  for (const auto& each : by_number) files.push_back(each.second);
  return files;
}

absl::Status WriteEpoch(const fs::path& folder, int64_t number, const BlockMap& map) {
  if (number == 1) RETURN_IF_ERROR(SetEpochsAside(folder));
  RETURN_IF_ERROR(FileSystem::Real().CreateFolder(folder / kEpochsFolder));
  const fs::path file = folder / kEpochsFolder / absl::StrCat(number, ".json");
  if (Exists(file) && !HoldsAMap(file)) {
    return BadInput(Quote(file.string()), " is not a block map, so that epoch's is not kept");
  }
  return WriteWhole(file, [&](const fs::path& part) { return WriteFile(part, BlockMapJson(map)); });
}

}  // namespace blockmap::launcher
