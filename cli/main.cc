#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <new>
#include <span>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/event_channel.h"
#include "base/files.h"
#include "base/log.h"
#include "base/nearest.h"
#include "base/open_files.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/clean_up.h"
#include "cli/command.h"
#include "cli/verbosity.h"

namespace blockmap::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;
// Not the hard limit, since children inherit it, and some programs close every possible descriptor.
constexpr uint64_t kWantedOpenFiles = 1 << 16;
// For a command's first steps, such as looking up a host, whose errors would name another cause.
constexpr int kMinSpareFiles = 8;

struct Command {
  const char* name;
  const char* summary;  // Empty for one that only blockmap itself runs.
  Run (*declare)(Flags&);
  const char* example = nullptr;  // What follows the command's name.
};

constexpr std::array kCommands = {
    Command{"transpile", "Turn a one-process training program into a plan", TranspileCommand,
            "main.json --startup startup.json --pservers 2 --trainers 2 --out plan"},
    Command{"verify", "Check that a plan or a checkpoint is whole", VerifyCommand, "plan"},
    Command{"inspect", "Show a plan, map, program or checkpoint, or compare logs", InspectCommand,
            "plan --html map.html"},
    Command{"diff", "List what moves between two block maps", DiffCommand, "old-plan new-plan"},
    Command{"train", "Transpile, and run the whole job on this machine", TrainCommand,
            "main.pb --startup startup.pb --pservers 2 --trainers 2 --data train.safetensors "
            "--batch-size 64 --out run"},
    Command{"launch", "Start pservers and your trainers, here or on a cluster", LaunchCommand,
            "--pservers 2 --trainers 4 -- python train.py"},
    Command{"tune", "Find the fastest layout that fits, by short trials", TuneCommand, "tune.json"},
    Command{"pserver", "Run one pserver of a plan", PserverCommand, "plan --index 0"},
    Command{"trainer", "Run one built-in trainer of a plan", TrainerCommand,
            "plan --rank 0 --data train.safetensors --batch-size 64"},
    Command{"status", "Ask a running job for its step and whom it waits for", StatusCommand, "log"},
    Command{"resize", "Give a running job more or fewer pservers", ResizeCommand,
            "log --pservers 3"},
    Command{"export", "Write a checkpoint's variables whole", ExportCommand,
            "checkpoints --out weights.safetensors"},
    Command{"serve", "Start read-only pservers that follow a folder of checkpoints", ServeCommand,
            "checkpoints --pservers 2"},
    Command{"credentials", "Make the file that lets a job's processes in", CredentialsCommand,
            "job.credentials"},
    Command{"bench", "Time the steps of a standard workload on this machine", BenchCommand,
            "--workload sparse --pservers 2 --trainers 2"},
    Command{"bench-trainer", "", BenchTrainerCommand},
    Command{"agent", "", AgentCommand},
    Command{"clean-up", "", CleanUpCommand},
};

class SubcommandFlags final : public Flags {
 public:
  explicit SubcommandFlags(CLI::App& app) : app_(app) {}

  void Group(const char* heading) override { app_.option_defaults()->group(heading); }
  void Text(const char* name, std::string& target, const char* help, Need need) override {
    CLI::Option* option =
        app_.add_option(name, target, help)->required(need == kRequired)->capture_default_str();
    if (need == kRequired || !target.empty() || name[0] != '-') return;
    // It would pass for a flag that was left out, and is more likely an unset shell variable.
    option->each([name = std::string(name, std::strcspn(name, ","))](const std::string& value) {
      if (value.empty() && !name.ends_with("resources")) {
        throw CLI::ValidationError(name + " is empty; give it a value, or leave it out");
      }
    });
  }
  void Texts(const char* name, std::vector<std::string>& target, const char* help,
             Need need) override {
    app_.add_option(name, target, help)->required(need == kRequired);
  }
  void Number(const char* name, std::optional<int64_t>& target, int64_t least, const char* help,
              Need need) override {
    // CLI11's own conversion would read 010 as eight.
    const std::string first_name(name, std::strcspn(name, ","));
    const auto parse = [first_name, least, &target](const std::string& text) {
      int64_t number = 0;
      if (!absl::SimpleAtoi(text, &number) || number < least) {
        throw CLI::ValidationError(first_name,
                                   absl::StrCat("give a whole number of at least ", least));
      }
      target = number;
    };
    CLI::Option* option = app_.add_option_function<std::string>(name, parse, help);
    option->type_name("N")->required(need == kRequired);
    if (target) option->default_str(absl::StrCat(*target));
  }
  void Choice(const char* name, std::string& target, std::vector<std::string> choices,
              const char* help) override {
    app_.add_option(name, target, help)
        ->type_name("")
        ->check(CLI::IsMember(std::move(choices)))
        ->capture_default_str();
  }
  void Switch(const char* name, bool& target, const char* help) override {
    app_.add_flag(name, target, help);
  }
  void Repeated(const char* name, std::vector<std::string>& target, const char* help) override {
    const auto take = [&target](const CLI::results_t& values) {
      target = values;
      return true;
    };
    app_.add_option(name, CLI::callback_t(take), help)->type_name("TEXT")->take_all();
  }
  void Rest(const char* name, std::vector<std::string>& target, const char* help) override {
    // CLI11 would cut up a word in brackets. It only gets those that lack their "--".
    const auto refuse = [name](const std::vector<std::string>& words) {
      throw CLI::ValidationError(name, "write -- before it; " + Quote(words[0]) + " has none");
    };
    app_.add_option_function<std::vector<std::string>>(name, refuse, help);
    rest_ = &target;
  }
  void Record(std::vector<std::vector<std::string>>& target) override {
    app_.final_callback([&app = app_, &target] {
      for (const CLI::Option* option : app.get_options()) {
        if (option->get_expected_min() > 0) {
          for (const std::string& value : option->results()) {
            target.push_back({option->get_name(), value});
          }
        } else if (option->count() > 0 && option->as<bool>()) {
          target.push_back({option->get_name()});
        }
      }
    });
  }

