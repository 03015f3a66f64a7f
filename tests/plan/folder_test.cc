#include "plan/folder.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <map>
#include <thread>

#include "absl/strings/str_replace.h"
#include "base/files.h"
#include "plan/codec/codec.h"
#include "plan/folder_layout.h"
#include "tests/support/locations.h"
#include "tests/support/plans.h"
#include "tests/support/process.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::StartsWith;

using Contents = std::map<std::string, std::string>;

Contents ContentsOf(const fs::path& folder) {
  Contents contents;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    contents[entry.path().lexically_relative(folder)] =
        entry.is_regular_file() ? ReadFile(entry.path()).value() : "not a file";
  }
  return contents;
}

void Put(const fs::path& path, const std::string& bytes) {
  ASSERT_TRUE(WriteFile(path, bytes).ok());
}

std::string Message(const absl::Status& status) { return std::string(status.message()); }

// While it lives, a write past `bytes` fails, or kills the process if `on_signal` is SIG_DFL.
class FileSizeLimit {
 public:
  FileSizeLimit(rlim_t bytes, sighandler_t on_signal) : handler_(std::signal(SIGXFSZ, on_signal)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit = {bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  sighandler_t handler_;
  rlimit before_{};
};

class PlanFolder : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(WritePlan(old_, folder_), absl::OkStatus()); }

  // What a folder holds that has only ever had `plan`.
  static Contents Fresh(Plan plan) {
    const test::ScratchFolder scratch;
    EXPECT_EQ(WritePlan(plan, scratch / "plan"), absl::OkStatus());
    return ContentsOf(scratch / "plan");
  }

  std::vector<std::string> Faults() const { return VerifyPlan(folder_).value(); }

  void EditMap(const std::string& from, const std::string& to) const {
    const std::string text = ReadFile(folder_ / kMapFile).value();
    ASSERT_THAT(text, HasSubstr(from));
    Put(folder_ / kMapFile, absl::StrReplaceAll(text, {{from, to}}));
  }

  test::ScratchFolder scratch_;
  fs::path folder_ = scratch_ / "plan";
  Plan old_ = test::RealPlan("sgd_v1", 3);
  Plan new_ = test::RealPlan("lamb", 2);
};

TEST_F(PlanFolder, ReadsBackWhatWasWritten) {
  EXPECT_THAT(Fresh(new_), ElementsAre(Key("block_map.json"), Key("block_map.txt"),
                                       Key("pserver_0.pb"), Key("pserver_0_startup.pb"),
                                       Key("pserver_1.pb"), Key("pserver_1_startup.pb"),
                                       Key("trainer.pb"), Key("trainer_startup.pb")));
  EXPECT_EQ(ReadBlockMap(folder_).value(), old_.map);
  EXPECT_EQ(ReadBlockMap(folder_ / kMapFile).value(), old_.map);
  EXPECT_EQ(Fresh(ReadPlan(folder_).value()), ContentsOf(folder_));
  EXPECT_EQ(SerializeProgram(ReadPlanProgram(folder_, old_.map, "pserver_2_startup").value()),
            SerializeProgram(old_.pservers[2].startup));
  EXPECT_THAT(Message(ReadPlanProgram(folder_, old_.map, "pserver_3").status()),
              HasSubstr("pserver_3.pb: block_map.json does not list it"));
}

TEST_F(PlanFolder, CreatesParentsAndLeavesNothingBeside) {
  ASSERT_EQ(WritePlan(new_, scratch_ / "a/b/plan/"), absl::OkStatus());
  EXPECT_EQ(ContentsOf(scratch_ / "a/b/plan"), Fresh(new_));
  EXPECT_EQ(ContentsOf(scratch_ / "a/b").size(), Fresh(new_).size() + 1);
}

TEST_F(PlanFolder, ReplacingRemovesStaleFilesAndKeepsForeignOnes) {
  fs::copy_file(folder_ / "trainer.pb", folder_ / "trainer_7_startup.pb");
  Put(folder_ / "pserver_0.pb", "");
  const std::string stamped = ReadFile(folder_ / "trainer.pb").value();
  Contents expected = {
      {"pserver_9.pb", "mine"}, {"backup.pb", stamped}, {"pserver_01.pb", stamped}};
  for (const auto& [name, bytes] : expected) Put(folder_ / name, bytes);
  fs::create_symlink("backup.pb", folder_ / "pserver_8.pb");
  std::ofstream log(folder_ / "log");
  log << "before " << std::flush;

  ASSERT_EQ(WritePlan(new_, folder_ / "."), absl::OkStatus());
  log << "after" << std::flush;
  expected.insert({{"pserver_8.pb", stamped}, {"log", "before after"}});
  expected.merge(Fresh(new_));
  EXPECT_EQ(ContentsOf(folder_), expected);
  EXPECT_THAT(Faults(), IsEmpty());
}

