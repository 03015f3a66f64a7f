// Keeps a log out of a process's reach: a script's `> /dev/stderr` would empty a file.
#pragma once

#include <utility>

#include "base/files.h"

namespace blockmap::launcher {

class LogPipe {
 public:
  // `reader` must not block.
  LogPipe(FileDescriptor reader, FileDescriptor log)
      : reader_(std::move(reader)), log_(std::move(log)) {}

  // Appends what is in the pipe to the log.
  void Drain();
  // Negative once every writer has closed the pipe.
  int awaited() const { return is_open_ ? reader_.get() : -1; }

 private:
  FileDescriptor reader_;
  FileDescriptor log_;
  bool is_open_ = true;
};

}  // namespace blockmap::launcher
