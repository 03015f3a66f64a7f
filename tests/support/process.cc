#include "tests/support/process.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"

namespace blockmap::test {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

bool IsPaddleVariable(absl::string_view variable) {
  return std::ranges::any_of(
      std::array{"PADDLE_", "BLOCKMAP_CREDENTIALS=", "POD_IP=", "TRAINERS=", "TRAINING_ROLE="},
      [&](const char* start) { return absl::StartsWith(variable, start); });
}

FileDescriptor Open(const std::filesystem::path& path, int flags) {
  FileDescriptor file(open(path.c_str(), flags | O_CLOEXEC, 0600));
  CHECK_GE(file.get(), 0);
  return file;
}

}  // namespace

Process::Process(const std::vector<std::string>& arguments,
                 const std::vector<std::string>& variables) {
  std::vector<std::string> words = {BlockmapBinary().string()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<std::string> environment = variables;  // The first of a name counts.
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!IsPaddleVariable(*variable)) environment.emplace_back(*variable);
  }
  const std::vector<char*> argv = Pointers(words);
  const std::vector<char*> envp = Pointers(environment);
  const FileDescriptor in = Open("/dev/null", O_RDONLY);
  const FileDescriptor out = Open(scratch_ / "out", O_WRONLY | O_CREAT);
  const FileDescriptor err = Open(scratch_ / "err", O_WRONLY | O_CREAT);
  pid_ = fork();
  CHECK_GE(pid_, 0);
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(in.get(), STDIN_FILENO);
  dup2(out.get(), STDOUT_FILENO);
  dup2(err.get(), STDERR_FILENO);
  std::signal(SIGHUP, SIG_DFL);  // The tests may run under nohup.
  execve(argv[0], argv.data(), envp.data());
  _exit(127);
}

Process::~Process() {
  if (pid_ == 0) return;
  Signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Process::Signal(int signal) const { CHECK(pid_ > 0 && kill(pid_, signal) == 0); }

std::string Process::ErrSoFar() const { return ReadFile(scratch_ / "err").value(); }

Outcome Process::Wait() {
  CHECK_GT(pid_, 0);
  int status = 0;
  if (!Eventually([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) {
    ADD_FAILURE() << "a process hangs, having logged:\n" << ErrSoFar();
    Signal(SIGKILL);
    waitpid(pid_, &status, 0);
  }
  pid_ = 0;
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          .out = ReadFile(scratch_ / "out").value(),
          .err = ErrSoFar()};
}

Outcome RunBlockmap(const std::vector<std::string>& arguments) { return Process(arguments).Wait(); }

std::vector<pid_t> ChildrenOf(pid_t parent) {
  const std::string list =
      ReadFile(absl::StrCat("/proc/", parent, "/task/", parent, "/children")).value();
  std::vector<pid_t> children;
  for (const absl::string_view pid : absl::StrSplit(list, ' ', absl::SkipWhitespace())) {
    children.push_back(std::stoi(std::string(pid)));
  }
  return children;
}

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace blockmap::test
