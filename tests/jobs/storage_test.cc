// Jobs on file systems that cache names, cannot rename or lock, or cannot be written to.
#include <csignal>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/metrics/locked_file.h"
#include "runtime/metrics/trace_file.h"
#include "tests/support/line_job.h"
#include "tests/support/mounted_folder.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::UnorderedElementsAre;

// Every file's bytes and every folder, by relative path.
std::map<std::string, std::string> ContentsOf(const fs::path& folder) {
  std::map<std::string, std::string> contents;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    contents[entry.path().lexically_relative(folder)] = ReadFile(entry.path()).value_or("a folder");
  }
  return contents;
}

class Storage : public LineJob {
 protected:
  Storage() { fs::create_directories(disk_); }

  // Starts a job whose pserver j saves to `folders[j]`.
  void Start(const std::vector<fs::path>& folders, int64_t steps, FlagValues flags = {}) {
    Plan(static_cast<int>(folders.size()), 1);
    for (int j = 0; j < std::ssize(folders); ++j) {
      flags["--checkpoints"] = folders[j];
      StartPserver(j, flags);
    }
    StartTrainer(0, {{"--steps", absl::StrCat(steps)}});
  }

  // Returns pserver 0's log.
  std::string RunJob(const std::vector<fs::path>& folders, int64_t steps,
                     const FlagValues& flags = {}) {
    Start(folders, steps, flags);
    return ExpectAllSucceed().at("pserver 0").err;
  }

  // Returns pserver 0's error. No file may change, and no step be taken.
  std::string Refused(const std::vector<fs::path>& folders, const FlagValues& flags = {}) {
    const std::map<std::string, std::string> before = ContentsOf(disk_);
    Start(folders, 11, flags);
    const Outcome outcome = WaitFor("pserver 0");
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_THAT(outcome.err + processes_.at("trainer 0")->ErrSoFar(), Not(HasSubstr(": step: ")));
    processes_.clear();
    EXPECT_EQ(ContentsOf(disk_), before);
    return LastLine(outcome.err);
  }

  void ExpectSound(const std::vector<int64_t>& steps) const {
    const Outcome outcome = RunBlockmap({"verify", saved_});
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    std::vector<checkpoint::Label> labels;
    labels.reserve(steps.size());
    for (const int64_t step : steps) labels.push_back({step});
    EXPECT_EQ(checkpoint::List(saved_).value(), labels);
  }

  // Makes a checkpoint what a crash in the writing of its manifest would have left.
  static void Tear(const fs::path& checkpoint) {
    std::ofstream(checkpoint / ".unfinished-0123456789abcdef-0") << "\n";
    fs::resize_file(checkpoint / "manifest.json", 100);
  }

  const fs::path disk_ = scratch_ / "disk";
  const fs::path saved_ = disk_ / "saved";
  const FlagValues resume_ = {{"--resume", kOn}};
};

TEST_F(Storage, PserversThatSeeDifferentFoldersAreRefusedAndLeaveNothing) {
  EXPECT_THAT(Refused({saved_, saved_, disk_ / "other/saved"}),
              AllOf(HasSubstr("pserver 2"), HasSubstr("a folder that all pservers share")));
}

TEST_F(Storage, ACopyOfTheFolderIsNotTheFolder) {
  RunJob({saved_, saved_}, 2);
  fs::copy(saved_, disk_ / "copy", fs::copy_options::recursive);
  EXPECT_THAT(Refused({saved_, disk_ / "copy"}, resume_), HasSubstr("all pservers share"));
}

TEST_F(Storage, AFolderThatCannotBeMadeIsRefused) {
  std::ofstream(disk_ / "file") << "text";
  EXPECT_THAT(Refused({disk_ / "file/saved"}), HasSubstr("every pserver can write to"));
}

TEST_F(Storage, ARefusedJobLeavesLeftoversAndMakesNoLock) {
  RunJob({saved_}, 4, {{"--checkpoint-every", "2"}});
  Tear(saved_ / "step-4");
  fs::remove(saved_ / ".lock");
  EXPECT_THAT(Refused({saved_}), HasSubstr("up to step-2; add --resume"));
  fs::remove(saved_ / "step-2/pserver_0.safetensors");
  EXPECT_THAT(Refused({saved_}, resume_), HasSubstr("is whole"));
}

TEST_F(Storage, OneCheckpointIsNotTakenForAFolderOfThem) {
  RunJob({saved_}, 2);
  fs::copy(saved_ / "step-2", disk_ / "best");
  fs::create_directory_symlink("saved/step-2", disk_ / "latest");
  for (const char* name : {"saved/step-2", "saved/step-2/", "saved/step-2/manifest.json",
                           "saved/step-20", "best", "latest"}) {
    EXPECT_THAT(Refused({disk_ / name}, resume_),
                AllOf(HasSubstr("names one checkpoint"), HasSubstr("--continue-from")))
        << name;
  }
}

