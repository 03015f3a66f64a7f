// Bytes that grow without being copied, and take memory only where they are touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/status.h"

namespace blockmap {

class GrowingArray {
 public:
  GrowingArray() = default;
  GrowingArray(GrowingArray&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  GrowingArray& operator=(GrowingArray&&) = delete;
  ~GrowingArray();

  std::byte* data() const { return data_; }
  // It may move to another address.
  absl::Status Reserve(int64_t bytes);

 private:
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace blockmap
