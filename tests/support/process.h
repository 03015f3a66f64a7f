// Runs the `blockmap` executable as a user would.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "tests/support/locations.h"

namespace blockmap::test {

struct Outcome {
  int status = -1;  // The exit status, or 128 plus the signal that ended the process.
  std::string out;
  std::string err;
};

// Runs in the background, and is killed if it outlives this or the test. No shell is involved, and
// standard input is empty.
class Process {
 public:
  // `variables` are "NAME=value". Paddle's variables are not inherited.
  explicit Process(const std::vector<std::string>& arguments,
                   const std::vector<std::string>& variables = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  std::string ErrSoFar() const;
  // Kills a process that misses the deadline of Eventually, and fails the test.
  Outcome Wait();

 private:
  ScratchFolder scratch_;  // For its output: files, unlike pipes, cannot fill up while we wait.
  pid_t pid_ = 0;
};

Outcome RunBlockmap(const std::vector<std::string>& arguments);

// Those of `train` are in the order in which they were started: pservers, then trainers.
std::vector<pid_t> ChildrenOf(pid_t parent);

// Whether `condition` came true within a deadline that only a hang should miss.
bool Eventually(const std::function<bool()>& condition);

}  // namespace blockmap::test