TEST_F(PlanFolder, RefusesAClashAndChangesNothing) {
  fs::copy_file(folder_ / "trainer.pb", scratch_ / "stamped");
  const std::vector<std::function<void(const fs::path&)>> obstacles = {
      [](const fs::path& path) { Put(path, "mine"); },
      [](const fs::path& path) { fs::create_symlink("../stamped", path); },
      [](const fs::path& path) { fs::create_symlink("../nowhere", path); },
      [](const fs::path& path) { mkfifo(path.c_str(), 0600); },
  };
  for (const char* name :
       {kLockFile, kStagingFolder, kCommittedFolder, "pserver_1.pb", kTableFile, kMapFile}) {
    for (const auto& place : obstacles) {
      fs::remove(folder_ / name);
      place(folder_ / name);
      const Contents before = ContentsOf(scratch_.path());
      const absl::Status status = WritePlan(new_, folder_);
      EXPECT_TRUE(absl::IsInvalidArgument(status));
      EXPECT_THAT(Message(status), HasSubstr(std::string(name) + "' is in the way"));
      EXPECT_EQ(ContentsOf(scratch_.path()), before);
      fs::remove(folder_ / name);
    }
  }
}

TEST_F(PlanFolder, RefusesWhatIsNotAFolder) {
  EXPECT_THAT(Message(WritePlan(new_, folder_ / kMapFile)), HasSubstr("is not a folder"));
  EXPECT_TRUE(absl::IsInvalidArgument(WritePlan(new_, folder_ / kMapFile / "below")));
  EXPECT_TRUE(absl::IsInvalidArgument(WritePlan(new_, "")));
  EXPECT_EQ(ContentsOf(folder_), Fresh(old_));
}

TEST_F(PlanFolder, AFailedWriteLeavesEverythingAsItWas) {
  const Contents before = ContentsOf(scratch_.path());
  for (const auto& [name, bytes] : Fresh(new_)) {
    for (const fs::path& out : {folder_, scratch_ / "new/deep/plan"}) {
      const absl::Status status = [&, size = bytes.size()] {
        const FileSizeLimit limit(size - 1, SIG_IGN);
        return WritePlan(new_, out);
      }();
      EXPECT_TRUE(absl::IsUnavailable(status)) << name << ": " << status;
      EXPECT_EQ(ContentsOf(scratch_.path()), before);
    }
  }
}

TEST_F(PlanFolder, APlanThatIsNotApprovedLeavesEverythingAsItWas) {
  const Contents before = ContentsOf(scratch_.path());
  const auto object = [] { return absl::InternalError("a block is missing"); };
  for (const fs::path& out : {folder_, scratch_ / "new/deep/plan"}) {
    EXPECT_EQ(WritePlanIf(object, new_, out), object());
    EXPECT_EQ(ContentsOf(scratch_.path()), before);
  }
}

TEST_F(PlanFolder, TheNextWriterClearsUpAfterAKilledOne) {
  for (const fs::path& out : {folder_, scratch_ / "other"}) {
    const auto write_until_killed = [&] {
      const rlimit no_core = {0, 0};
      setrlimit(RLIMIT_CORE, &no_core);
      const FileSizeLimit limit(1, SIG_DFL);
      WritePlan(new_, out).IgnoreError();
    };
    EXPECT_EXIT(write_until_killed(), ::testing::KilledBySignal(SIGXFSZ), "");
  }
  EXPECT_EQ(ReadPlan(folder_).value().map, old_.map);
  EXPECT_FALSE(fs::exists(scratch_ / "other"));

  ASSERT_EQ(WritePlan(new_, folder_), absl::OkStatus());
  ASSERT_EQ(WritePlan(new_, scratch_ / "other"), absl::OkStatus());
  EXPECT_EQ(ContentsOf(scratch_.path()).size(), 2 * (Fresh(new_).size() + 1));
}

