// Jobs whose processes are started one by one.
#include <algorithm>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "tests/support/line_job.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;
using namespace std::chrono_literals;
using ByHand = LineJob;

TEST_F(ByHand, ProcessesStartInAnyOrder) {
  const std::vector<std::vector<int>> orders = {{0, 1, 2, 3}, {3, 1, 2, 0}, {2, 0, 3, 1}};
  for (const std::vector<int>& order : orders) {
    SCOPED_TRACE(absl::StrJoin(order, " "));
    Plan(2, 2);
    std::filesystem::remove(weights_);
    for (const int next : order) {
      ASSERT_TRUE(Logs(next < 2 ? StartPserver(next) : StartTrainer(next - 2), "block map: {"));
    }
    ExpectAllSucceed();
    ExpectWeightsOfOneProcess();
  }
}

TEST_F(ByHand, TrainersWaitForAPserverThatStartsLongAfterTheFailureTimeout) {
  Plan(1, 2);
  const FlagValues flags = {{"--failure-timeout", "2s"}};
  StartTrainer(0, flags);
  StartTrainer(1, flags);
  std::this_thread::sleep_for(3s);
  StartPserver(0, flags);
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(ByHand, TrainersNameThePserverThatNeverStarts) {
  Plan(1, 2);
  for (int rank : {0, 1}) StartTrainer(rank, {{"--connect-timeout", "500ms"}});
  ExpectAllFail(HasSubstr(endpoints()[0]));
}

TEST_F(ByHand, EveryoneNamesTheSecondPserverThatNeverStarts) {
  Plan(2, 1);
  // A trainer's pings say whom it waits for, and the failure timeout sets their pace.
  const FlagValues flags = {{"--connect-timeout", "3s"}, {"--failure-timeout", "3s"}};
  ASSERT_TRUE(Logs(StartTrainer(0, flags), "block map: {"));
  StartPserver(0, flags);
  ExpectAllFail(HasSubstr("pserver 1"));
}

TEST_F(ByHand, EveryoneNamesTheTrainerThatNeverStarts) {
  Plan(1, 2);
  ASSERT_TRUE(Logs(StartTrainer(0), "block map: {"));
  StartPserver(0, {{"--connect-timeout", "3s"}});
  ExpectAllFail(HasSubstr("trainer 1"));
}

// The plan says two trainers and other ports, so only the variables can bring this job together.
TEST_F(ByHand, FleetsVariablesGiveEachProcessItsPlace) {
  Plan(2, 2);
  const launcher::ReservedPorts ports = launcher::ReserveFreePorts(2).value();
  const auto with_job = [&](Variables own) {
    own.push_back("PADDLE_PSERVERS_IP_PORT_LIST=" + absl::StrJoin(ports.endpoints, ","));
    own.emplace_back("PADDLE_TRAINERS_NUM=3");
    return own;
  };
  for (int j : {0, 1}) {
    StartPserver(j, {{"--index", ""}},
                 with_job({"TRAINING_ROLE=PSERVER", "POD_IP=127.0.0.1",
                           "PADDLE_PORT=" + launcher::SplitEndpoint(ports.endpoints[j]).port}));
  }
  for (int i : {0, 1, 2}) {
    StartTrainer(i, {{"--rank", ""}},
                 with_job({"TRAINING_ROLE=TRAINER", absl::StrCat("PADDLE_TRAINER_ID=", i)}));
  }
  for (const auto& [name, outcome] : ExpectAllSucceed()) {
    EXPECT_THAT(outcome.err, HasSubstr(name + ": step: 10"));
    EXPECT_THAT(outcome.err, HasSubstr(ports.endpoints[1]));
  }
  ExpectWeightsOfOneProcess();
}

TEST_F(ByHand, TheOldestVariablesListHostsThatShareAPort) {
  Plan(2, 2);
  const auto with_job = [&](Variables own) {
    own.insert(own.end(), {"PADDLE_INIT_PSERVERS=127.0.0.1,127.0.0.2", "TRAINERS=1",
                           "PADDLE_INIT_PORT=" + launcher::SplitEndpoint(endpoints()[0]).port});
    return own;
  };
  StartPserver(0, {{"--index", ""}}, with_job({"POD_IP=127.0.0.1"}));
  StartPserver(1, {{"--index", ""}}, with_job({"POD_IP=127.0.0.2"}));
  StartTrainer(0, {{"--rank", ""}}, with_job({"PADDLE_INIT_TRAINER_ID=0"}));
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(ByHand, EndpointsMayBeWrittenAsLocalhost) {
  Plan(2, 1);
  const std::string list =
      "PADDLE_PSERVERS_IP_PORT_LIST=" +
      absl::StrReplaceAll(absl::StrJoin(endpoints(), ","), {{"127.0.0.1", "localhost"}});
  for (int j : {0, 1}) {
    StartPserver(j, {{"--index", ""}},
                 {list, j == 0 ? "POD_IP=localhost" : "POD_IP=127.0.0.1",
                  "PADDLE_PORT=" + launcher::SplitEndpoint(endpoints()[j]).port});
  }
  StartTrainer(0, {}, {list});
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
}

TEST_F(ByHand, ProxyVariablesAreIgnored) {
  const Listener proxy;
  Variables variables = {"no_proxy=", "NO_PROXY="};
  for (const std::string name : {"http_proxy", "https_proxy"}) {
    variables.push_back(name + "=http://" + proxy.endpoint());
    variables.push_back(absl::AsciiStrToUpper(name) + "=http://" + proxy.endpoint());
  }
  Plan(2, 2);
  for (int j : {0, 1}) StartPserver(j, {}, variables);
  EXPECT_TRUE(Eventually([&] { return Process({"status", run_}, variables).Wait().status == 0; }));
  for (int i : {0, 1}) StartTrainer(i, {}, variables);
  ExpectAllSucceed();
  ExpectWeightsOfOneProcess();
  EXPECT_FALSE(proxy.WasCalled());
}

TEST_F(ByHand, TrainersWithTenSevenAndNoBatchesEqualOneProcess) {
  constexpr int kShare = kBatchSize / 3;
  const std::vector<Sample> ten = MakeSamples(10 * kShare, 2);
  const std::vector<Sample> seven = MakeSamples(7 * kShare, 3);
  Line line = InitialLine();
  for (int step = 0; step < 10; ++step) {
    std::vector<Sample> batch;
    std::copy_n(ten.begin() + step * kShare, kShare, std::back_inserter(batch));
    if (step < 7) std::copy_n(seven.begin() + step * kShare, kShare, std::back_inserter(batch));
    Descend(line, batch);
  }
  // Trainer 0 writes the weights, whether it finishes last, in between or first.
  const std::vector<std::string> feeds = {Feed("ten", ten), Feed("seven", seven), ""};
  for (int turn = 0; turn < 3; ++turn) {
    SCOPED_TRACE(turn);
    Plan(2, 3);
    std::filesystem::remove(weights_);
    for (int j : {0, 1}) StartPserver(j);
    for (int i : {0, 1, 2}) {
      StartTrainer(i, {{"--own-data", kOn}, {"--data", feeds[(i + turn) % 3]}});
    }
    ExpectAllSucceed();
    ExpectWeights(line);
  }
}

}  // namespace
}  // namespace blockmap::test
