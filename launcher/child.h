// One process that cannot outlive its parent.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace blockmap::launcher {

struct Command {
  std::string name;                    // "pserver 0"
  std::vector<std::string> arguments;  // The executable's path comes first. No shell reads them.
  std::filesystem::path log;           // Standard output and error are appended to it.
  bool can_return = false;             // The others go on while it is started again.
};

// Leads a process group of its own, so that a terminal's Ctrl-C reaches only the parent, and a
// signal from the parent reaches whatever the child has started.
class Child {
 public:
  // The kernel kills the child when the calling thread ends, however that happens.
  static absl::StatusOr<Child> Start(const Command& command);

  Child(Child&& other) noexcept;
  Child& operator=(Child&&) = delete;
  ~Child();  // Kills it, and waits.

  // Learns without waiting whether it has stopped, gone on or ended. Its group ends with it.
  void Poll();
  // Also wakes a stopped child, which would not act on the signal otherwise.
  void Signal(int signal) const;

  bool alive() const { return pid_ > 0; }
  bool stopped() const { return alive() && stopped_; }
  // Once it has ended: the signal that killed it, or else 0 and its exit status.
  int fatal_signal() const { return fatal_signal_; }
  int exit_status() const { return exit_status_; }

 private:
  explicit Child(pid_t pid) : pid_(pid) {}
  void Reap();

  pid_t pid_;
  bool stopped_ = false;
  int fatal_signal_ = 0;
  int exit_status_ = 0;
};

}  // namespace blockmap::launcher
