// One process that cannot outlive its parent.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"
#include "base/event_channel.h"
#include "base/files.h"
#include "launcher/process/log_pipe.h"
#include "launcher/process/memory_watch.h"
#include "launcher/process/process.h"

namespace blockmap::launcher {

// Leads a process group of its own, so that a terminal's Ctrl-C reaches only the parent, and a
// signal from the parent reaches whatever the child has started.
class Child final : public Process {
 public:
  // Descriptors to take the place of the usual ones.
  struct Streams {
    int log = -1;
    int talk = -1;  // For standard input and output.
  };

  // The kernel kills the child when the calling thread ends, and its group when this process does,
  // however that happens.
  static absl::StatusOr<Child> Start(const Command& command);
  static absl::StatusOr<Child> Start(const Command& command, Streams streams);

  Child(Child&& other) noexcept;
  Child& operator=(Child&&) = delete;
  ~Child() override;  // Kills it, and waits.

  void Poll() override;
  int awaited() const override { return log_pipe_ ? log_pipe_->awaited() : -1; }
  void Signal(int signal) override;
  std::string TakeEventBytes() override { return events_.ReadNew(); }

 private:
  Child(pid_t pid, FileDescriptor lifeline, EventReader events);
  void Reap();

  pid_t pid_;
  FileDescriptor lifeline_;
  EventReader events_;
  MemoryWatch memory_;
  std::optional<LogPipe> log_pipe_;  // For a command that is not ours.
  bool waits_for_group_ = false;
};

struct Pipe {
  FileDescriptor reader;  // It does not block.
  FileDescriptor writer;
};
absl::StatusOr<Pipe> MakeOutputPipe();

// Lets this process hold a few descriptors for each of a job's processes or hosts.
void AllowFilesForAJob();

}  // namespace blockmap::launcher
