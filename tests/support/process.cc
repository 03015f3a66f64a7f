#include "tests/support/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>

#include "tests/support/locations.h"
#include "transpiler/base/files.h"
#include "transpiler/base/status.h"

namespace blockmap::test {

Outcome RunBlockmap(const std::vector<std::string>& arguments) {
  std::vector<std::string> words = {BlockmapBinary().string()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  // Files, unlike pipes, cannot fill up while we wait.
  const ScratchFolder scratch;
  const std::filesystem::path out = scratch / "out";
  const std::filesystem::path err = scratch / "err";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  BLOCKMAP_CHECK(error == 0);

  int status = 0;
  while (waitpid(child, &status, 0) < 0) BLOCKMAP_CHECK(errno == EINTR);
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          .out = ReadFile(out).value(),
          .err = ReadFile(err).value()};
}

}  // namespace blockmap::test
