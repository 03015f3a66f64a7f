// What a subcommand's file provides. Only main.cc includes the flag library, which is slow to
// compile.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace blockmap::cli {

// Declares a subcommand's arguments. A name without dashes is positional. A target's value at the
// time of the call is its default.
class Flags {
 public:
  enum Need { kOptional, kRequired };

  virtual ~Flags() = default;
  // The heading in --help of the flags that are declared from now on.
  virtual void Group(const char* heading) = 0;
  virtual void Text(const char* name, std::string& target, const char* help, Need need) = 0;
  virtual void Texts(const char* name, std::vector<std::string>& target, const char* help,
                     Need need) = 0;
  // A decimal whole number, of at least `least`.
  virtual void Number(const char* name, std::optional<int64_t>& target, int64_t least,
                      const char* help, Need need) = 0;
  virtual void Choice(const char* name, std::string& target, std::vector<std::string> choices,
                      const char* help) = 0;
  virtual void Switch(const char* name, bool& target, const char* help) = 0;
  // One value each time that it is given.
  virtual void Repeated(const char* name, std::vector<std::string>& target, const char* help) = 0;
  // The words after "--", untouched.
  virtual void Rest(const char* name, std::vector<std::string>& target, const char* help) = 0;
  // Gets each flag that was given: its name, and then its value if it takes one.
  virtual void Record(std::vector<std::vector<std::string>>& target) = 0;
};

// Runs a subcommand once its flags are parsed. kInvalidArgument exits with 2, other failures
// with 1.
using Run = std::function<absl::Status()>;

Run TranspileCommand(Flags& flags);
Run VerifyCommand(Flags& flags);
Run InspectCommand(Flags& flags);
Run DiffCommand(Flags& flags);
Run ExportCommand(Flags& flags);

// Those of jobs/. They are linked into blockmap-runtime alone, and are null in blockmap.
[[gnu::weak]] Run TrainCommand(Flags& flags);
[[gnu::weak]] Run LaunchCommand(Flags& flags);
[[gnu::weak]] Run AgentCommand(Flags& flags);
[[gnu::weak]] Run TuneCommand(Flags& flags);
[[gnu::weak]] Run PserverCommand(Flags& flags);
[[gnu::weak]] Run TrainerCommand(Flags& flags);
[[gnu::weak]] Run ServeCommand(Flags& flags);
[[gnu::weak]] Run StatusCommand(Flags& flags);
[[gnu::weak]] Run ResizeCommand(Flags& flags);
[[gnu::weak]] Run CredentialsCommand(Flags& flags);
[[gnu::weak]] Run BenchCommand(Flags& flags);
[[gnu::weak]] Run BenchTrainerCommand(Flags& flags);

}  // namespace blockmap::cli
