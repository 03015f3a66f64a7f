// The commands on pipes, on devices and on logs of any length.
#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/files.h"
#include "plan/log_line.h"
#include "plan/map_json.h"
#include "plan/map_text.h"
#include "tests/report/sample_map.h"
#include "tests/support/long_text.h"
#include "tests/support/plans.h"
#include "tests/support/process.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;

class EndlessInputs : public testing::Test {
 protected:
  // Runs a command that reads `input_`, a pipe with `start` and then `repeated` for ever, if any.
  Outcome RunOnPipe(const std::vector<std::string>& arguments, const std::string& start,
                    const std::string& repeated = "") {
    std::filesystem::remove(input_);
    EXPECT_EQ(mkfifo(input_.c_str(), 0600), 0);
    const std::jthread writer([&] {
      sigset_t broken_pipe;
      sigemptyset(&broken_pipe);
      sigaddset(&broken_pipe, SIGPIPE);
      pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
      const FileDescriptor pipe(open(input_.c_str(), O_WRONLY | O_CLOEXEC));
      EXPECT_EQ(write(pipe.get(), start.data(), start.size()), std::ssize(start));
      const std::string piece = Repeated(repeated, 1 << 16);
      while (write(pipe.get(), piece.data(), piece.size()) > 0) continue;
    });
    return RunBlockmap(arguments);
  }

  std::vector<std::string> Transpile(const std::string& flag, const std::string& path) {
    std::vector<std::string> words = {"transpile",  FixturePath("sgd_v1/main.pb"),
                                      "--pservers", "1",
                                      "--trainers", "1",
                                      "--out",      scratch_ / "plan",
                                      flag,         path};
    if (flag != "--startup")
      words.push_back("--startup=" + FixturePath("sgd_v1/startup.pb").string());
    return words;
  }

  static void ExpectRefusal(const Outcome& outcome, const std::string& message) {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }

  ScratchFolder scratch_;
  std::string input_ = scratch_ / "input";
};

TEST_F(EndlessInputs, ADeviceIsRefused) {
  for (const std::vector<std::string>& command : {{"inspect", "/dev/zero"},
                                                  {"diff", "/dev/zero", "/dev/zero"},
                                                  Transpile("--startup", "/dev/zero"),
                                                  Transpile("--profile", "/dev/zero"),
                                                  Transpile("--previous", "/dev/zero")}) {
    ExpectRefusal(RunBlockmap(command), "'/dev/zero': it is a device");
  }
}

TEST_F(EndlessInputs, APipeOfSomethingElseIsRefusedByItsStart) {
  ExpectRefusal(RunOnPipe(Transpile("--startup", input_), "", "y\n"), "not a Paddle ProgramDesc");
  ExpectRefusal(RunOnPipe(Transpile("--startup", input_), "", {'\0'}), "not a Paddle ProgramDesc");
  ExpectRefusal(RunOnPipe(Transpile("--profile", input_), "", "y\n"), "does not start with {");
  ExpectRefusal(RunOnPipe({"diff", input_, input_}, "", "y\n"), "without a block map line");
  ExpectRefusal(RunOnPipe(Transpile("--table-config", input_), "", " "), "more than 4.0 MiB");
}

TEST_F(EndlessInputs, APipeThatIsNoLogOfAJobIsRefused) {
  ExpectRefusal(RunOnPipe({"inspect", input_}, "", "\n"),
                "20000000 lines without a block map line");
  ExpectRefusal(RunOnPipe({"inspect", input_}, BlockMapLogLine(SampleMap()) + "\n", {'\0'}),
                "1.0 GiB without a line break");
}

TEST_F(EndlessInputs, APipeThatEndsIsRead) {
  const std::string blanks(1'000'000, '\n');
  EXPECT_EQ(RunOnPipe({"inspect", input_}, BlockMapJson(SampleMap()) + blanks).out,
            BlockMapTable(SampleMap()));
  EXPECT_EQ(RunOnPipe({"inspect", input_}, blanks + BlockMapLogLine(SampleMap())).status, 0);
}

TEST_F(EndlessInputs, ALogOfManyMapsIsReportedInShort) {
  const std::string line =
      "plan fingerprint='f#' pservers=['a:1'] owners=[[0]] block map: {'w': [(0, 4)]}";
  ASSERT_TRUE(WriteFile(input_, Numbered(line, 300'000, "\n")).ok());
  const Outcome outcome = RunBlockmap({"inspect", input_});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("And 299980 more maps\n"));
  EXPECT_LT(outcome.out.size(), 10'000);
}

TEST_F(EndlessInputs, ALineOfManyCutMapsIsCounted) {
  ASSERT_TRUE(WriteFile(input_, Repeated("plan fingerprint='a", 300'000)).ok());
  EXPECT_THAT(RunBlockmap({"inspect", input_}).out, HasSubstr("and 299980 more\n"));
}

}  // namespace
}  // namespace blockmap::test