TEST_F(Storage, ATornManifestIsNoCheckpointAndItsStepIsSavedAgain) {
  RunJob({saved_, saved_, saved_}, 6, {{"--checkpoint-every", "2"}});
  Tear(saved_ / "step-4");
  Tear(saved_ / "step-6");
  ExpectSound({2});
  EXPECT_THAT(RunBlockmap({"export", saved_ / "step-6", "--out", scratch_ / "out"}).err,
              HasSubstr("its save has not finished"));
  EXPECT_THAT(RunJob({saved_, saved_}, 6, resume_), Not(HasSubstr("damaged")));
  ExpectSound({6, 2});
  EXPECT_THAT(*NamesIn(saved_), UnorderedElementsAre(".lock", "step-2", "step-6"));
  EXPECT_THAT(
      *NamesIn(saved_ / "step-6"),
      UnorderedElementsAre("manifest.json", "pserver_0.safetensors", "pserver_1.safetensors",
                           "trainer_0.safetensors", "frozen.safetensors"));
}

class MountedStorage : public Storage {
 protected:
  void SetUp() override {
    const auto trial = MountedFolder::Mount(disk_, scratch_ / "trial", {});
    if (!trial.ok()) GTEST_SKIP() << trial.status().message();
  }
  void TearDown() override { processes_.clear(); }

  // Returns `saved_` as one more host sees it.
  fs::path Mount(const MountTraits& traits) {
    const fs::path view = scratch_ / absl::StrCat("host", mounts_.size());
    mounts_.push_back(MountedFolder::Mount(disk_, view, traits).value());
    return view / "saved";
  }

 private:
  std::vector<std::unique_ptr<MountedFolder>> mounts_;
};

TEST_F(MountedStorage, HostsThatCacheNamesSavePruneAndResume) {
  const std::vector<fs::path> hosts = {Mount({.caches = true}), Mount({.caches = true})};
  for (const fs::path& host : hosts) ASSERT_FALSE(fs::exists(host));  // Which they now remember.
  RunJob(hosts, 4, {{"--checkpoint-every", "1"}});
  ExpectSound({4, 3, 2});
  EXPECT_THAT(RunJob({hosts[1], hosts[0]}, 11, resume_), Not(HasSubstr("warning")));
  ExpectSound({11, 4, 3});
  ExpectWeightsOfOneProcess();
}

TEST_F(MountedStorage, ANameThatLedElsewhereAMomentAgoIsLookedUpAgain) {
  const std::vector<fs::path> hosts = {saved_, Mount({.caches = true})};
  RunJob(hosts, 4, {{"--checkpoint-every", "2"}});
  fs::rename(saved_ / "step-2", disk_ / "best");
  const std::map<std::string, std::string> best = ContentsOf(disk_ / "best");
  Tear(saved_ / "step-4");
  fs::remove(saved_ / "step-4/pserver_1.safetensors");
  RunJob(hosts, 4, {{"--checkpoint-every", "2"}});
  ExpectSound({4, 2});

  fs::rename(saved_, disk_ / "yesterday");
  RunJob(hosts, 2);
  ExpectSound({2});
  EXPECT_EQ(ContentsOf(disk_ / "best"), best);
}

TEST_F(MountedStorage, AnObjectStoreKeepsPrunesAndSetsAside) {
  const MountTraits store = {.is_object_store = true, .has_flock = false};
  const std::vector<fs::path> hosts = {Mount(store), Mount(store)};
  EXPECT_THAT(RunJob(hosts, 4, {{"--checkpoint-every", "1"}}), Not(HasSubstr("warning")));
  ExpectSound({4, 3, 2});
  Tear(saved_ / "step-4");
  fs::resize_file(saved_ / "step-3/pserver_1.safetensors", 10);
  EXPECT_THAT(RunJob(hosts, 11, {{"--resume", kOn}, {"--checkpoint-every", "4"}}),
              HasSubstr("step-3' is damaged"));
  ExpectSound({11, 8, 4});
  EXPECT_THAT(*NamesIn(saved_),
              UnorderedElementsAre(".lock", "step-3", "step-4", "step-8", "step-11"));
  ExpectWeightsOfOneProcess();
}

TEST_F(MountedStorage, WhereNothingCanBeRemovedAllStaysAndDamageIsStillReported) {
  const fs::path host = Mount({.is_object_store = true, .removes_files = false});
  const FlagValues flags = {{"--checkpoint-every", "2"}, {"--keep", "1"}, {"--resume", kOn}};
  EXPECT_THAT(RunJob({host, host}, 4, flags), HasSubstr("all checkpoints stay"));
  ExpectSound({4, 2});
  fs::resize_file(saved_ / "step-4/manifest.json", 100);
  EXPECT_EQ(RunBlockmap({"verify", host}).status, 1);
  fs::remove(saved_ / "step-4/.finished");
  ExpectSound({2});
  RunJob({host, host}, 4, flags);
  EXPECT_EQ(RunBlockmap({"verify", host / "step-4.2"}).status, 0);
}

