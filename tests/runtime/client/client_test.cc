// The public client against real pservers, over each transport.
#include "blockmap/client.h"

#include <gmock/gmock.h>

#include <numeric>

#include "base/files.h"
#include "tests/runtime/client/calls.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/models.h"
#include "tests/support/served_plan.h"

namespace blockmap::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class ClientOver : public ::testing::TestWithParam<Transport> {};

// Each block is larger than the largest frame that a pserver accepts, and starts inside a page.
TEST_P(ClientOver, BlocksLargerThanAFrameArriveWhole) {
  constexpr int kElements = 4'500'001;
  for (const Mode mode : {Mode::kSync, Mode::kAsync}) {
    ServedPlan plan(Dense({kElements}), {.pservers = "2", .mode = mode}, GetParam());
    const std::unique_ptr<Client> client = plan.Connect();
    ASSERT_OK(client->SetLearningRate(1));
    for (int step = 0; step < 2; ++step) {
      ASSERT_OK(client->BeginStep(1));
      const std::span<float> gradient = GradientOf(*client, 0);
      std::iota(gradient.data(), gradient.data() + kElements, 0);
      ASSERT_OK(client->Push(0));
      EndStep(*client);
    }
    std::vector<float> read(kElements);
    ASSERT_OK(client->Read("w", 0, std::as_writable_bytes(std::span(read))));
    const float* const values = reinterpret_cast<const float*>(client->Parameter(0).data());
    int wrong = 0;
    for (int i = 0; i < kElements; ++i) wrong += values[i] == static_cast<float>(1 - 2 * i) ? 0 : 1;
    EXPECT_EQ(wrong, 0);
    EXPECT_TRUE(std::equal(read.begin(), read.end(), values));
    ASSERT_OK(client->Close());
    ASSERT_OK(plan.Outcome());
  }
}

