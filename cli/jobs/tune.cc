#include <unistd.h>

#include <cerrno>
#include <iostream>
#include <memory>

#include "base/files.h"
#include "base/status.h"
#include "cli/command.h"
#include "cli/jobs/local_result.h"
#include "launcher/tuner/tuner.h"

namespace blockmap::cli {
namespace {

struct TuneArguments {
  std::string config;
  std::string out;
  tuner::TuneOptions options;
};

// The winner's `launch` takes over this process, so signals and the exit status are its own.
absl::Status Exec(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  execv(arguments[0], arguments.data());
  return FileError("run", words[0], errno);
}

absl::Status Tune(const TuneArguments& arguments) {
  tuner::TuneOptions options = arguments.options;
  options.executable = std::filesystem::read_symlink("/proc/self/exe").replace_filename("blockmap");
  options.config = arguments.config;
  options.out = arguments.out;
  ASSIGN_OR_RETURN(const tuner::TuneEnd end, tuner::Tune(options, std::cout));
  std::cout.flush();
  if (end.interruption != 0) DieOf(end.interruption);
  return end.best_command.empty() ? absl::OkStatus() : Exec(end.best_command);
}

}  // namespace

Run TuneCommand(Flags& flags) {
  const auto arguments = std::make_shared<TuneArguments>();
  tuner::TuneOptions& options = arguments->options;
  flags.Text("CONFIG", arguments->config, "A JSON file with the job, the dimensions and the limits",
             Flags::kRequired);
  flags.Text("--out", arguments->out, "The folder for trials and results; else that of CONFIG",
             Flags::kOptional);
  flags.Switch("--start-over", options.starts_over, "Discard earlier trials instead of resuming");
  flags.Switch("--retry-failed", options.retries_failed,
               "Forget the trials that failed, hung or ran out of memory");
  flags.Switch("--dry-run", options.is_dry_run, "Check CONFIG and list its settings");
  return [arguments] { return Tune(*arguments); };
}

}  // namespace blockmap::cli
