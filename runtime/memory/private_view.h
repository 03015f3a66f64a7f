// A writable view of shared values, whose writes stay in this process and can be found.
//
// A large one maps the same memory copy-on-write, so it costs nothing until it is written. A small
// one is a plain copy, and so is every one where the kernel does not tell which pages were written.
// No two views have a page in common, so a write to one cannot hold another back.
#pragma once

#include <span>
#include <vector>

#include "runtime/memory/mapping.h"
#include "runtime/memory/page_map.h"

namespace blockmap {

// Any thread may use the bytes at any time. One thread at a time may call the methods.
class PrivateView {
 public:
  // `original` lies within `files`, which do not overlap. `page_map` may be null. It and `original`
  // must live for as long as a method other than bytes() is called.
  static absl::StatusOr<PrivateView> Of(std::span<const std::byte> original,
                                        std::span<const FilePages> files, const PageMap* page_map);

  std::span<std::byte> bytes() const { return bytes_; }

  // Call Reset once the original has changed. A write that came during that change is dropped too,
  // since the rest of its page may be from before it.
  bool Differs() const;
  void Reset() const;
  // It keeps its values until the next Reset, whatever becomes of the original.
  void Snapshot() const;
  // For when other files have come to lie behind the original. What was written stays.
  absl::Status Follow(std::span<const FilePages> files) const;

 private:
  absl::Status Map(std::span<const FilePages> files) const;
  // The runs of pages that do not follow the original by themselves.
  std::vector<std::span<std::byte>> OwnPages() const;
  std::span<std::byte> BytesIn(std::span<std::byte> pages) const;
  const std::byte* OriginalOf(std::span<std::byte> part) const {
    return original_ + (part.data() - bytes_.data());
  }

  const std::byte* original_ = nullptr;
  const PageMap* page_map_ = nullptr;  // Null for a plain copy.
  Mapping pages_;
  std::span<std::byte> bytes_;
};

}  // namespace blockmap
