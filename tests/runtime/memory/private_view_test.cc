// A view follows shared values and finds every write, whether or not the kernel helps.
#include "runtime/memory/private_view.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <thread>

namespace blockmap::test {
namespace {

constexpr int64_t kPages = 64;

TEST(PageMap, OneThatIsMissingOrTellsNothingIsNotUsed) {
  for (const char* path : {"/proc/self/no-pagemap", "/dev/null", "/dev/zero"}) {
    EXPECT_FALSE(PageMap::Open(path).has_value()) << path;
  }
}

TEST(PageMap, OnlyWrittenPagesAreCopiesAlsoOnceSwappedOut) {
  const std::optional<PageMap> map = PageMap::Open();
  if (!map) GTEST_SKIP() << "this kernel does not tell";
  const int64_t page = PageBytes();
  const Mapping file = Mapping::Shareable(3000 * page).value();
  const Mapping view = Mapping::Private(3000 * page).value();
  ASSERT_TRUE(view.Overlay(0, file.descriptor(), 0, 3000 * page, Mapping::Access::kWrite).ok());
  for (const int index : {1023, 1024, 2999}) view.data()[index * page] = ~view.data()[5 * page];
  madvise(view.data(), 3000 * page, MADV_PAGEOUT);
  std::vector<std::pair<int64_t, int64_t>> runs;
  for (const std::span<std::byte> run : map->Copies(view.bytes())) {
    runs.emplace_back((run.data() - view.data()) / page, std::ssize(run) / page);
  }
  EXPECT_EQ(runs, (decltype(runs){{1023, 2}, {2999, 1}}));
}

// The values lie in two files, as those of a parameter with blocks on two pservers do.
class PrivateViews : public ::testing::TestWithParam<bool> {
 protected:
  PrivateViews() {
    const int64_t half = kPages / 2 * page_;
    EXPECT_TRUE(shown_.Overlay(0, first_.descriptor(), 0, half, Mapping::Access::kRead).ok());
    EXPECT_TRUE(shown_.Overlay(half, last_.descriptor(), half, half, Mapping::Access::kRead).ok());
    files_ = {{shown_.bytes().first(half), first_.descriptor(), 0},
              {shown_.bytes().last(half), last_.descriptor(), half}};
  }

  PrivateView ViewOf(int64_t offset, int64_t bytes) const {
    return PrivateView::Of(shown_.bytes().subspan(offset, bytes), files_,
                           page_map_ ? &*page_map_ : nullptr)
        .value();
  }
  void SetOriginal(int value) const {
    for (const Mapping* file : {&first_, &last_}) std::ranges::fill(file->bytes(), Byte(value));
  }
  static std::byte Byte(int value) { return static_cast<std::byte>(value); }
  static int64_t CountOther(const PrivateView& view, int value) {
    return std::ssize(view.bytes()) - std::ranges::count(view.bytes(), Byte(value));
  }

  const int64_t page_ = PageBytes();
  const std::optional<PageMap> page_map_ = GetParam() ? PageMap::Open() : std::nullopt;
  const Mapping first_ = Mapping::Shareable(kPages * page_).value();
  const Mapping last_ = Mapping::Shareable(kPages * page_).value();
  const Mapping shown_ = Mapping::Private(kPages * page_).value();
  std::vector<FilePages> files_;
};

TEST_P(PrivateViews, AWriteChangesOneViewAndNeitherItsNeighbourNorTheOriginal) {
  std::mt19937 random(0);
  for (int round = 1; round < 60; ++round) {
    const auto cut = static_cast<int64_t>(1 + random() % (kPages * page_ - 1));
    const std::array views = {ViewOf(0, cut), ViewOf(cut, kPages * page_ - cut)};
    const PrivateView& written = views.at(round % 2);
    const std::array<size_t, 3> places = {0, written.bytes().size() - 1,
                                          random() % written.bytes().size()};
    written.bytes()[places.at(round % 3)] = Byte(round - 1);
    EXPECT_FALSE(written.Differs());
    written.bytes()[places.at(round % 3)] = Byte(255);
    EXPECT_TRUE(written.Differs());
    EXPECT_FALSE(views.at(1 - round % 2).Differs());
    EXPECT_EQ(std::ranges::count(shown_.bytes(), Byte(255)), 0);
    SetOriginal(round);
    for (const PrivateView& view : views) {
      view.Reset();
      EXPECT_EQ(CountOther(view, round), 0);
      EXPECT_FALSE(view.Differs());
    }
  }
}

TEST_P(PrivateViews, ASystemCallsWriteIsFound) {
  const PrivateView view = ViewOf(100, 40 * page_);
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const FileDescriptor out(ends[0]);
  const FileDescriptor in(ends[1]);
  ASSERT_EQ(write(in.get(), "x", 1), 1);
  ASSERT_EQ(read(out.get(), &view.bytes()[35 * page_], 1), 1);
  EXPECT_TRUE(view.Differs());
}

TEST_P(PrivateViews, AChildsWriteIsItsOwnAndTheParentsIsStillFound) {
  const std::array views = {ViewOf(0, 20 * page_), ViewOf(20 * page_, 20 * page_)};
  views[0].bytes()[7] = Byte(1);
  const pid_t child = fork();
  if (child == 0) {
    views[1].bytes()[7] = Byte(1);
    _exit(0);
  }
  ASSERT_EQ(waitpid(child, nullptr, 0), child);
  EXPECT_TRUE(views[0].Differs());
  EXPECT_FALSE(views[1].Differs());
}

TEST_P(PrivateViews, ASnapshotKeepsItsValuesAndWrites) {
  const PrivateView view = ViewOf(100, 40 * page_);
  view.bytes()[9 * page_] = Byte(5);
  view.Snapshot();
  SetOriginal(1);
  EXPECT_EQ(CountOther(view, 0), 1);
  view.Reset();
  EXPECT_EQ(CountOther(view, 1), 0);
}

TEST_P(PrivateViews, LockedPagesAreResetToo) {
  const PrivateView view = ViewOf(0, 10 * page_);
  if (mlock(view.bytes().data(), view.bytes().size()) != 0) GTEST_SKIP() << "cannot lock memory";
  SetOriginal(1);
  view.Reset();
  EXPECT_EQ(CountOther(view, 1), 0);
}

TEST_P(PrivateViews, AWriteWhileTheOriginalChangesBringsNoOldNeighbourBack) {
  const PrivateView view = ViewOf(0, kPages * page_);
  std::atomic<bool> is_over = false;
  std::thread writer([&] {
    for (int64_t index = 0; !is_over; index = (index + 1) % kPages) {
      std::atomic_ref(view.bytes()[index * page_]).store(Byte(255));
    }
  });
  for (int round = 1; round < 100; ++round) {
    SetOriginal(round);
    view.Reset();
    EXPECT_LE(CountOther(view, round), kPages);
  }
  is_over = true;
  writer.join();
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutAPageMap, PrivateViews, ::testing::Bool());

}  // namespace
}  // namespace blockmap::test
