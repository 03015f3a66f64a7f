#include "launcher/tuner/plans.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/status.h"
#include "blockmap/block_map.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::tuner {
namespace {

struct Layout {
  std::string fingerprint;
  int64_t pserver_bytes = 0;
};

std::string LayoutName(const Values& values) {
  std::string name = "pservers_" + values.at(kPservers);
  if (values.contains(kMinBlockSize)) absl::StrAppend(&name, "_block_", values.at(kMinBlockSize));
  return name;
}

}  // namespace

absl::StatusOr<Plans> MakePlans(const Config& config, const std::filesystem::path& parent,
                                const std::filesystem::path& log, Runner& runner) {
  const int count = config.space.size();
  Plans plans = {.folders = std::vector<std::filesystem::path>(count)};
  for (Setting setting = 0; setting < count; ++setting) plans.forecasts.push_back({setting});
  if (config.program.empty()) return plans;

  std::map<std::filesystem::path, Layout> layouts;
  std::map<std::pair<std::string, Values>, Setting> first_settings;
  for (Setting setting = 0; setting < count; ++setting) {
    Values values = config.space.ValuesOf(setting);
    const std::filesystem::path folder = parent / LayoutName(values);
    if (!layouts.contains(folder)) {
      RETURN_IF_ERROR(runner.RunToSuccess(TranspileWords(config, setting, folder), log));
      ASSIGN_OR_RETURN(const BlockMap map, ReadBlockMap(folder));
      plans.model_fingerprint = map.model_fingerprint;
      layouts[folder] = {map.fingerprint, std::ranges::max(map.pserver_memory_bytes)};
    }
    const Layout& layout = layouts[folder];
    // Many block sizes give one cut, and on one pserver all do.
    values.erase(kMinBlockSize);
    const auto first = first_settings.try_emplace({layout.fingerprint, values}, setting).first;
    plans.folders[setting] = folder;
    plans.forecasts[setting] = {first->second, layout.pserver_bytes};
  }
  return plans;
}

absl::Status MovePlans(Plans& plans, const std::filesystem::path& parent) {
  if (plans.folders[0].empty()) return absl::OkStatus();
  RETURN_IF_ERROR(FileSystem::Real().Remove(parent));
  RETURN_IF_ERROR(FileSystem::Real().Rename(plans.folders[0].parent_path(), parent));
  for (std::filesystem::path& folder : plans.folders) folder = parent / folder.filename();
  return absl::OkStatus();
}

}  // namespace blockmap::tuner