TEST_P(ClientOver, OnlyTouchedRowsTravelAndEachOnce) {
  constexpr int64_t kDistinct = 500;
  constexpr int64_t kRowBytes = 16 * sizeof(float);
  constexpr int64_t kMaxHeaderBytes = 4000;
  ServedPlan plan(Table({100'000, 16}), {.pservers = "2"}, GetParam());
  const std::unique_ptr<Client> client = plan.Connect();
  EXPECT_LT(client->traffic().received_bytes, kMaxHeaderBytes);
  EXPECT_TRUE(client->Parameter(0).empty());
  std::vector<int64_t> ids;
  for (int64_t i = 0; i < 8 * kDistinct; ++i) ids.push_back(i * 7 % kDistinct * 199);
  ASSERT_OK(client->SetLearningRate(1));
  ASSERT_OK(client->BeginStep(1));
  EXPECT_THAT(Rows(*client, 0, ids), Each(1));
  ASSERT_OK(PushRows(*client, 0, ids, 0.5));
  EndStep(*client);
  const Traffic traffic = client->traffic();
  EXPECT_GE(traffic.sent_bytes, kDistinct * (kRowBytes + 16));
  EXPECT_LT(traffic.sent_bytes, kDistinct * (kRowBytes + 16) + kMaxHeaderBytes);
  EXPECT_GE(traffic.received_bytes, kDistinct * kRowBytes);
  EXPECT_LT(traffic.received_bytes, kDistinct * kRowBytes + kMaxHeaderBytes);
  EXPECT_THAT(Rows(*client, 0, ids), Each(-3));
  EXPECT_THAT(Rows(*client, 0, {1, 99'999}), Each(1));
  ASSERT_OK(client->Close());
}

TEST_P(ClientOver, AClientThatIsDroppedOrAbortsEndsTheJobWithItsReason) {
  ServedPlan dropped(Dense({4}), {}, GetParam());
  dropped.Connect().reset();
  EXPECT_EQ(dropped.Outcome().message(),
            "trainer 0 failed: its client was destroyed without Close");

  ServedPlan aborted(Dense({4}), {.trainers = 2}, GetParam());
  const std::unique_ptr<Client> other = aborted.Connect(0);
  ASSERT_OK(other->BeginStep(0));
  ASSERT_OK(other->Pull());
  aborted.Connect(1)->Abort("no more\ndisk");
  EXPECT_EQ(other->Wait().message(), "trainer 1 failed: no more disk");
  EXPECT_EQ(other->BeginStep(1).message(), "trainer 1 failed: no more disk");
}

INSTANTIATE_TEST_SUITE_P(, ClientOver, ::testing::Values(Transport::kAuto, Transport::kTcp),
                         [](const auto& info) { return info.index == 0 ? "SharedMemory" : "Tcp"; });

TEST(Client, APserverOnAGpuUpdatesManySmallBlocksInOneLaunchAndLogsItsPool) {
  ModelSpec spec;
  for (int index = 0; index < 200; ++index) {
    spec.parameters.push_back({.name = std::to_string(index), .shape = {64}, .initial_value = 1});
  }
  const ScratchFolder scratch;
  const auto gpu = std::make_shared<EmulatedGpu>();
  ServedPlan plan(ModelPrograms(spec), {.mode = Mode::kAsync}, Transport::kAuto,
                  {.gpu = gpu, .metrics = scratch / "metrics"});
  const std::unique_ptr<Client> client = plan.Connect();
  ASSERT_OK(client->SetLearningRate(1));
  ASSERT_OK(client->BeginStep(1));
  for (int variable = 0; variable < 200; ++variable) {
    std::ranges::fill(GradientOf(*client, variable), variable);
    ASSERT_OK(client->Push(variable));
  }
  EndStep(*client);
  for (int variable = 0; variable < 200; ++variable) {
    EXPECT_THAT(Floats(client->Parameter(variable)), Each(1 - variable));
  }
  ASSERT_OK(client->Close());
  ASSERT_OK(plan.Outcome());
  EXPECT_EQ(gpu->launches, 1);
  EXPECT_THAT(ReadFile(scratch / "metrics").value(),
              HasSubstr(R"("max_mem_reserved_mb":24,"max_mem_allocated_mb":0)"))
      << "one lane's three buffers of 8 MB";
}

TEST(Client, AnIdOutOfRangeIsNamedAndNeverWrapsAround) {
  ServedPlan plan(Table({8, 1}), {});
  const std::unique_ptr<Client> client = plan.Connect();
  ASSERT_OK(client->BeginStep(1));
  EXPECT_THAT(PushRows(*client, 0, {3, (int64_t{1} << 32) + 2}, 1),
              IsRefusal("id 4294967298 is out of range: 't' has the rows 0 to 7"));
  EXPECT_THAT(PushRows(*client, 0, {-1}, 1), IsRefusal("id -1 is out of range"));
  ASSERT_OK(PushRows(*client, 0, {}, 1));
  EndStep(*client);
  EXPECT_THAT(Rows(*client, 0, {2, 3}), ElementsAre(1, 1));
  ASSERT_OK(client->Close());
}

TEST(Client, CallsOutOfTurnAreRefusedAndChangeNothing) {
  ServedPlan plan(Dense({4}), {});
  EXPECT_THAT(Client::Connect(plan.job(), 1).status(), IsRefusal("none has rank 1"));
  const std::unique_ptr<Client> client = plan.Connect();
  std::array<std::byte, 8> two{};
  EXPECT_THAT(client->Find("v").status(), IsRefusal("no variable 'v'"));
  EXPECT_THAT(client->Push(0), IsRefusal("after BeginStep"));
  EXPECT_THAT(client->Pull(), IsRefusal("none has begun"));
  EXPECT_THAT(client->BeginStep(-1), IsRefusal("not -1"));
  EXPECT_THAT(client->SetLearningRate(-1), IsRefusal("not a learning rate"));
  EXPECT_THAT(client->SetLearningRate(1e39), IsRefusal("not a learning rate"));
  EXPECT_THAT(client->Read("w", 3, two), IsRefusal("not a range"));
  ASSERT_OK(client->SetLearningRate(0.5));
  ASSERT_OK(client->BeginStep(1));
  EXPECT_THAT(client->BeginStep(1), IsRefusal("between steps"));
  EXPECT_THAT(client->Pull(), IsRefusal("lacks the gradient of 'w'"));
  EXPECT_THAT(client->Push(1), IsRefusal("no variable 1"));
  EXPECT_THAT(PushRows(*client, 0, {0}, 1), IsRefusal("goes by Push"));
  EXPECT_THAT(client->Close(), IsRefusal("between steps"));
  std::ranges::fill(GradientOf(*client, 0), 1);
  ASSERT_OK(client->Push(0));
  EXPECT_THAT(client->Push(0), IsRefusal("already"));
  EndStep(*client);
  EXPECT_THAT(Floats(client->Parameter(0)), Each(0.5));
  ASSERT_OK(client->Finish(false));
  EXPECT_THAT(client->BeginStep(1), IsRefusal("after Finish"));
  ASSERT_OK(client->Close());
  ASSERT_OK(plan.Outcome());
}

TEST(Client, ARateThatTheProgramWorksOutCannotBeSet) {
  ServedPlan plan(ModelPrograms({.parameters = {{"w", {4}}}, .scheduled = true}), {});
  const std::unique_ptr<Client> client = plan.Connect();
  EXPECT_THAT(client->SetLearningRate(1), IsRefusal("a schedule of its own"));
  ASSERT_OK(client->Close());
}

TEST(Client, OneWithAnotherPlanIsRefusedWithBothFingerprints) {
  ServedPlan ours(Dense({4}), {});
  ServedPlan theirs(Dense({5}), {});
  JobOptions mixed = ours.job();
  mixed.pservers = theirs.job().pservers;
  const std::string message(Client::Connect(mixed, 0).status().message());
  for (ServedPlan* plan : {&ours, &theirs}) {
    const std::unique_ptr<Client> client = plan->Connect();
    EXPECT_THAT(message, HasSubstr(client->map().fingerprint));
    ASSERT_OK(client->Close());
    ASSERT_OK(plan->Outcome());
  }
}

}  // namespace
}  // namespace blockmap::test
