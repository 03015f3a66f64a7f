// What the user sees of a running job, and of a finished one.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/event.h"
#include "launcher/local/run_folder.h"
#include "launcher/supervise/log_files.h"

namespace blockmap::launcher {

// Follows one process's JSON Lines file.
class MetricsFollower {
 public:
  struct Latest {
    int64_t step = 0;
    int64_t total_steps = 0;
    int64_t eta_seconds = 0;
    double loss = 0;
    double ips = 0;
    int64_t samples = 0;  // Those that `loss` is the mean of.
    int64_t all_samples = 0;
    int64_t evaluated_samples = 0;
    std::vector<std::pair<std::string, double>> evaluation;
  };

  explicit MetricsFollower(std::filesystem::path path) : lines_(std::move(path)) {}
  const Latest& Update();

 private:
  LineFollower lines_;
  Latest latest_;
};

// Passes on trainer 0's log, and what the pservers say of waiting, epochs and checkpoints. On a
// terminal one line that is redrawn takes the place of the lines of steps and evaluations.
class Progress {
 public:
  Progress(const RunFolder& run, std::ostream& out);

  // Whether a process's event is one to give to Refresh.
  static bool Shows(const Event& event);

  // Any thread may call it. That pserver then speaks for the job's speed, and of its waits.
  void set_coordinator(int pserver) { coordinator_ = pserver; }

  // `columns` is the terminal's width, and absent if `out` is no terminal.
  void Refresh(std::span<const Event> events, std::optional<int> columns);
  // Leaves the cursor at the start of a line.
  void Finish();

 private:
  const RunFolder& run_;
  std::ostream& out_;
  std::atomic<int> coordinator_ = 0;
  int followed_ = 0;  // The pserver of `pserver_`.
  MetricsFollower trainer_;
  MetricsFollower pserver_;
  std::string drawn_;
};

// The width of the terminal at `descriptor`, if it is one that can redraw a line.
std::optional<int> TerminalColumns(int descriptor);

// Some lines on the steps, samples, loss, evaluation and files of a run that has succeeded.
std::string RunSummary(const RunFolder& run, int pservers, int trainers, double seconds,
                       bool was_unbroken = true);

}  // namespace blockmap::launcher
