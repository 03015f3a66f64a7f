#include "python/native/exit.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/event.h"

namespace blockmap::python {
namespace {

struct Ending {
  pid_t process = getpid();
  Client& client;
  bool has_failed;
  std::vector<OwnPserver> own_pservers;
};

// As _job/own_pservers.py shows it, but `logging` is gone by now.
void ShowPserverLine(const std::string& line) {
  using enum Event::Kind;
  const std::optional<Event> event = DecodeEvent(line);
  constexpr std::array kShown = {kDebug, kNotice, kWarning, kError, kExit, kSaved};
  if (event && std::ranges::count(kShown, event->kind) == 0) return;
  const std::string text = event ? LogLineOf(*event) : line + "\n";
  std::ignore = std::fwrite(text.data(), 1, text.size(), stderr);
}

// Returns whether it has succeeded. Its last lines say where it has saved, or why it has not.
bool Await(const OwnPserver& pserver) {
  std::string log;
  std::array<char, 4096> text{};
  for (ssize_t bytes = 0;
       (bytes = TEMP_FAILURE_RETRY(read(pserver.second, text.data(), text.size()))) > 0;) {
    log.append(text.data(), bytes);
  }
  for (const absl::string_view line : absl::StrSplit(log, '\n', absl::SkipEmpty())) {
    ShowPserverLine(std::string(line));
  }
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pserver.first, &status, 0));
  return status == 0;
}

void End(int status, void* argument) {
  const std::unique_ptr<Ending> ending(static_cast<Ending*>(argument));
  if (getpid() != ending->process) return;
  absl::Status result;
  if (status != 0) {
    ending->client.Abort(absl::StrCat("its script has exited with status ", status));
  } else if (result = ending->client.Finish(/*await_others=*/false); result.ok()) {
    result = ending->client.Close();
  }
  bool has_failed = ending->has_failed || !result.ok();
  for (const OwnPserver& pserver : ending->own_pservers) {
    if (status == 0 && result.ok()) {
      has_failed |= !Await(pserver);
    } else {
      kill(pserver.first, SIGKILL);
      waitpid(pserver.first, nullptr, 0);
    }
  }
  if (status != 0 || !has_failed) return;
  if (!result.ok()) {
    std::ignore = std::fputs(absl::StrCat("blockmap: ", result.message(), "\n").c_str(), stderr);
  }
  std::ignore = std::fflush(nullptr);
  _exit(1);
}

}  // namespace

void EndJobAtExit(Client& client, bool has_failed, std::vector<OwnPserver> own_pservers) {
  on_exit(End,
          new Ending{
              .client = client, .has_failed = has_failed, .own_pservers = std::move(own_pservers)});
}

}  // namespace blockmap::python