  // Leaves the words that are for CLI11, with dashes in place of underscores in flags' names. It
  // would take the value of an unknown flag for a positional, and complain of that.
  absl::Status Prepare(std::vector<std::string>& words) const {
    const auto end = std::ranges::find(words, "--");
    bool is_value = false;
    for (std::string& word : std::span(words.begin() + 1, end)) {
      if (std::exchange(is_value, false)) continue;
      if (!word.starts_with('-') || word == "-") {
        if (rest_ != nullptr) break;  // A command that lacks its "--", with flags of its own.
        continue;
      }
      const std::string typed = word.substr(0, word.find('='));
      const std::string name = absl::StrReplaceAll(typed, {{"_", "-"}});
      const CLI::Option* option = app_.get_option_no_throw(name);
      if (option == nullptr) {
        return BadInput(app_.get_name(), " has no flag ", Quote(typed), "; ", Hint(name));
      }
      word.replace(0, name.size(), name);
      is_value = option->get_expected_min() > 0 && word == name;
    }
    if (rest_ != nullptr && end != words.end()) {
      rest_->assign(end + 1, words.end());
      words.erase(end, words.end());
    }
    return absl::OkStatus();
  }

 private:
  std::string Hint(absl::string_view name) const {
    std::vector<absl::string_view> known;
    for (const CLI::Option* option : app_.get_options()) {
      known.insert(known.end(), option->get_lnames().begin(), option->get_lnames().end());
    }
    name.remove_prefix(std::min(name.find_first_not_of('-'), name.size()));
    const absl::string_view nearest = Nearest(name, known);
    return nearest.empty() ? "--help lists its flags" : absl::StrCat("the nearest is --", nearest);
  }

  CLI::App& app_;
  std::vector<std::string>* rest_ = nullptr;
};

void LogExit(absl::string_view reason) { Log(Event::Kind::kExit, "blockmap", reason); }

int Report(const absl::Status& status) {
  if (!status.ok()) {
    LogExit(status.message());
    return absl::IsInvalidArgument(status) ? kBadInput : kFailed;
  }
  if (!std::cout.flush()) {
    LogExit("cannot write to standard output");
    return kFailed;
  }
  return 0;
}

// Loading the runtime's libraries takes a quarter as long as transpiling a large model. So the
// commands that need them are in a second executable, which takes over this process.
absl::Status HandOverToRuntime(char** argv) {
  const std::filesystem::path runtime =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("blockmap-runtime");
  execv(runtime.c_str(), argv);
  return InContext("blockmap-runtime must lie beside blockmap", FileError("run", runtime, errno));
}

int Main(int argc, char** argv) {
  // It asks for a checkpoint, and must kill no process that has none to save, or none yet.
  std::signal(SIGUSR1, SIG_IGN);
  InitProcessLogging(argc > 1 ? argv[1] : "blockmap");
  RaiseOpenFileLimit(kWantedOpenFiles);
  CLI::App app("A parameter-server transpiler and runtime for PyTorch and Paddle.", "blockmap");
  app.set_version_flag("--version", "blockmap " BLOCKMAP_VERSION);
  app.require_subcommand(0, 1);
  std::vector<std::pair<CLI::App*, Run>> runs;
  VerbosityFlags verbosity;
  std::vector<std::string> words(argv + std::min(argc, 1), argv + argc);
  for (const Command& command : kCommands) {
    CLI::App* subcommand = app.add_subcommand(command.name, command.summary);
    if (*command.summary == '\0') subcommand->group("");
    const bool is_chosen = argc > 1 && subcommand->check_name(argv[1]);
    if (command.declare == nullptr) {
      if (is_chosen) return Report(HandOverToRuntime(argv));
      continue;
    }
    if (command.example != nullptr) {
      subcommand->footer(absl::StrCat("Example:\n  blockmap ", command.name, " ", command.example));
    }
    SubcommandFlags flags(*subcommand);
    runs.emplace_back(subcommand, command.declare(flags));
    flags.Group("Logging");
    verbosity.Declare(flags);
    if (!is_chosen) continue;
    if (const absl::Status status = flags.Prepare(words); !status.ok()) return Report(status);
  }
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::ParseError& error) {
    if (EventWriter::OfThisProcess().replaces_log() && error.get_exit_code() != 0) {
      return Report(BadInput(error.what()));
    }
    return app.exit(error) == 0 ? 0 : kBadInput;
  }
  for (const auto& [subcommand, run] : runs) {
    if (!subcommand->parsed()) continue;
    if (const absl::Status status = verbosity.Apply(); !status.ok()) return Report(status);
    const absl::Status has_files = CheckCanOpenFiles(kMinSpareFiles);
    return Report(has_files.ok() ? run() : has_files);
  }
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace
}  // namespace blockmap::cli

int main(int argc, char** argv) {
  try {
    return blockmap::cli::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    blockmap::cli::LogExit("out of memory");
  } catch (const std::exception& error) {
    blockmap::cli::LogExit(error.what());
  }
  return blockmap::cli::kFailed;
}
