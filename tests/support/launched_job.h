// Jobs that `blockmap launch` starts.
#pragma once

#include "tests/support/line_job.h"

namespace blockmap::test {

using Words = std::vector<std::string>;

// Values that a shell, a flag library or Kubernetes might change, as --params and as what arrives.
struct OddParams {
  // With `is_utf8` false, any bytes but NUL.
  static OddParams Draw(int seed, bool is_utf8);

  std::string text;
  Words words;
};

class LaunchedJob : public LineJob {
 protected:
  LaunchedJob() { Plan(2, 2); }

  // Unless flags say otherwise, with the plan in `run_` and the logs in `logs_`.
  Words LaunchWords(const Words& command, const FlagValues& flags = {}) const;
  Outcome Launch(const Words& command, const FlagValues& flags = {}) const {
    return RunBlockmap(LaunchWords(command, flags));
  }
  // Our trainer, which writes `weights_`.
  Words Trainer(const FlagValues& flags = {}) const;
  // The script finds the scratch folder in $0.
  Words Script(const std::string& text) const { return {"sh", "-c", text, scratch_.path()}; }
  // A script that writes its arguments to the file "arguments.<role>.<index>", for ArgumentsOf.
  Words Recorder() const;
  Words ArgumentsOf(const std::string& role_and_index) const;

  std::string Text(const std::string& in_scratch) const;
  std::filesystem::path WriteScript(const std::string& name, const std::string& text) const;
  // Waits for a script to write a process id there.
  pid_t ProcessIn(const std::string& in_scratch) const;

  const std::filesystem::path logs_ = scratch_ / "log";
};

// A zombie counts as gone, since nobody may be there to reap it.
bool IsGone(pid_t process);

}  // namespace blockmap::test
