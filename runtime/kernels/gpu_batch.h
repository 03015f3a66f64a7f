// The work that one stream of a GPU has in flight: parts of tasks, which share one launch.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kernels/gpu_arrays.h"

namespace blockmap::kernels {

// Small gradients and results are packed into pinned buffers, one copy each way. Large ones are
// copied from and to where they lie. It keeps its memory, so a steady step allocates nothing.
class GpuBatch {
 public:
  GpuBatch(Gpu& gpu, const GpuArrays& arrays, int stream)
      : gpu_(gpu), arrays_(arrays), stream_(stream) {}

  // Makes room for `bytes` in an empty batch. Returns false if the GPU has failed.
  bool Reserve(int64_t bytes);
  bool empty() const { return parts_.empty(); }
  // The most room that adding the task from `begin` to `end` takes.
  int64_t CostOf(const Task& task, int64_t begin, int64_t end) const;
  int64_t room() const { return capacity_ - cost_; }
  void Add(const Task& task, size_t index, int64_t begin, int64_t end);
  void Launch();
  // Waits for the results, collects them and empties the batch. `fault` keeps the first fault.
  void Finish(std::span<ExactSum> totals, std::optional<Fault>& fault);

  // The batch must be empty, and have room for the rows and their ids.
  void Gather(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
              std::byte* out);

  // The peak use of the GPU's memory.
  MemoryPeaks peaks() const { return {3 * capacity_, peak_used_}; }

 private:
  struct Region {
    std::byte* Take(int64_t bytes);
    std::byte* OnHost(const void* address) const;

    std::shared_ptr<std::byte> on_gpu;
    std::shared_ptr<std::byte> on_host;
    int64_t used = 0;
  };
  struct Origin {
    const Task* task;
    size_t index;
  };

  template <typename T>
  const T* Pack(std::span<const T> items);
  const void* Upload(const void* values, int64_t bytes);
  const Source* UploadSources(const Task& task, int64_t begin, int64_t end);
  const GpuOperand* UploadOperands(const Kernel& kernel, int64_t begin, int64_t end);
  void Unpack(const Task& task, const GpuPart& part) const;
  void Clear();

  Gpu& gpu_;
  const GpuArrays& arrays_;
  const int stream_;
  int64_t capacity_ = 0;  // Of each region.
  int64_t cost_ = 0;
  int64_t peak_used_ = 0;
  Region inputs_;
  Region outputs_;
  Region scratch_;  // It has no copy on the host.
  int64_t tiles_ = 0;
  bool has_sums_ = false;
  std::vector<GpuPart> parts_;
  std::vector<Origin> origins_;
  std::vector<Source> sources_;
  std::vector<GpuOperand> operands_;
};

}  // namespace blockmap::kernels
