#include "runtime/memory/private_view.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/log.h"
#include "base/round_up.h"
#include "base/status.h"

namespace blockmap {
namespace {

// Copying and comparing less takes about as long as the system calls that a mapping needs.
constexpr size_t kMinViewBytes = size_t{32} << 10;

// Another thread may have copied a page before the original changed, and have yet to map the copy.
// The kernel waits for such a fault before it changes a mapping's flags.
void AwaitPageFaults(std::span<std::byte> pages) {
  madvise(pages.data(), pages.size(), MADV_RANDOM);
  madvise(pages.data(), pages.size(), MADV_NORMAL);
}

// It writes each page as it is, atomically, so that no other thread's write is lost.
void CopyPages(std::span<std::byte> pages) {
  const size_t page = PageBytes();
  for (size_t offset = 0; offset < pages.size(); offset += page) {
    const std::atomic_ref first(pages[offset]);
    for (std::byte value = first.load(); !first.compare_exchange_weak(value, value);) {
    }
  }
}

}  // namespace

absl::StatusOr<PrivateView> PrivateView::Of(std::span<const std::byte> original,
                                            std::span<const FilePages> files,
                                            const PageMap* page_map) {
  const int64_t page = PageBytes();
  const auto head = static_cast<int64_t>(reinterpret_cast<uintptr_t>(original.data()) % page);
  const int64_t bytes = RoundUp(head + std::ssize(original), page);
  PrivateView view;
  ASSIGN_OR_RETURN(view.pages_, Mapping::Private(bytes));
  view.original_ = original.data();
  view.bytes_ = view.pages_.bytes().subspan(head, original.size());
  if (page_map == nullptr || original.size() < kMinViewBytes) {
    view.Reset();
    return view;
  }
  view.page_map_ = page_map;
  RETURN_IF_ERROR(view.Map(files));
  return view;
}

absl::Status PrivateView::Map(std::span<const FilePages> files) const {
  const std::byte* const first = OriginalOf(pages_.bytes());
  const int64_t bytes = std::ssize(pages_.bytes());
  int64_t mapped = 0;
  for (const FilePages& file : files) {
    const std::byte* const begin = std::max<const std::byte*>(first, file.pages.data());
    const std::byte* const end =
        std::min<const std::byte*>(first + bytes, file.pages.data() + file.pages.size());
    if (begin >= end) continue;
    RETURN_IF_ERROR(pages_.Overlay(begin - first, file.descriptor,
                                   file.offset + (begin - file.pages.data()), end - begin,
                                   Mapping::Access::kWrite));
    mapped += end - begin;
  }
  CHECK_EQ(mapped, bytes);
  return absl::OkStatus();
}

absl::Status PrivateView::Follow(std::span<const FilePages> files) const {
  if (page_map_ == nullptr) return absl::OkStatus();
  std::vector<std::pair<std::byte*, std::vector<std::byte>>> written;
  for (const std::span<std::byte> own : OwnPages()) {
    written.emplace_back(own.data(), std::vector(own.begin(), own.end()));
  }
  RETURN_IF_ERROR(Map(files));
  for (const auto& [start, bytes] : written) std::ranges::copy(bytes, start);
  return absl::OkStatus();
}

std::vector<std::span<std::byte>> PrivateView::OwnPages() const {
  return page_map_ != nullptr ? page_map_->Copies(pages_.bytes()) : std::vector{pages_.bytes()};
}

std::span<std::byte> PrivateView::BytesIn(std::span<std::byte> pages) const {
  return {std::max(pages.data(), bytes_.data()),
          std::min(pages.data() + pages.size(), bytes_.data() + bytes_.size())};
}

bool PrivateView::Differs() const {
  return std::ranges::any_of(OwnPages(), [&](std::span<std::byte> pages) {
    const std::span<std::byte> part = BytesIn(pages);
    return std::memcmp(part.data(), OriginalOf(part), part.size()) != 0;
  });
}

void PrivateView::Reset() const {
  if (page_map_ != nullptr) AwaitPageFaults(pages_.bytes());
  for (const std::span<std::byte> pages : OwnPages()) {
    // Pages that are locked in memory cannot be dropped.
    if (page_map_ != nullptr && madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0) continue;
    const std::span<std::byte> part = BytesIn(pages);
    std::memcpy(part.data(), OriginalOf(part), part.size());
  }
}

void PrivateView::Snapshot() const {
  std::byte* next = pages_.data();
  for (const std::span<std::byte> own : OwnPages()) {
    CopyPages({next, own.data()});
    next = own.data() + own.size();
  }
  CopyPages({next, pages_.data() + pages_.bytes().size()});
}

}  // namespace blockmap
