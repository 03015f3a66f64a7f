// The interface of the CPU or GPU that runs a pserver's kernels and reads its values.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "runtime/kernels/kernel.h"
#include "runtime/kernels/thread_pool.h"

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

// All addresses are the host's. A device with memory of its own keeps a copy of each array that was
// uploaded, and from then on only that copy is up to date. The default implementations are for a
// device that works in the host's memory.
//
// Any thread may call a device, but only one at a time. The exception is that a device without
// memory of its own allows many calls of Read and GatherRows at once.
class Device {
 public:
  explicit Device(int threads = 1) : pool_(threads) {}
  virtual ~Device() = default;

  // The host's threads, which also serve hashed tables.
  ThreadPool& pool() { return pool_; }

  // Call it once, with the arrays of all kernels. True if the device has made copies.
  virtual bool Upload(std::span<const std::span<std::byte>> /*arrays*/) { return false; }
  // Speeds up transfers from and to `memory` for as long as the result lives.
  virtual std::shared_ptr<void> Pin(std::span<std::byte> /*memory*/) { return nullptr; }

  // Runs tasks whose ranges do not overlap, and adds their sums to `totals`. After a fault, which
  // it returns, the arrays are of no more use.
  virtual std::optional<Fault> Run(std::span<const Task> tasks, std::span<ExactSum> totals) = 0;

  // These copy the up-to-date values to `out`, which need not be aligned.
  virtual void Read(std::span<const std::byte> values, std::byte* out);
  virtual void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                          std::byte* out);

  // Sets both the device's copy and the host's.
  virtual void Write(std::span<std::byte> values, const std::byte* from);

  // Describes the first error of the device. Once there is one, no result may be used.
  virtual std::string failure() const { return ""; }
  // The peak use of the device's own memory, if it has any.
  virtual std::optional<MemoryPeaks> peaks() const { return std::nullopt; }

 private:
  ThreadPool pool_;
};

// The calling thread counts as one of the `threads`.
std::unique_ptr<Device> MakeCpuDevice(int threads);

}  // namespace blockmap::kernels
