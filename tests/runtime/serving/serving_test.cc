// Read-only pservers beside a job that trains.
#include <fstream>

#include "runtime/checkpoint/reader.h"
#include "runtime/serving/follower.h"
#include "runtime/serving/served_model.h"
#include "runtime/serving/serving_client.h"
#include "runtime/transport/credentials.h"
#include "tests/runtime/client/large_table.h"
#include "transpiler/planning/read_only.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using serving::ServingClient;
using ::testing::HasSubstr;

// What `blockmap serve` runs. It looks at its folder only when it is told to.
class Server {
 public:
  Server(const fs::path& folder, int pservers, const fs::path& credentials = {})
      : folder_(folder),
        ports_(launcher::ReserveFreePorts(pservers).value()),
        options_{.pservers = ports_.endpoints, .credentials = credentials},
        pservers_(pservers) {
    const checkpoint::Source source = checkpoint::Source::Open(folder).value();
    map_.pservers = ports_.endpoints;
    map_.variables = serving::VariablesOf(source.manifest);
    LayOutForReading(map_);
    std::vector<serving::PserverLink> links;
    for (int index = 0; index < pservers; ++index) {
      Restart(index);
      links.emplace_back(map_.pservers[index], transport::Access::Of(options_).value(),
                         options_.failure_timeout);
    }
    follower_.emplace(folder, map_, std::move(links), *pservers_[0], reporter_);
    Poll();
  }

  const JobOptions& options() const { return options_; }
  void Poll() { ASSERT_OK(follower_->Poll()); }
  void Restart(int index) {
    pservers_[index].reset();
    pservers_[index] =
        serving::ReadOnlyPserver::Start(options_, folder_, map_, index, map_.pservers[index])
            .value();
  }
  std::unique_ptr<ServingClient> Connect() const {
    return ServingClient::Connect(options_).value();
  }

 private:
  const fs::path folder_;
  const launcher::ReservedPorts ports_;
  const JobOptions options_;
  BlockMap map_;
  SilentReporter reporter_;
  std::vector<std::unique_ptr<serving::ReadOnlyPserver>> pservers_;
  std::optional<serving::Follower> follower_;
};

std::vector<float> Served(ServingClient& client,
                          const std::vector<int64_t>& ids = LargeTable::AllIds()) {
  const auto& variables = client.map().variables;
  const auto table = std::ranges::find(variables, "t", &Variable::name) - variables.begin();
  std::vector<float> rows(ids.size() * LargeTable::kWidth);
  const ServingClient::Lookup lookup = {static_cast<int>(table), ids,
                                        std::as_writable_bytes(std::span(rows))};
  EXPECT_EQ(client.LookUp({&lookup, 1}), absl::OkStatus());
  return rows;
}

class Serving : public ::testing::TestWithParam<const char*> {
 protected:
  Serving() { job_.StepUpTo(2); }

  const ScratchFolder saved_;
  const LargeTable job_{GetParam(), 2, LargeTable::SavingEachStep(saved_.path(), 2)};
};

TEST_P(Serving, FollowsAJobAndAReaderKeepsTheStepThatItHolds) {
  Server server(saved_.path(), 3);
  const auto slow = server.Connect();
  const auto quick = server.Connect();
  ASSERT_EQ(slow->Hold()->number, 2);
  const std::vector<float> first = job_.AllRows();
  for (const int64_t step : {3, 4, 9, 43, 44}) {
    job_.StepUpTo(step);
    server.Poll();
    EXPECT_EQ(quick->Hold()->number, step);
    EXPECT_TRUE(Served(*quick) == job_.AllRows()) << step;
  }
  EXPECT_TRUE(Served(*slow) == first);
}

