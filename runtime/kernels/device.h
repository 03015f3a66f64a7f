// What runs kernels.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "runtime/kernels/kernel.h"

namespace blockmap::kernels {

struct MemoryPeaks {
  int64_t reserved_bytes = 0;
  int64_t allocated_bytes = 0;
};

// Values that are not finite, in a task's combined gradient or in an operand that it has written.
struct Fault {
  size_t task = 0;
  int operand = kFaultyGradient;
};

// Keeps the one of the lowest task and operand, so that no order of work changes what is reported.
inline void KeepFirst(std::optional<Fault>& first, Fault found) {
  if (!first || std::pair(found.task, found.operand) < std::pair(first->task, first->operand)) {
    first = found;
  }
}

// All addresses are the host's. A device with memory of its own keeps a copy of each array that it
// holds, and that copy is then the true one. What is given here is right for one without.
class Device {
 public:
  virtual ~Device() = default;

  // Call it once, with the arrays of all kernels. True if the device has made copies.
  virtual bool Hold(std::span<const std::span<std::byte>> /*arrays*/) { return false; }
  // Speeds up transfers from and to `memory` for as long as the result lives.
  virtual std::shared_ptr<void> Pin(std::span<std::byte> /*memory*/, bool /*read_only*/) {
    return nullptr;
  }

  // Runs tasks whose ranges do not overlap, and adds their sums to `totals`. After a fault, which
  // it returns, the arrays are of no more use.
  virtual std::optional<Fault> Run(std::span<const Task> tasks, std::span<ExactSum> totals) = 0;

  // These copy true values to `out`, which need not be aligned.
  virtual void Read(std::span<const std::byte> values, std::byte* out);
  virtual void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                          std::byte* out);

  // Sets the true values and the host's.
  virtual void Write(std::span<std::byte> values, const std::byte* from);

  // Once it is not empty, no result may be used.
  virtual std::string failure() const { return ""; }
  // Of its own memory.
  virtual std::optional<MemoryPeaks> peaks() const { return std::nullopt; }
};

// The calling thread counts as one of the `threads`.
std::unique_ptr<Device> MakeCpuDevice(int threads);

}  // namespace blockmap::kernels
