#include "cli/clean_up.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <memory>

#include "base/lifeline.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::cli {
namespace {

absl::Status RemoveAfterScript(const std::filesystem::path& folder) {
  if (!folder.filename().string().starts_with("blockmap-script-")) {
    return BadInput(Quote(folder.string()), " is not the temporary folder of a script");
  }
  // A scheduler sends these to every process of a job, and this one must be the last to go.
  for (const int signal : {SIGHUP, SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);
  AwaitEndOfScript();
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  // A command that was writing there may make the folder again. Each such command holds the pipe's
  // writing end, so this read returns when the last one has exited.
  char byte = 0;
  TEMP_FAILURE_RETRY(read(STDIN_FILENO, &byte, 1));
  std::filesystem::remove_all(folder, ignored);
  return absl::OkStatus();
}

}  // namespace

Run CleanUpCommand(Flags& flags) {
  const auto folder = std::make_shared<std::string>();
  flags.Text("FOLDER", *folder, "What to remove once the script has ended", Flags::kRequired);
  return [folder] { return RemoveAfterScript(*folder); };
}

}  // namespace blockmap::cli