TEST_P(Serving, NoLookupFailsOrMixesStepsDuringASwitch) {
  Server server(saved_.path(), 3);
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < LargeTable::kRows; id += 20) ids.push_back(id);
  std::array<std::vector<float>, 16> wanted;
  wanted[2] = Rows(job_.client(), 0, ids);
  const auto read = [&](const std::stop_token& stop) {
    for (const auto client = server.Connect(); !stop.stop_requested(); client->Release()) {
      const int64_t step = client->Hold().value().number;
      EXPECT_TRUE(Served(*client, ids) == wanted.at(step)) << step;
    }
  };
  const std::array readers = {std::jthread(read), std::jthread(read)};
  for (int64_t step = 3; step < std::ssize(wanted); ++step) {
    job_.StepUpTo(step);
    wanted.at(step) = Rows(job_.client(), 0, ids);
    server.Poll();
  }
}

TEST_P(Serving, KeepsItsLastGoodStepPastADamagedOrForeignCheckpoint) {
  Server server(saved_.path(), 2);
  const auto client = server.Connect();
  const std::vector<float> good = job_.AllRows();
  job_.StepUpTo(3);
  for (const auto& entry : fs::directory_iterator(job_.Checkpoint())) {
    if (entry.path().filename().string().starts_with("changes_"))
      std::fstream(entry.path()).seekp(-100, std::ios::end) << "damage";
  }
  server.Poll();
  fs::copy(SourcePath("tests/fixtures/formats/checkpoint_v1"), saved_ / "step-6");
  server.Poll();
  EXPECT_EQ(client->Hold()->number, 2);
  EXPECT_TRUE(Served(*client) == good);
}

TEST_P(Serving, APserverThatIsStartedAgainGetsItsBlocksBack) {
  Server server(saved_.path(), 2);
  const auto client = server.Connect();
  ASSERT_OK(client->Hold().status());
  server.Restart(1);
  server.Poll();  // It finds the old connection closed.
  server.Poll();
  EXPECT_TRUE(Served(*client) == job_.AllRows());
}

INSTANTIATE_TEST_SUITE_P(Tables, Serving,
                         ::testing::Values(LargeTable::kHashed, LargeTable::kBounded),
                         [](const auto& each) { return each.index == 0 ? "Hashed" : "Bounded"; });

TEST(ReaderCredentials, ReadAndDoNothingElse) {
  const ScratchFolder folder;
  ASSERT_OK(transport::CreateCredentials(folder / "job"));
  ASSERT_OK(transport::CreateCredentials(folder / "reader", folder / "job"));
  ASSERT_OK(transport::CreateCredentials(folder / "other"));
  const Server server(SourcePath("tests/fixtures/formats/checkpoint_v1"), 1, folder / "job");
  JobOptions options = server.options();
  options.failure_timeout = std::chrono::milliseconds(300);
  options.credentials = folder / "other";
  EXPECT_FALSE(ServingClient::Connect(options).ok());
  options.credentials = folder / "reader";
  EXPECT_EQ(ServingClient::Connect(options).value()->Hold()->number, 6);

  EXPECT_THAT(std::string(transport::Access::Of(options).status().message()), HasSubstr("reader"));
  serving::PserverLink link(options.pservers[0],
                            *transport::Access::Of(options, transport::Access::Role::kReader),
                            std::chrono::seconds(20));
  wire::ServingRequest order;
  order.mutable_keep();
  EXPECT_THAT(std::string(link.Ask(order).status().message()), HasSubstr("cannot choose"));
}

TEST(StepHolds, AStuckReaderLosesItsStep) {
  serving::StepHolds holds;
  EXPECT_TRUE(absl::IsUnavailable(holds.Hold(1, "").status()));
  holds.Switch({0, "first"});
  ASSERT_OK(holds.Hold(1, "").status());
  for (int64_t step = 1; step <= serving::StepHolds::kMaxLaterSteps; ++step)
    holds.Switch({step, "later"});
  EXPECT_THAT(holds.Kept(), ::testing::ElementsAre("later", "first"));
  holds.Switch({99, "last"});
  EXPECT_THAT(holds.Kept(), ::testing::ElementsAre("last"));
  EXPECT_TRUE(absl::IsAborted(holds.Hold(2, "first").status()));
}

}  // namespace
}  // namespace blockmap::test
