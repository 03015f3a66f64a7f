#include "base/input_file.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "absl/time/clock.h"
#include "tests/support/locations.h"
#include "tests/support/long_text.h"
#include "tests/support/refusal.h"

namespace blockmap::test {
namespace {

using ::testing::HasSubstr;

class NamedPipe : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0); }

  ScratchFolder scratch_;
  std::filesystem::path path_ = scratch_ / "pipe";
};

TEST_F(NamedPipe, WithoutAWriterItIsRefused) {
  InputFile file = InputFile::Open(path_, absl::Milliseconds(1)).value();
  EXPECT_THAT(Refusal(file.ReadStart()), HasSubstr("nothing opened for writing within 1ms"));
}

TEST_F(NamedPipe, AWriterMayOpenItAfterTheReader) {
  InputFile file = InputFile::Open(path_, absl::Minutes(1)).value();
  const std::string bytes = Numbered("#", 200'000, " ");
  const std::jthread writer([&] { EXPECT_TRUE(WriteFile(path_, bytes).ok()); });
  EXPECT_TRUE(file.ReadRest(file.ReadStart().value()).value() == bytes);
}

TEST_F(NamedPipe, AWriterThatHasOpenedItMayBeSlow) {
  InputFile file = InputFile::Open(path_, absl::ZeroDuration()).value();
  const std::jthread writer([end = FileDescriptor(open(path_.c_str(), O_WRONLY))] {
    absl::SleepFor(absl::Milliseconds(20));
    EXPECT_EQ(write(end.get(), "late", 4), 4);
  });
  EXPECT_EQ(file.ReadStart().value(), "late");
}

TEST(InputFile, AnEndlessDeviceIsRefusedAndAnEmptyOneIsEmpty) {
  EXPECT_THAT(Refusal(ReadFile("/dev/zero")), HasSubstr("it is a device; give a file or a pipe"));
  EXPECT_EQ(ReadFile("/dev/null").value(), "");
}

TEST(InputFile, ReadsEverySizeAroundAPiece) {
  const ScratchFolder scratch;
  for (const int64_t more : {-1, 0, 1}) {
    const std::string bytes(InputFile::kPieceBytes + more, 'x');
    ASSERT_TRUE(WriteFile(scratch / "file", bytes).ok());
    EXPECT_TRUE(ReadFile(scratch / "file").value() == bytes) << more;
  }
}

TEST(InputFile, TooManyOpenFilesAreNoFaultOfTheInput) {
  const absl::Status status = FileError("read", "file", EMFILE);
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(std::string(status.message()), HasSubstr("open files; raise the limit with ulimit"));
}

}  // namespace
}  // namespace blockmap::test
