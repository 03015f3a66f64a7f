// Runs commands of blockmap, one at a time, as children that cannot outlive the tuner.
#pragma once

#include <filesystem>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "launcher/process/signal_watch.h"
#include "launcher/tuner/command_lines.h"

namespace blockmap::tuner {

// While one lives, Ctrl-C, SIGTERM and SIGHUP end the running command, and every call then fails.
class Runner {
 public:
  explicit Runner(std::filesystem::path executable) : executable_(std::move(executable)) {}

  // Returns the exit status, or 128 plus a signal. Asks `should_stop` many times a second, until it
  // says so; the command then gets SIGTERM.
  absl::StatusOr<int> Run(const Words& words, const std::filesystem::path& log,
                          absl::FunctionRef<bool()> should_stop);
  // Begins `log` anew. If the command fails, so does this, with the command's message.
  absl::Status RunToSuccess(const Words& words, const std::filesystem::path& log);

  const std::filesystem::path& executable() const { return executable_; }
  // The first signal that has come, or 0.
  int Interruption();

 private:
  // Whether a signal ended the wait.
  bool Wait(std::chrono::milliseconds most);

  std::filesystem::path executable_;
  launcher::SignalWatch signals_;
  int interruption_ = 0;
};

}  // namespace blockmap::tuner
