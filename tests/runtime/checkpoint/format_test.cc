// Stored samples of each format, whole and damaged.
#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "runtime/checkpoint/export.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/checkpoint/report.h"
#include "runtime/tensors/paddle_files.h"
#include "tests/support/arrays.h"
#include "tests/support/locations.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

class StoredCheckpoint : public ::testing::Test {
 protected:
  StoredCheckpoint() { fs::copy(SourcePath("tests/fixtures/formats/checkpoint_v1"), copy_); }

  absl::Status ReadWith(const std::string& manifest) const {
    EXPECT_EQ(WriteFile(copy_ / "manifest.json", manifest), absl::OkStatus());
    return checkpoint::ReadManifest(copy_).status();
  }
  std::string Edited(const std::string& from, const std::string& to) const {
    EXPECT_THAT(manifest_, HasSubstr(from));
    return absl::StrReplaceAll(manifest_, {{from, to}});
  }

  const ScratchFolder scratch_;
  const fs::path copy_ = scratch_ / "step-6";
  const std::string manifest_ =
      *ReadFile(SourcePath("tests/fixtures/formats/checkpoint_v1/manifest.json"));
};

TEST_F(StoredCheckpoint, VersionOneGivesWhatPaddleReadFromItsExport) {
  ASSERT_TRUE(checkpoint::Export({copy_, scratch_ / "folder/", /*for_paddle=*/true}).ok());
  int count = 0;
  for (const auto& entry :
       fs::directory_iterator(SourcePath("tests/fixtures/formats/persistables"))) {
    EXPECT_EQ(ReadFile(scratch_ / "folder" / entry.path().filename()), ReadFile(entry.path()))
        << entry;
    ++count;
  }
  EXPECT_EQ(count, checkpoint::ReadManifest(copy_)->tensors.size());
}

TEST_F(StoredCheckpoint, AManifestMayBeSavedByAnEditor) {
  EXPECT_EQ(ReadWith("\xEF\xBB\xBF" + Edited("\n", "\r\n\t")), absl::OkStatus());
}

TEST_F(StoredCheckpoint, AChangedManifestIsDamageAndALaterOneIsNot) {
  for (const std::string& text :
       {Edited("\"step\": 6", "\"step\": 7"), Edited("\"step\": 6", "\"step\": 6.5"),
        Edited("pserver_0.safe", "../pserver_0.safe"), Edited("\"offset\": 0", "\"offset\": -1"),
        Edited("\"position\": ", "\"position\": 99999"), manifest_.substr(0, 100), std::string(),
        std::string(1 << 20, '[')}) {
    EXPECT_TRUE(absl::IsDataLoss(ReadWith(text))) << text.substr(0, 2000);
  }
  const absl::Status later = ReadWith(Edited("\"format_version\": 1", "\"format_version\": 3"));
  EXPECT_THAT(Refusal(absl::StatusOr<int>(later)), HasSubstr("use a later release"));
}

TEST_F(StoredCheckpoint, AFlippedBitInAnyFileIsNamedAndNothingIsExported) {
  const checkpoint::Manifest manifest = checkpoint::ReadManifest(copy_).value();
  for (const checkpoint::SavedFile& file : manifest.files) {
    const std::string whole = *ReadFile(copy_ / file.name);
    std::string flipped = whole;
    flipped.back() ^= 1;
    for (const std::string& damaged : {flipped, whole + "\n", whole.substr(1)}) {
      ASSERT_EQ(WriteFile(copy_ / file.name, damaged), absl::OkStatus());
      std::ostringstream report;
      EXPECT_TRUE(absl::IsDataLoss(checkpoint::Verify(copy_, report)));
      EXPECT_THAT(report.str(), HasSubstr(file.name));
      if (file.name.starts_with("trainer")) continue;
      EXPECT_FALSE(checkpoint::Export({copy_, scratch_ / "out", false, true}).ok());
      EXPECT_EQ(std::distance(fs::directory_iterator(scratch_.path()), {}), 1);
    }
    ASSERT_EQ(WriteFile(copy_ / file.name, whole), absl::OkStatus());
    EXPECT_TRUE(TensorFile::Open(copy_ / file.name).ok());
  }
}

TEST(PaddleFiles, MayHaveBytesLeftOverButNotTooFew) {
  const std::string file = *ReadFile(SourcePath("tests/fixtures/formats/persistables/w"));
  const auto parse = [](const std::string& text) {
    return ParsePaddleTensor(std::as_bytes(std::span(text)));
  };
  EXPECT_THAT(parse(file + "more")->shape, ::testing::ElementsAre(4, 6));
  for (size_t size = 0; size < file.size(); ++size)
    EXPECT_NE(Refusal(parse(file.substr(0, size))), "");
}

TEST(PaddleFiles, ANameCannotLeadOutOfTheFolder) {
  const ScratchFolder scratch;
  const auto zeros = [](size_t, int64_t, std::span<std::byte>) { return absl::OkStatus(); };
  for (const char* name : {"../w", "/w", "a/../../w", ""}) {
    EXPECT_TRUE(absl::IsInvalidArgument(WritePaddleFolder(scratch / "out", {{name}}, zeros)))
        << name;
  }
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

}  // namespace
}  // namespace blockmap::test
