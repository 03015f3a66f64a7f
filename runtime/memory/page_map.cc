#include "runtime/memory/page_map.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/memory/mapping.h"

namespace blockmap {
namespace {

// The bits of an entry, from the kernel's Documentation/admin-guide/mm/pagemap.rst.
constexpr uint64_t kPresent = uint64_t{1} << 63;
constexpr uint64_t kSwapped = uint64_t{1} << 62;
constexpr uint64_t kOfAFile = uint64_t{1} << 61;

// A page that is neither present nor swapped comes from the file when it is next used.
bool IsCopy(uint64_t entry) {
  return (entry & (kPresent | kSwapped)) != 0 && (entry & kOfAFile) == 0;
}

}  // namespace

std::optional<PageMap> PageMap::Open(const std::filesystem::path& path) {
  PageMap map(FileDescriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
  if (!map.TellsTheTruth()) return std::nullopt;
  return map;
}

// Of two pages, the one that is written must be the only copy, and the other must follow the file.
bool PageMap::TellsTheTruth() const {
  const int64_t page = PageBytes();
  const absl::StatusOr<Mapping> file = Mapping::Shareable(2 * page);
  const absl::StatusOr<Mapping> view = Mapping::Private(2 * page);
  if (!file.ok() || !view.ok() ||
      !view->Overlay(0, file->descriptor(), 0, 2 * page, Mapping::Access::kWrite).ok()) {
    return false;
  }
  volatile std::byte* const shared = file->data();
  volatile std::byte* const own = view->data();
  own[page] = ~own[0];
  shared[0] = std::byte{1};
  const std::vector<std::span<std::byte>> copies = Copies(view->bytes());
  return own[0] == std::byte{1} && copies.size() == 1 && copies[0].data() == view->data() + page;
}

std::vector<std::span<std::byte>> PageMap::Copies(std::span<std::byte> pages) const {
  const size_t page = PageBytes();
  std::vector<std::span<std::byte>> runs;
  std::array<uint64_t, 1024> entries;
  while (!pages.empty()) {
    const size_t count = std::min(entries.size(), pages.size() / page);
    const auto bytes = static_cast<ssize_t>(count * sizeof(uint64_t));
    const auto place = reinterpret_cast<uintptr_t>(pages.data()) / page * sizeof(uint64_t);
    const bool is_known =
        pread(file_.get(), entries.data(), bytes, static_cast<off_t>(place)) == bytes;
    for (size_t i = 0; i < count; ++i, pages = pages.subspan(page)) {
      if (is_known && !IsCopy(entries[i])) continue;
      if (runs.empty() || runs.back().data() + runs.back().size() != pages.data()) {
        runs.push_back(pages.first(0));
      }
      runs.back() = {runs.back().data(), runs.back().size() + page};
    }
  }
  return runs;
}

}  // namespace blockmap
