// A job whose one table is large enough for chains, on up to three pservers.
#pragma once

#include <numeric>
#include <random>
#include <thread>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/row_reader.h"
#include "tests/runtime/client/calls.h"
#include "tests/support/plans.h"
#include "tests/support/served_plan.h"
#include "tests/support/table_options.h"

namespace blockmap::test {

class LargeTable {
 public:
  static constexpr int64_t kRows = 9000;
  static constexpr int64_t kWidth = 256;
  // With Adam's state a row has 3 KiB. Keys are admitted late and expire, as in a click log.
  static constexpr const char* kHashed =
      R"("hashed": true, "optimizer": "adam", "learning_rate": 0.5, "admit_after": 2,
         "initializer": ["uniform", -1, 1], "evict_after": 40)";
  static constexpr const char* kBounded = R"("optimizer": "adam", "learning_rate": 0.5)";

  LargeTable(const std::string& settings, int pservers, const CheckpointOptions& checkpoints)
      : settings_(settings),
        folder_(checkpoints.folder),
        saves_each_step_(checkpoints.every == 1),
        plan_(Table({kRows, kWidth}),
              TableOptions(settings, {.pservers = absl::StrCat(pservers)}).get(), Transport::kAuto,
              {.checkpoints = checkpoints}),
        client_(plan_.Connect()) {}

  static CheckpointOptions SavingEachStep(const std::filesystem::path& folder, int64_t keep) {
    return {.folder = folder, .every = 1, .keep = keep, .resume = true};
  }
  static std::vector<int64_t> AllIds() {
    std::vector<int64_t> ids(kRows);
    std::iota(ids.begin(), ids.end(), 0);
    return ids;
  }

  Client& client() const { return *client_; }
  std::vector<float> AllRows() const { return Rows(*client_, 0, AllIds()); }
  std::filesystem::path Checkpoint() const { return checkpoint::Locate(folder_).value(); }

  // A step's ids follow from its number. The first two have all, and each later one a few.
  void Step() const {
    std::mt19937 random(client_->steps());
    std::vector<int64_t> ids = AllIds();
    if (client_->steps() >= 2) {
      ids.resize(150);
      for (int64_t& id : ids) id = static_cast<int64_t>(random() % kRows);
    }
    ASSERT_OK(client_->BeginStep(1));
    ASSERT_OK(PushRows(*client_, 0, ids, static_cast<float>(random() % 16) - 7.5F));
    EndStep(*client_);
    if (client_->wants_state()) {
      ASSERT_OK(client_->GiveState({}));
    }
    for (int waits = 0; saves_each_step_ && !IsSaved(); ++waits) {
      ASSERT_LT(waits, 30'000);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  void StepUpTo(int64_t step) const {
    while (client_->steps() < step && !::testing::Test::HasFatalFailure()) Step();
  }
  // Steps go on meanwhile.
  absl::Status Resize(int pservers) {
    const TableOptions options(settings_, {.pservers = absl::StrCat(pservers)});
    return plan_.Resize(VerifiedPlan(Table({kRows, kWidth}), options.get()).value(),
                        [this] { Step(); });
  }
  void End() {
    ASSERT_OK(client_->Close());
    ASSERT_OK(plan_.Outcome());
  }

 private:
  bool IsSaved() const {
    const absl::StatusOr<checkpoint::Source> newest = checkpoint::Source::Open(folder_);
    return newest.ok() && newest->manifest.step == client_->steps();
  }

  const std::string settings_;
  const std::filesystem::path folder_;
  const bool saves_each_step_;
  ServedPlan plan_;
  std::unique_ptr<Client> client_;
};

}  // namespace blockmap::test
