// A process of a job, on this machine or another.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace blockmap::launcher {

class Host;

struct Command {
  std::string name;                    // "pserver 0"
  std::vector<std::string> arguments;  // The first is looked up in PATH. No shell reads them.
  std::filesystem::path log;           // Standard output and error are appended to it.
  bool can_return = false;             // The others go on while it is started again.
  // Changes to the environment, of which the last counts: "NAME=value" sets, and "NAME" removes.
  std::vector<std::string> variables;
  bool is_ours = true;          // Its statuses and signals mean what they mean to blockmap.
  bool is_dismissible = false;  // It is not needed once those that are not have succeeded.
  Host* host = nullptr;         // Null for this machine.
  std::optional<int> pserver;   // Its index, if it is one.
  std::string endpoint;         // Likewise.
};

struct ProcessState {
  bool is_alive = true;
  bool is_stopped = false;
  int64_t peak_bytes = 0;
  // Once it has ended: the signal that killed it, or else 0 and its exit status.
  int fatal_signal = 0;
  int exit_status = 0;
  int64_t end_microseconds = 0;  // By the calendar clock of its machine.
  std::string host_loss;         // If set, why nothing more is known of it.
};

// Destroying it kills the process.
class Process {
 public:
  virtual ~Process() = default;

  // Learns without waiting whether it has stopped, gone on or ended. Its group ends with it, unless
  // a signal has asked them all to end: it then counts as alive until they have, or until SIGKILL.
  virtual void Poll() = 0;
  // If not negative, Poll is due whenever this can be read.
  virtual int awaited() const { return -1; }
  // To its whole group. Also wakes a stopped process, which would not act on the signal otherwise.
  virtual void Signal(int signal) = 0;
  // The encoded events that have come since the last call. Once Poll has found that the process has
  // ended, none is still on its way.
  virtual std::string TakeEventBytes() = 0;

  const ProcessState& state() const { return state_; }
  bool alive() const { return state_.is_alive; }
  bool stopped() const { return alive() && state_.is_stopped; }
  int fatal_signal() const { return state_.fatal_signal; }
  int exit_status() const { return state_.exit_status; }

 protected:
  ProcessState state_;
};

class Host {
 public:
  virtual ~Host() = default;
  // The result must not outlive the host.
  virtual absl::StatusOr<std::unique_ptr<Process>> Start(const Command& command) = 0;
};

}  // namespace blockmap::launcher
