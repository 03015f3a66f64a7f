#include "launcher/process/process_list.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

std::vector<pid_t> AllProcesses() {
  std::vector<pid_t> processes;
  std::error_code error;
  for (fs::directory_iterator entry("/proc", error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (pid_t process = 0; absl::SimpleAtoi(entry->path().filename().string(), &process)) {
      processes.push_back(process);
    }
  }
  return processes;
}

bool IsLiving(pid_t process) {
  std::ifstream status(absl::StrCat("/proc/", process, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("State:")) return !line.starts_with("State:\tZ");
  }
  return false;
}

bool HasVariable(pid_t process, const std::string& variable) {
  std::ifstream variables(absl::StrCat("/proc/", process, "/environ"));
  for (std::string each; std::getline(variables, each, '\0');) {
    if (each == variable) return true;
  }
  return false;
}

}  // namespace

bool GroupHasLivingMember(pid_t group) {
  return std::ranges::any_of(AllProcesses(), [&](pid_t process) {
    return getpgid(process) == group && IsLiving(process);
  });
}

void KillProcessesWith(const std::string& variable) {
  // One of them may be forking meanwhile.
  constexpr int kMaxRounds = 100;
  for (int round = 0; round < kMaxRounds; ++round) {
    bool has_found = false;
    for (const pid_t process : AllProcesses()) {
      if (HasVariable(process, variable)) has_found |= kill(process, SIGKILL) == 0;
    }
    if (!has_found) return;
    usleep(1000);
  }
}

}  // namespace blockmap::launcher
