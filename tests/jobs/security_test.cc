// Who is let into a job, and who is not.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "runtime/transport/credentials.h"
#include "tests/support/line_job.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

class Security : public LineJob {
 protected:
  std::string NewCredentials(const std::string& name) const {
    EXPECT_EQ(RunBlockmap({"credentials", scratch_ / name}).status, 0);
    return scratch_ / name;
  }

  static FileDescriptor Call(const std::string& endpoint) {
    FileDescriptor caller(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_in address = {AF_INET,
                                 htons(std::stoi(launcher::SplitEndpoint(endpoint).port)),
                                 {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
              0);
    return caller;
  }

  // All that pserver 0 says until it hangs up.
  std::string AnswerTo(const std::string& words) const {
    const FileDescriptor caller = Call(endpoints()[0]);
    send(caller.get(), words.data(), words.size(), MSG_NOSIGNAL);
    std::string answer;
    for (char letter = 0; read(caller.get(), &letter, 1) == 1;) answer += letter;
    return answer;
  }

  const std::string credentials_ = NewCredentials("job.pem");
};

TEST_F(Security, AnAddressThatOthersCanReachNeedsCredentialsOrInsecure) {
  Plan(1, 1);
  const std::string port = launcher::SplitEndpoint(endpoints()[0]).port;
  for (const std::string host : {"0.0.0.0:", "[::]:", "192.0.2.1:"}) {
    StartPserver(0, {{"--listen", host + port}});
    const Outcome outcome = WaitFor("pserver 0");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr("`blockmap credentials`"));
  }
  for (const char* endpoint : {"127.0.0.2:1", "localhost:1", "[::1]:1"}) {
    EXPECT_TRUE(transport::IsLoopback(endpoint)) << endpoint;
  }
}

TEST_F(Security, OnlyTheJobsCredentialsLetAProcessIn) {
  Plan(2, 1);
  for (int j : {0, 1}) StartPserver(j, {{"--credentials", credentials_}, {"--transport", "tcp"}});
  StartTrainer(0, {{"--credentials", NewCredentials("other.pem")}});
  EXPECT_THAT(WaitFor("trainer 0").err, HasSubstr("it has other --credentials than this process"));
  StartTrainer(0);
  EXPECT_THAT(WaitFor("trainer 0").err, HasSubstr("it has --credentials; give this process the"));
  EXPECT_EQ(RunBlockmap({"status", run_}).status, 1);
  EXPECT_THAT(RunBlockmap({"status", run_, "--credentials", credentials_}).out,
              HasSubstr("for trainer 0"));
  StartTrainer(0, {}, {"BLOCKMAP_CREDENTIALS=" + credentials_});
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(Security, IdleAndBabblingCallersHoldUpNothing) {
  for (const std::string& credentials : {credentials_, std::string()}) {
    Plan(1, 1);
    const FlagValues flags = {{"--credentials", credentials}, {"--transport", "tcp"}};
    ASSERT_TRUE(Logs(StartPserver(0, flags), "listening on"));
    std::vector<FileDescriptor> callers;
    for (int count = 0; count < 300; ++count) {
      const std::string words = std::array{"", "\x16\x03\x01", "GET / HTTP/1.1\r\n\r\n"}[count % 3];
      send(callers.emplace_back(Call(endpoints()[0])).get(), words.data(), words.size(),
           MSG_NOSIGNAL);
    }
    StartTrainer(0, flags);
    EXPECT_LT(std::ranges::count(ExpectAllSucceed().at("pserver 0").err, '\n'), 20);
    ExpectWeightsOfOneProcess();
  }
}

TEST_F(Security, OnlyAFewHundredUnknownCallersAreKeptWaiting) {
  Plan(1, 1);
  ASSERT_TRUE(Logs(StartPserver(0, {{"--credentials", credentials_}}), "listening on"));
  std::vector<FileDescriptor> callers;
  while (callers.size() < 400) callers.push_back(Call(endpoints()[0]));
  StartTrainer(0, {{"--credentials", credentials_}, {"--steps", kEndless}});
  ASSERT_TRUE(Logs(*processes_.at("trainer 0"), "step: "));
  const auto is_hung_up_on = [](const FileDescriptor& caller) {
    char letter = 0;
    return recv(caller.get(), &letter, 1, MSG_DONTWAIT) == 0;
  };
  EXPECT_TRUE(is_hung_up_on(callers.front()));
  EXPECT_FALSE(is_hung_up_on(callers.back()));
}

TEST_F(Security, AProbeLearnsOfHealthWithoutCredentialsAndOfNothingElse) {
  Plan(1, 1);
  ASSERT_TRUE(Logs(StartPserver(0, {{"--credentials", credentials_}}), "listening on"));
  const std::string healthy = AnswerTo("GET /healthz HTTP/1.1\r\nHost: pod\r\n\r\n");
  EXPECT_THAT(healthy, AllOf(StartsWith("HTTP/1.1 200 OK\r\n"), EndsWith("\r\n\r\nok\n")));
  EXPECT_THAT(AnswerTo("GET /plan HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 404 "));
  EXPECT_EQ(AnswerTo("GET /" + std::string(10'000, 'x')), "");
  StartTrainer(0, {{"--credentials", credentials_}});
  ExpectAllSucceed();
}

TEST_F(Security, ACallerOfAnotherReleaseIsToldSo) {
  Plan(1, 1);
  ASSERT_TRUE(Logs(StartPserver(0), "listening on"));
  const std::string version_99_wants_a_job("blockmap\x63\0\0\0\1\0\0\0", 16);
  EXPECT_THAT(AnswerTo(version_99_wants_a_job),
              HasSubstr("this process version 99; run one release of blockmap"));
  StartTrainer(0);
  ExpectAllSucceed();
}

TEST_F(Security, CredentialsArePrivateAndSurviveAnEditor) {
  EXPECT_EQ(fs::status(credentials_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(RunBlockmap({"credentials", credentials_}).status, 2);
  const transport::Credentials made = transport::ReadCredentials(credentials_).value();
  const auto read = [&](const std::string& text) {
    EXPECT_EQ(WriteFile(credentials_, text), absl::OkStatus());
    return transport::ReadCredentials(credentials_);
  };
  const std::string whole = made.key + made.certificate;
  EXPECT_EQ(read("\xEF\xBB\xBF" + absl::StrReplaceAll(whole, {{"\n", "\r\n"}}))->key, made.key);
  EXPECT_THAT(Refusal(read(made.certificate)), HasSubstr("not a whole file"));
  EXPECT_THAT(
      Refusal(read(transport::ReadCredentials(NewCredentials("other"))->key + made.certificate)),
      HasSubstr("not a whole file"));
  EXPECT_THAT(Refusal(transport::ReadCredentials(whole)), Not(HasSubstr("PRIVATE")));
  fs::permissions(credentials_, fs::perms::others_read, fs::perm_options::add);
  EXPECT_THAT(Refusal(read(whole)), HasSubstr("chmod 600"));
}

TEST_F(Security, ALaunchedJobHasCredentialsThatNoArgumentOrLogShows) {
  const std::unique_ptr<Process> train = StartEndlessTraining();
  const std::string key = transport::ReadCredentials(run_ / ".credentials.pem")->key.substr(80, 12);
  for (const pid_t child : ChildrenOf(train->pid())) {
    EXPECT_THAT(*ReadFile(absl::StrCat("/proc/", child, "/cmdline")), Not(HasSubstr(key)));
  }
  EXPECT_EQ(RunBlockmap({"status", ReadBlockMap(run_)->pservers[0]}).status, 1);
  train->Signal(SIGTERM);
  EXPECT_THAT(train->Wait().err + RunFile("log/serverlog.0") + RunFile("log/workerlog.1"),
              Not(HasSubstr(key)));
  EXPECT_FALSE(fs::exists(run_ / ".credentials.pem"));
}

// The abstract name that the process listens on.
std::string LocalNameOf(pid_t process) {
  const std::string sockets = *ReadFile("/proc/net/unix");
  for (const fs::directory_entry& entry :
       fs::directory_iterator(absl::StrCat("/proc/", process, "/fd"))) {
    std::error_code closed;
    const std::string target = fs::read_symlink(entry, closed);
    if (!target.starts_with("socket:[")) continue;
    const std::string inode = absl::StrCat(" ", target.substr(8, target.size() - 9), " @");
    if (const size_t at = sockets.find(inode); at != std::string::npos) {
      const size_t start = at + inode.size();
      return sockets.substr(start, sockets.find('\n', start) - start);
    }
  }
  return "";
}

TEST_F(Security, AnotherUserGetsNeitherTheCredentialsNorTheSharedMemory) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can be another user";
  fs::permissions(scratch_.path(), fs::perms::others_exec, fs::perm_options::add);
  const std::unique_ptr<Process> train = StartEndlessTraining();
  const pid_t pserver = ChildrenOf(train->pid()).at(0);
  sockaddr_un address = {.sun_family = AF_UNIX};
  const size_t length = LocalNameOf(pserver).copy(&address.sun_path[1], 100);
  ASSERT_GT(length, 0);
  const std::string credentials = run_ / ".credentials.pem";
  const std::string descriptors = absl::StrCat("/proc/", pserver, "/fd");
  // A bit for each thing that the user gets.
  const auto gets = [&](uid_t user) {
    const pid_t child = fork();
    if (child == 0) {
      const int caller = setuid(user) == 0 ? socket(AF_UNIX, SOCK_STREAM, 0) : -1;
      if (connect(caller, reinterpret_cast<const sockaddr*>(&address),
                  offsetof(sockaddr_un, sun_path) + 1 + length) != 0) {
        _exit(8);
      }
      char greeting = 0;
      _exit((read(caller, &greeting, 1) == 1 ? 1 : 0) |
            (open(credentials.c_str(), O_RDONLY) >= 0 ? 2 : 0) |
            (open(descriptors.c_str(), O_RDONLY) >= 0 ? 4 : 0));
    }
    int status = 0;
    waitpid(child, &status, 0);
    return WEXITSTATUS(status);
  };
  EXPECT_EQ(gets(0), 7);
  EXPECT_EQ(gets(65534), 0);
  EXPECT_EQ(RunBlockmap({"status", run_}).status, 0);
}

}  // namespace
}  // namespace blockmap::test
