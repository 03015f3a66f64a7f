#include "launcher/tuner/best_folder.h"

#include "base/files.h"
#include "base/output_paths.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/folder_lock.h"
#include "launcher/process/shell.h"
#include "runtime/tensors/file_system.h"

namespace blockmap::tuner {

namespace fs = std::filesystem;
namespace {

// Empty if the trainer sends its own.
fs::path BestPlan(const Config& config) {
  return config.program.empty() ? "" : config.best_folder / "plan";
}

}  // namespace

absl::Status CheckBestFolder(const fs::path& folder) {
  RETURN_IF_ERROR(
      InContext("best_cfg_dir: cannot write the winner's files", CheckCanWriteFolder(folder)));
  return launcher::FolderLock::CheckIsFree(
      folder / launcher::kJobLockFile,
      BadInput("a job is running in ", Quote(folder.string()),
               "; wait for it, or give another --out or best_cfg_dir"));
}

std::string BestCommandText(const Config& config, Setting setting) {
  const auto line = [](const Words& words) { return "blockmap " + launcher::ShellLine(words); };
  const fs::path plan = BestPlan(config);
  return (plan.empty() ? "" : line(TranspileWords(config, setting, plan)) + "\n") +
         line(LaunchWords(config, config.best_stage, setting, plan, config.best_folder));
}

absl::StatusOr<Words> WriteBestFolder(const Config& config, Setting winner, Runner& runner,
                                      const fs::path& scratch_log) {
  const fs::path& folder = config.best_folder;
  RETURN_IF_ERROR(FileSystem::Real().CreateFolder(folder));
  const fs::path plan = BestPlan(config);
  if (!plan.empty()) {
    RETURN_IF_ERROR(runner.RunToSuccess(TranspileWords(config, winner, plan), scratch_log));
  }
  Words words = LaunchWords(config, config.best_stage, winner, plan, folder);
  words.insert(words.begin(), runner.executable());

  const fs::path script = folder / kBestScript;
  RETURN_IF_ERROR(WriteFile(
      script, absl::StrCat("#!/usr/bin/env bash\n# The best setting: ", config.space.Text(winner),
                           "\ncd ", launcher::ShellWord(fs::current_path().string()),
                           " || exit\nexec ", launcher::ShellLine(words), " \"$@\"\n")));
  std::error_code unsupported;  // `bash command.sh` works all the same.
  fs::permissions(script, fs::perms::owner_exec, fs::perm_options::add, unsupported);
  return words;
}

}  // namespace blockmap::tuner