TEST_F(PlanFolder, AnInterruptedMoveReadsAsTheNewPlanAndIsFinishedLater) {
  ASSERT_EQ(WritePlan(new_, scratch_ / "new"), absl::OkStatus());
  std::vector<std::string> order = ListPlanNames(scratch_ / "new").value();
  std::ranges::reverse(order);
  ASSERT_EQ(order.back(), kMapFile);
  for (size_t moved = 0; moved < order.size(); ++moved) {
    ASSERT_EQ(WritePlan(old_, folder_), absl::OkStatus());
    fs::copy(scratch_ / "new", folder_ / kCommittedFolder);
    for (size_t i = 0; i < moved; ++i) {
      fs::rename(folder_ / kCommittedFolder / order[i], folder_ / order[i]);
    }
    EXPECT_EQ(ReadBlockMap(folder_).value(), new_.map);
    EXPECT_THAT(Faults(), IsEmpty());
    {
      const FileSizeLimit limit(1, SIG_IGN);
      WritePlan(old_, folder_).IgnoreError();
    }
    EXPECT_EQ(ContentsOf(folder_), ContentsOf(scratch_ / "new"));
  }
}

TEST_F(PlanFolder, WritersTakeTurnsAndAReaderSeesOnlyWholePlans) {
  const fs::path out = scratch_ / "contested";
  std::atomic<int> writing = 2;
  const auto write = [&](Plan plan) {
    for (int i = 0; i < 25; ++i) EXPECT_EQ(WritePlan(plan, out), absl::OkStatus());
    --writing;
  };
  std::thread first(write, old_);
  std::thread second(write, new_);
  while (writing > 0) {
    if (!fs::exists(out)) continue;
    EXPECT_EQ(ReadPlan(out).status(), absl::OkStatus());
  }
  first.join();
  second.join();
  EXPECT_THAT(ContentsOf(out), ::testing::AnyOf(Fresh(old_), Fresh(new_)));
}

TEST_F(PlanFolder, EachMissingDamagedOrForeignFileIsNamed) {
  const Contents foreign = Fresh(test::RealPlan("lamb", 3));
  for (const auto& [name, bytes] : ContentsOf(folder_)) {
    std::vector<std::string> damaged = {"", "not ours"};
    if (name != kMapFile) damaged.push_back(foreign.at(name));
    if (name != kTableFile) damaged.push_back(bytes.substr(0, bytes.size() / 2));
    if (name.ends_with(".pb")) ++damaged.emplace_back(bytes).back();
    for (const std::string& replacement : damaged) {
      Put(folder_ / name, replacement);
      EXPECT_THAT(Faults(), ElementsAre(StartsWith(name + ": ")));
      EXPECT_EQ(ReadPlan(folder_).ok(), name == kTableFile) << name;
    }
    fs::remove(folder_ / name);
    EXPECT_THAT(Faults(), ElementsAre(name + ": the file is missing"));
    mkfifo((folder_ / name).c_str(), 0600);
    EXPECT_THAT(Faults(), ElementsAre(name + ": it is not a regular file"));
    fs::remove(folder_ / name);
    Put(folder_ / name, bytes);
  }
}

TEST_F(PlanFolder, AProgramUnderAnotherNameIsNamed) {
  fs::copy_file(folder_ / "pserver_0.pb", folder_ / "pserver_3.pb");
  fs::copy_file(folder_ / "pserver_0.pb", folder_ / "pserver_1.pb",
                fs::copy_options::overwrite_existing);
  EXPECT_THAT(Faults(), ElementsAre(StartsWith("pserver_1.pb: it is stamped as 'pserver_0'"),
                                    "pserver_3.pb: it is left from another plan"));
}

TEST_F(PlanFolder, AMapCannotLeadOutOfItsFolderOrAskForHugeMemory) {
  EditMap("\"pserver_1.pb\"", "\"../pserver_1.pb\"");
  EXPECT_THAT(Faults(), Contains("pserver_1.pb: block_map.json does not list it"));
  EditMap("\"native\"", "\"fluid-1.8\"");
  EditMap("\"trainers\": 2", "\"trainers\": 2000000000");
  EXPECT_THAT(Faults(), Contains(HasSubstr("lists 8 programs where the plan needs 4000000006")));
}

TEST_F(PlanFolder, TheCommandExitsWithZeroOneOrTwo) {
  const auto verify = [](const fs::path& path) { return test::RunBlockmap({"verify", path}); };
  const auto sound = verify(folder_);
  EXPECT_EQ(sound.status, 0);
  EXPECT_THAT(sound.out, StartsWith("Plan " + old_.map.fingerprint + " is sound: 4 variables in "));

  fs::remove(folder_ / "trainer.pb");
  const auto damaged = verify(folder_);
  EXPECT_EQ(damaged.status, 1);
  EXPECT_EQ(damaged.out, "trainer.pb: the file is missing\n");

  EditMap("\"format_version\": 1", "\"format_version\": 2");
  for (const fs::path& path : {folder_, scratch_.path(), scratch_ / "none", folder_ / kMapFile}) {
    EXPECT_EQ(verify(path).status, 2) << path;
  }
}

}  // namespace
}  // namespace blockmap