TEST_F(MountedStorage, ExportsNeedNoRename) {
  RunJob({saved_}, 2);
  const auto export_to = [&](const fs::path& folder) {
    for (const char* format : {"safetensors", "safetensors", "paddle"}) {
      const Outcome outcome =
          RunBlockmap({"export", saved_, "--format", format, "--out", folder / format});
      EXPECT_EQ(outcome.status, 0) << outcome.err;
    }
    return ContentsOf(folder);
  };
  fs::create_directories(scratch_ / "plain");
  const std::map<std::string, std::string> expected = export_to(scratch_ / "plain");
  for (const MountTraits& traits :
       {MountTraits{.is_object_store = true}, MountTraits{.renames_folders = false}}) {
    fs::create_directories(disk_ / "exports");
    EXPECT_EQ(export_to(Mount(traits).parent_path() / "exports"), expected);
    fs::remove_all(disk_ / "exports");
  }
}

TEST_F(MountedStorage, AFolderThatAnyPserverCannotWriteToIsRefused) {
  const fs::path read_only = Mount({.is_read_only = true});
  const auto remedy = AllOf(HasSubstr("Read-only"), HasSubstr("every pserver can write to"));
  EXPECT_THAT(Refused({read_only}), remedy);
  EXPECT_THAT(Refused({saved_, read_only}), AllOf(HasSubstr("pserver 1"), remedy));
  RunJob({saved_}, 2);
  EXPECT_THAT(Refused({read_only, read_only}, resume_), remedy);
}

TEST_F(MountedStorage, AJobThatOnlyReadsNeedsNoWriting) {
  RunJob({saved_}, 2);
  const fs::path read_only = Mount({.is_read_only = true});
  Plan(2, 1);
  for (int j : {0, 1}) StartPserver(j, {{"--checkpoints", read_only}, {"--resume", kOn}});
  const std::unique_ptr<Client> client = ConnectAs(0);
  EXPECT_EQ(client->steps(), 2);
  ASSERT_EQ(client->GiveState({"as an evaluation has left it"}), absl::OkStatus());
  EXPECT_EQ(client->Close(), absl::OkStatus());
  ExpectAllSucceed();

  Plan(1, 1);
  StartPserver(0,
               {{"--checkpoints", disk_ / "next"}, {"--continue-from", read_only}, {"--init", ""}});
  StartTrainer(0, {{"--init", ""}});
  ExpectAllSucceed();
}

TEST_F(MountedStorage, WithoutFlockASecondJobIsKeptOutUntilTheFirstIsKilled) {
  const fs::path host = Mount({.has_flock = false});
  Plan(1, 1);
  const fs::path other_plan = disk_ / "plan";
  fs::copy(run_, other_plan, fs::copy_options::recursive);
  Process first({"pserver", other_plan, "--index", "0", "--checkpoints", host});
  ASSERT_TRUE(Logs(first, "listening on"));
  Plan(1, 1);
  StartPserver(0, {{"--checkpoints", host}});
  EXPECT_THAT(WaitFor("pserver 0").err, HasSubstr("another job is saving"));
  first.Signal(SIGKILL);
  first.Wait();
  RunJob({host}, 2);
  EXPECT_THAT(*NamesIn(saved_), UnorderedElementsAre(".lock", "step-2"));
}

TEST_F(MountedStorage, WithoutFlockAJobIsTracedAndProfiled) {
  const fs::path host = Mount({.has_flock = false}).parent_path();
  const Outcome outcome =
      Train({{"--trace", host / "trace"}, {"--write-profile", host / "profile"}});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(*NamesIn(disk_), UnorderedElementsAre("trace", "profile"));
  const std::string trace = *ReadFile(disk_ / "trace");
  EXPECT_TRUE(nlohmann::json::accept(trace));
  EXPECT_THAT(trace, AllOf(HasSubstr("pserver 1"), HasSubstr("trainer 1")));
  EXPECT_THAT(*ReadFile(disk_ / "profile"),
              AllOf(HasSubstr("\"pserver\": 0"), HasSubstr("\"pserver\": 1")));
}

TEST_F(MountedStorage, WithoutFlockHostsTakeTurnsAndOutlastOneThatWasKilled) {
  const std::vector<fs::path> hosts = {Mount({.has_flock = false}), Mount({.has_flock = false})};
  fs::create_directories(disk_ / "saved.lock");
  ASSERT_EQ(LockedFile::Open(hosts[0], std::chrono::milliseconds(10)).status(), absl::OkStatus());
  const auto add = [](const fs::path& trace) {
    for (int i = 0; i < 100; ++i) EXPECT_EQ(AddTraceLines(trace, "\n{}"), absl::OkStatus());
  };
  std::future<void> other = std::async(std::launch::async, add, hosts[1]);
  add(hosts[0]);
  other.get();
  EXPECT_EQ(nlohmann::json::parse(*ReadFile(saved_)).at("traceEvents").size(), 200);
}

}  // namespace
}  // namespace blockmap::test
