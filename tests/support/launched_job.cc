#include "tests/support/launched_job.h"

#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"

namespace blockmap::test {

OddParams OddParams::Draw(int seed, bool is_utf8) {
  const Words atoms = {":",  ",",        " ",         "'",     "\"", "\\", "\n", "\r",   "\t", "$",
                       "$$", "$(false)", "$(POD_IP)", "`id`",  "*",  "~",  "#",  "!",    ";",  "%",
                       "-",  "--",       "[a,b]",     "é学习", "=",  "x",  "{}", "\x1b", "7"};
  std::mt19937 random(seed);
  OddParams params;
  for (int n = 0; n < 100; ++n) {
    std::string value;
    for (size_t count = random() % 7; count > 0; --count) {
      value += is_utf8 || random() % 4 > 0 ? atoms[random() % atoms.size()]
                                           : std::string(1, static_cast<char>(1 + random() % 255));
    }
    // From the end, where it is known whether a comma follows the backslashes.
    std::string escaped;
    bool is_before_comma = true;
    for (const char c : std::string(value.rbegin(), value.rend())) {
      is_before_comma = c == ',' || (c == '\\' && is_before_comma);
      escaped.insert(0, is_before_comma ? std::string{'\\', c} : std::string{c});
    }
    const std::string key = absl::StrCat("k", random() % 50);
    absl::StrAppend(&params.text, key, ":", escaped, ",");
    params.words.insert(params.words.end(), {"--" + key, value});
  }
  return params;
}

Words LaunchedJob::LaunchWords(const Words& command, const FlagValues& flags) const {
  FlagValues usual = {{"--plan", run_}, {"--log-dir", logs_}};
  if (!flags.contains("--pserver-command")) usual["--init"] = init_;
  Words words = CommandLine({"launch"}, flags, usual);
  words.emplace_back("--");
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

Words LaunchedJob::Trainer(const FlagValues& flags) const {
  return CommandLine({BlockmapBinary(), "trainer"}, flags,
                     {{"--data", data_},
                      {"--init", init_},
                      {"--batch-size", absl::StrCat(kBatchSize)},
                      {"--weights", weights_}});
}

Words LaunchedJob::Recorder() const {
  return {WriteScript("record", R"sh(
    file=$(dirname "$0")/arguments.$TRAINING_ROLE.$PADDLE_TRAINER_ID$BLOCKMAP_PSERVER_ID
    printf '%s\0' "$@" >"$file")sh")};
}

Words LaunchedJob::ArgumentsOf(const std::string& role_and_index) const {
  Words words = absl::StrSplit(Text("arguments." + role_and_index), '\0');
  words.pop_back();
  return words;
}

std::string LaunchedJob::Text(const std::string& in_scratch) const {
  return ReadFile(scratch_ / in_scratch).value_or("");
}

std::filesystem::path LaunchedJob::WriteScript(const std::string& name,
                                               const std::string& text) const {
  CHECK(WriteFile(scratch_ / name, "#!/bin/sh\n" + text + "\n").ok());
  std::filesystem::permissions(scratch_ / name, std::filesystem::perms::owner_all);
  return scratch_ / name;
}

pid_t LaunchedJob::ProcessIn(const std::string& in_scratch) const {
  EXPECT_TRUE(Eventually([&] { return Text(in_scratch).ends_with('\n'); })) << in_scratch;
  return std::stoi(Text(in_scratch));
}

bool IsGone(pid_t process) {
  const absl::StatusOr<std::string> state = ReadFile(absl::StrCat("/proc/", process, "/stat"));
  return !state.ok() || absl::StrContains(*state, ") Z ");
}

}  // namespace blockmap::test
