#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/files.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "tests/support/locations.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;

TEST(Text, QuotesAnyNameAsAPythonLiteralOnOneLine) {
  EXPECT_EQ(Quote("fc_0.w_0"), "'fc_0.w_0'");
  EXPECT_EQ(Quote("it's a\\b\n"), R"('it\'s a\\b\n')");
  EXPECT_EQ(Quote("\r\x1b[0m"), R"('\x0d\x1b[0m')");
  EXPECT_EQ(Quote("权重\xE2\x80\xA8"), "'权重\\u2028'");
  EXPECT_EQ(Quote("\xFF"), R"('\xff')");
  EXPECT_EQ(Quote("block map: {"), R"('block map\x3a {')");
  EXPECT_EQ(QuoteIfOdd("w@GRAD"), "w@GRAD");
  EXPECT_EQ(QuoteIfOdd("a b"), "'a b'");
  EXPECT_EQ(QuoteIfOdd(""), "''");
}

TEST(Text, SpellsFigures) {
  EXPECT_EQ(BytesText(1023), "1023 B");
  EXPECT_EQ(BytesText(1536), "1.5 KiB");
  EXPECT_EQ(BytesText((1 << 20) - 1), "1.0 MiB");
  EXPECT_EQ(BytesText(INT64_MAX), "8.0 EiB");
  EXPECT_EQ(Counted(1, "block") + Counted(0, "block"), "1 block0 blocks");
  EXPECT_EQ(IndexRanges(std::vector{1, 4, 5, 6, 9}), "1, 4-6, 9");
  EXPECT_EQ(ShapeText({}), "[]");
}

TEST(Text, ReadsSizesAndRefusesAmbiguousOnes) {
  EXPECT_EQ(ParseBytes("4GiB").value(), int64_t{4} << 30);
  EXPECT_EQ(ParseBytes("4Gi").value(), int64_t{4} << 30);
  EXPECT_EQ(ParseBytes(" 1.5 gb ").value(), 1'500'000'000);
  EXPECT_EQ(ParseBytes("4096").value(), 4096);
  for (const char* text : {"4G", "", "GiB", "-1", "1,5GB", "1.2.3MB", "1e9"}) {
    EXPECT_THAT(Refusal(ParseBytes(text)), HasSubstr("write it as 4GiB")) << text;
  }
  for (const char* text : {"0", "99999999TiB"}) {
    EXPECT_THAT(Refusal(ParseBytes(text)), HasSubstr("between 1 B and 4 EiB")) << text;
  }
}

TEST(Hash, IsXxh3AndKeepsASequencesPartsApart) {
  EXPECT_EQ(HashText(StableHash("")), "2d06800538d394c2");
  EXPECT_EQ(HashText(10), "000000000000000a");
  EXPECT_NE(SequenceHash().Add("ab").Add("c").value(), SequenceHash().Add("a").Add("bc").value());
}

TEST(Files, ReadBackAndNameThemselvesInErrors) {
  const ScratchFolder folder;
  const std::string bytes = std::string(10'000, '\0') + "end";
  ASSERT_TRUE(WriteFile(folder / "file", bytes).ok());
  EXPECT_EQ(ReadFile(folder / "file").value(), bytes);
  EXPECT_EQ(ReadFileStart(folder / "file", 5).value(), bytes.substr(0, 5));
  EXPECT_THAT(Refusal(ReadFile(folder / "none")), HasSubstr("none': No such file"));
  EXPECT_THAT(Refusal(ReadFile(folder.path())), HasSubstr("Is a directory"));
  EXPECT_TRUE(absl::IsUnavailable(FileError("write", "file", ENOSPC))) << "not the user's fault";
}

TEST(Log, NeverCutsALine) {
  const std::string message(100'000, 'x');
  ::testing::internal::CaptureStderr();
  Log("pserver 3", message);
  const std::string line = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(line.substr(0, 24), ::testing::MatchesRegex("[-0-9]{10}T[:0-9]{8}\\.[0-9]{3}Z"));
  EXPECT_TRUE(line.substr(24) == " pserver 3: " + message + "\n");
}

}  // namespace
}  // namespace blockmap::test
